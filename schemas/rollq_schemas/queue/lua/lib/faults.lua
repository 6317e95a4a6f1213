-- What becomes of jobs whose worker, engine or reader has failed.
--
-- A fault that hits several jobs may be the doing of any one. So only a job that was alone can be failed, and suspects
-- run with ever fewer others until the cause is alone. The hash's field `crowd` is the most jobs that a suspect may be
-- scheduled with, and `suspicions` is its crash count.

-- Each further crash divides the limit by this, so that three or four crashes single out a job among hundreds.
local ISOLATION_DIVISOR = 8
-- A reader's lease is judged only by a worker whose own heartbeats have been getting through for this long.
local READER_STEADY_MS = 10000

-- `fault` is the `Fault` of leases.py.
local function fault_job(id, job, fault)
  local faults = number(job.faults, 0)
  local out_of_attempts = faults + 1 >= fault.max_attempts
  if fault.co_scheduled <= 1 and out_of_attempts then
    local message = fault.message .. ' (attempt ' .. (faults + 1) .. ' of ' .. fault.max_attempts .. ')'
    return abort_job(id, job, 'failed', fault.code, message)
  end
  local key, is_suspect = K.job .. id, out_of_attempts
  call('HSET', key, 'error_code', fault.code, 'error', fault.message)
  if fault.is_crash then is_suspect = call('HINCRBY', key, 'crashes', 1) > 1 end
  if fault.co_scheduled <= 1 or not (fault.is_crash or out_of_attempts) then call('HSET', key, 'faults', faults + 1) end
  if is_suspect then
    -- Jobs that the worker had cleared of suspicion do not count toward the limit, so more may have run than it allows.
    local together = fault.cleared and fault.co_scheduled or math.min(fault.co_scheduled, number(job.crowd, math.huge))
    call('HSET', key, 'crowd', math.max(1, math.floor(together / ISOLATION_DIVISOR)))
    call('HINCRBY', key, 'suspicions', 1)
  end
  requeue(id, job, fault.delay_ms)
end

-- Takes a batch of its jobs from a worker, and removes the worker once it has none. Returns whether some are left.
local function take_jobs_from(worker, action)
  for _, id in ipairs(call('SPOP', K.held .. worker, BATCH_JOBS)) do
    local job = load_job(id)
    if job and job.state == 'running' and job.worker == worker then action(id, job) end
  end
  if call('EXISTS', K.held .. worker) == 1 then return true end
  remove_worker(worker)
  return false
end

-- After an outage of Redis every lease looks overdue. So a worker gives up another only when its own heartbeats have
-- been getting through, for `steady_ms` up to `seen_at`, as long as that other's lease. Returns whether it found one.
local function reap_worker(seen_at, steady_ms)
  for _, worker in ipairs(due(K.workers, seen_at)) do
    local key = K.worker .. worker
    local lease_ms, max_attempts, held = unpack(call('HMGET', key, 'lease_ms', 'max_attempts', 'company'))
    if steady_ms >= number(lease_ms, 0) then
      local fault = {
        code = 'worker_lost', message = 'the worker ' .. worker .. ' stopped renewing its lease',
        max_attempts = number(max_attempts, 1), co_scheduled = number(held, call('SCARD', K.held .. worker)),
      }
      local has_more = take_jobs_from(worker, function(id, job) fault_job(id, job, fault) end)
      if has_more then call('HSET', key, 'company', fault.co_scheduled) end
      return true
    end
  end
  return false
end

-- Forgets a batch of the jobs of an episode whose stream is gone, and the episode with the last. Returns how many.
local function reap_episode(id, reader)
  if call('HGET', K.episode .. id, 'reader') ~= reader then return 0 end
  local jobs = call('SPOP', K.of_session .. id, BATCH_JOBS)
  if call('EXISTS', K.of_session .. id) == 1 then
    call('SADD', K.reader .. reader, '\t' .. id)
    forget_jobs(jobs, true)
  else
    forget_episode(id, jobs, true)
  end
  return #jobs
end

-- Nobody else knows the ids of a reader's private jobs. A reader that has given up has the score 0. The jobs of one
-- that has fallen silent go on if there is a consumer group, which can read their results. Returns whether it found one.
local function reap_reader(steady_ms)
  local lapsed_by = steady_ms >= READER_STEADY_MS and now or 0
  local reader, score = unpack(call('ZRANGEBYSCORE', K.readers, '-inf', lapsed_by, 'WITHSCORES', 'LIMIT', 0, 1))
  if not reader then return false end
  if call('EXISTS', K.pin .. reader) == 1 then
    reap_pin(reader, score ~= '0')
    return true
  end
  local ids, seen = {}, 0
  while seen < BATCH_JOBS do
    local id = call('SPOP', K.reader .. reader)
    if not id then break end
    if id:sub(1, 1) == '\t' then seen = seen + reap_episode(id:sub(2), reader) else ids[#ids + 1] = id end
    seen = seen + 1
  end
  if call('EXISTS', K.reader .. reader) == 0 then call('ZREM', K.readers, reader) end
  if score == '0' or not next(consumer_groups()) then
    cancel_jobs(ids, 'abandoned', 'the call that waited for it was interrupted, or its process is gone')
  end
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if job and has_ended(job) and not is_held(job.entry) then mark_released(id, job) end
  end
  return true
end
