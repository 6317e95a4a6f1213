-- A job's moves between queued, running and its ending.
local JOB_FIELDS = {
  'state', 'run', 'n', 'priority', 'lane', 'place', 'tag', 'session', 'worker', 'lease', 'faults',
  'crashes', 'crowd', 'submitted_at', 'deadline', 'deadline_at', 'max_staleness', 'checkpoints',
  'checkpoint_files', 'checkpoint_bytes', 'entry', 'bytes', 'result_file', 'spec_bytes', 'settings_bytes',
  'reader', 'error_code', 'keeps_spec', 'version', 'older_versions',
}
-- Each further crash cuts the company that a job may keep by this factor, until it runs alone.
local CROWD_DIVISOR = 8

-- The scripts that run most often name the few fields that they need, because reading all is slower.
local function load_job(id, fields)
  fields = fields or JOB_FIELDS
  local values = redis.pcall('HMGET', K.job .. id, unpack(fields))
  if values.err or not values[1] then return nil end
  local job = {}
  for i = 1, #fields do
    if values[i] then job[fields[i]] = values[i] end
  end
  return job
end

local function has_ended(job) return job.state ~= 'queued' and job.state ~= 'running' end

local function is_owned(job, lease)
  return job ~= nil and job.state == 'running' and job.lease == lease
end

local function admit(id, job)
  count('queued', 1)
  count('backlog_bytes', number(job.spec_bytes, 0) + number(job.settings_bytes, 0))
  enqueue(id, job)
  if job.deadline then
    local deadline = now + math.ceil(number(job.deadline, 0) * 1000)
    call('HSET', K.job .. id, 'deadline_at', seconds(deadline))
    call('ZADD', K.deadlines, deadline, id)
  end
  if job.tag then
    call('SADD', K.tagged .. job.tag, id)
    call('SADD', K.tags, job.tag)
  end
end

local PLACE_FORMAT, last_place = '%0' .. PLACE_WIDTH .. 'd', nil
local function next_place()
  last_place = (last_place or counted('accepted')) + 1
  count('accepted', 1)
  count('indexed', 1)
  return string.format(PLACE_FORMAT, last_place)
end

-- K.busy counts running samples by tag for fair shares, and running jobs for status.
local function count_running(job, sign)
  count('running', sign)
  count('samples:' .. (job.tag or ''), sign * number(job.n, 1), K.busy)
  if job.tag then count('jobs:' .. job.tag, sign, K.busy) end
end

local function stop_running(id, job)
  gather('SREM', K.held .. (job.worker or ''), id)
  count_running(job, -1)
end

local function drop_progress(id, job)
  if not job.checkpoints then return end
  for _, blob in ipairs(call('LRANGE', K.blob .. 'list:' .. id, 0, -1)) do call('UNLINK', K.blob .. blob) end
  call('UNLINK', K.progress .. id, K.blob .. 'list:' .. id)
  call('HDEL', K.job .. id, 'checkpoints', 'checkpoint_bytes')
  count('backlog_bytes', -number(job.checkpoint_bytes, 0))
  trash_files(id, job, 'checkpoint_files')
end

-- `fields` are further names and values for the hash; `size` is that of the stored result, if there is one.
local function end_job(id, job, state, fields, size)
  local bytes = whole(number(size, 0) + record_bytes(job, state))
  count_result(id, bytes)
  count('backlog_bytes', -number(job.spec_bytes, 0) - number(job.settings_bytes, 0))
  if job.state == 'running' then
    stop_running(id, job)
  else
    dequeue(id, job)
    count('queued', -1)
  end
  count(state, 1)
  drop_progress(id, job)
  if job.deadline then call('ZREM', K.deadlines, id) end
  if job.tag then
    call('SREM', K.tagged .. job.tag, id)
    if call('EXISTS', K.tagged .. job.tag) == 0 then call('SREM', K.tags, job.tag) end
  end
  local entry = call('XADD', K.ended, '*', 'id', id, 'state', state, 'bytes', bytes)
  call('HSET', K.job .. id, 'state', state, 'finished_at', stamp, 'entry', entry, 'bytes', bytes, unpack(fields))
  gather('ZADD', K.retained, now_text, id)
end

-- End a job without its worker's word, and tell that worker to free the slots.
local function abort_job(id, job, state, code, message)
  end_job(id, job, state, {'error_code', code, 'error', message})
  if job.state == 'running' then
    call('HDEL', K.job .. id, 'lease')
    wake(job.worker or '', 'look')
  end
end

-- Nobody may ever ask for the result of a cancelled job, so it counts as read from the start.
local function cancel_jobs(ids, code, message)
  local cancelled = {}
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if job and not has_ended(job) then abort_job(id, job, 'cancelled', code, message) end
    if job and (job.state == 'cancelled' or not has_ended(job)) then cancelled[#cancelled + 1] = id end
  end
  flush_gathered()
  mark_read(cancelled)
  return cancelled
end

local function expire_job(id, job)
  abort_job(id, job, 'expired', 'deadline', 'its deadline of ' .. (job.deadline or '?') .. ' s passed')
end

-- The job keeps its place in the queue, and its checkpoints.
local function requeue(id, job, delay_ms)
  stop_running(id, job)
  count('queued', 1)
  call('HSET', K.job .. id, 'state', 'queued')
  call('HDEL', K.job .. id, 'lease')
  if delay_ms and delay_ms > 0 then
    call('ZADD', K.delayed, now + delay_ms, id)
  else
    enqueue(id, job)
  end
end

-- fault = {code, message, max_attempts, delay_ms, company, spares_crowd, cleared}. `company` is the number of
-- jobs that the fault hit. Any of them may be the cause, so only a job that was alone can be failed.
local function fault_job(id, job, fault)
  local faults = number(job.faults, 0)
  local out_of_attempts = faults + 1 >= fault.max_attempts
  if fault.company <= 1 and out_of_attempts then
    local message = fault.message .. ' (attempt ' .. (faults + 1) .. ' of ' .. fault.max_attempts .. ')'
    return abort_job(id, job, 'failed', fault.code, message)
  end
  local fields = {'error_code', fault.code, 'error', fault.message}
  local function set(name, value) fields[#fields + 1] = name; fields[#fields + 1] = value end
  local suspect = out_of_attempts
  if fault.spares_crowd then
    set('crashes', number(job.crashes, 0) + 1)
    suspect = job.crashes ~= nil
  end
  if fault.company <= 1 or not (fault.spares_crowd or out_of_attempts) then set('faults', faults + 1) end
  if suspect then
    -- Jobs that the worker had cleared of suspicion run beside the crowd, so the company can be the larger.
    local company = fault.cleared and fault.company or math.min(fault.company, number(job.crowd, math.huge))
    set('crowd', math.max(1, math.floor(company / CROWD_DIVISOR)))
    call('HINCRBY', K.job .. id, 'suspicions', 1)
  end
  call('HSET', K.job .. id, unpack(fields))
  requeue(id, job, fault.delay_ms)
end
