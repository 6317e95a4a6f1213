-- A job's moves between queued, running and its terminal state.

local function is_owned(job, lease) return job ~= nil and job.state == 'running' and job.lease == lease end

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
  if job.abortable then call('SADD', K.abortable, id) end
  if job.pin then call('SADD', K.reader .. job.pin, id) end
end

-- `indexed` falls short of `accepted` in a queue that has had jobs from the first release. See `Jobs.find`.
local SEQUENCE_FORMAT, last_sequence = '%0' .. SEQUENCE_WIDTH .. 'd', nil
local function next_sequence()
  last_sequence = (last_sequence or counted('accepted')) + 1
  count('accepted', 1)
  count('indexed', 1)
  return string.format(SEQUENCE_FORMAT, last_sequence)
end

-- K.busy counts running samples for fair shares, by tag or else by adapter (`share`), and running jobs for status.
local function count_running(job, sign)
  count('running', sign)
  count('samples:' .. (job.tag or job.share or ''), sign * number(job.n, 1), K.busy)
  if job.tag then count('jobs:' .. job.tag, sign, K.busy) end
end

local function stop_running(id, job)
  gather('SREM', K.held .. (job.worker or ''), id)
  count_running(job, -1)
end

-- `fields` are further names and values for the hash; `size` is that of the stored result, if there is one.
-- With `job.keeps_progress`, its checkpoints stay for a retry, and count and go as a result does.
local function end_job(id, job, state, fields, size)
  local progress_bytes = number(job.checkpoint_bytes, 0)
  local bytes = whole(number(size, 0) + record_bytes(job, state) + (job.keeps_progress and progress_bytes or 0))
  count_result(id, bytes)
  count('backlog_bytes', -number(job.spec_bytes, 0) - number(job.settings_bytes, 0) - progress_bytes)
  if job.state == 'running' then
    stop_running(id, job)
  else
    dequeue(id, job)
    count('queued', -1)
  end
  count(state, 1)
  if not job.keeps_progress then drop_progress(id, job) end
  if job.waiters then call('HDEL', K.job .. id, 'waiters') end
  if job.deadline then call('ZREM', K.deadlines, id) end
  if job.pin then call('SREM', K.reader .. job.pin, id) end
  if job.abortable and call('SREM', K.abortable, id) == 0 then call('SREM', K.aborted, id) end
  if job.tag then
    call('SREM', K.tagged .. job.tag, id)
    if call('EXISTS', K.tagged .. job.tag) == 0 then call('SREM', K.tags, job.tag) end
  end
  local entry = call('XADD', K.ended, '*', 'id', id, 'state', state, 'bytes', bytes)
  call('HSET', K.job .. id, 'state', state, 'finished_at', stamp, 'entry', entry, 'bytes', bytes, unpack(fields))
  gather('ZADD', K.retained, now_text, id)
end

-- Ends a job that its worker has not finished, and tells that worker to free the slots.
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
