-- All that falls due with time: lost leases and readers, retries, deadlines, retention and the limits on memory.
-- args: worker? (only a live worker requeues a lease), starved? (Redis is at maxmemory)
-- Returns 1 if a full batch was handled, so that more may be due; otherwise 0.
local READER_STEADY_MS = 10000
local more = false

local function each_due(key, limit, action)
  local ids = due(key, limit)
  more = more or #ids == BATCH_JOBS
  for _, id in ipairs(ids) do
    call('ZREM', key, id)
    local job = load_job(id)
    if job then action(id, job) end
  end
end

-- After an outage every lease looks overdue. So a worker requeues another's jobs only when its own
-- heartbeats have been getting through for as long as that other's lease.
local function reap(worker, steady_for)
  local key = K.worker .. worker
  local lost = call('HMGET', key, 'lease_ms', 'max_attempts', 'company')
  if steady_for < number(lost[1], 0) then return false end
  local fault = {
    code = 'worker_lost', message = 'the worker ' .. worker .. ' stopped renewing its lease',
    max_attempts = number(lost[2], 1), company = number(lost[3], call('SCARD', K.held .. worker)),
  }
  for _, id in ipairs(call('SPOP', K.held .. worker, BATCH_JOBS)) do
    local job = load_job(id)
    if job and job.state == 'running' and job.worker == worker then fault_job(id, job, fault) end
  end
  if call('EXISTS', K.held .. worker) == 1 then
    call('HSET', key, 'company', fault.company)
  else
    remove_worker(worker)
  end
  return true
end

local mine = args.worker and call('HMGET', K.worker .. args.worker, 'steady_ms', 'seen_ms')
local steady_for = 0
if mine and mine[1] and is_fresh(args.worker) then
  steady_for = number(mine[2], 0) - number(mine[1], now)
  for _, worker in ipairs(due(K.workers, number(mine[2], 0))) do
    if reap(worker, steady_for) then
      more = true
      break
    end
  end
end

-- Nobody else knows the ids of these jobs. A reader that has given up has the score 0. The jobs of one that has
-- fallen silent go on if there is a consumer group, which can read their results.
local function reap_reader(reader, gave_up)
  local ids = call('SPOP', K.reader .. reader, BATCH_JOBS)
  if call('EXISTS', K.reader .. reader) == 0 then call('ZREM', K.readers, reader) end
  if gave_up or not next(consumer_groups()) then
    cancel_jobs(ids, 'abandoned', 'the call that waited for it was interrupted, or its process is gone')
  end
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if job and has_ended(job) and not is_held(job.entry) then mark_released(id, job) end
  end
end

local lapsed_by = steady_for >= READER_STEADY_MS and now or 0
local gone = call('ZRANGEBYSCORE', K.readers, '-inf', lapsed_by, 'WITHSCORES', 'LIMIT', 0, 1)
if gone[1] then
  reap_reader(gone[1], gone[2] == '0')
  more = true
end

each_due(K.deadlines, now, function(id, job)
  if not has_ended(job) then expire_job(id, job) end
end)

each_due(K.delayed, now, function(id, job)
  if job.state == 'queued' then enqueue(id, job) end
end)

-- Time never takes an unread result. It stays until it is read or purged, and counts toward the result budget.
local retention_ms = setting('retention') * 1000
flush_gathered()
each_due(K.retained, now - retention_ms, function(id, job)
  if not has_ended(job) then return end
  local episode_ms = job.state == 'done' and job.bytes and is_pinned(job) and call('PTTL', K.episode .. job.session)
  if episode_ms == -1 then
    -- Nobody has come for its episode, so from now on the budget must bound it.
    call('ZREM', K.read, id)
    count('unread_bytes', tonumber(job.bytes) * call('HSETNX', K.unread, id, job.bytes))
  end
  if call('HEXISTS', K.unread, id) == 1 then
    call('ZADD', K.retained, '+inf', id)
  elseif episode_ms then
    call('ZADD', K.retained, whole(now + episode_ms + 1 - retention_ms), id)
  elseif is_held(job.entry) then
    call('ZADD', K.retained, now, id)
  else
    forget(id, job)
  end
end)
wake_if_back_in_budget()

call('ZREMRANGEBYSCORE', K.purged, '-inf', now - retention_ms)
call('ZREMRANGEBYRANK', K.purged, 0, -1 - setting('max_retained'))

-- Takes the oldest jobs out of a sorted set, for as long as `is_needed` says so.
local function shrink(key, limit, is_needed, action)
  if not is_needed() then return end
  flush_gathered()
  local ids = due(key, limit)
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if job and has_ended(job) then action(id, job) end
    call('ZREM', key, id)
    if not is_needed() then return end
  end
  more = more or #ids == BATCH_JOBS
end

local function has_too_many() return excess_jobs() > 0 end

-- A read result makes room. Its job is remembered for a while longer, so that its id is still known, or for `retry`.
local function retire(id, job)
  if not job.bytes or (job.state == 'done' and is_pinned(job)) then return end
  if is_held(job.entry) then
    -- A consumer group has come since it was read.
    count('unread_bytes', tonumber(job.bytes) * call('HSETNX', K.unread, id, job.bytes))
    return keep_for_groups(id)
  end
  if job.state == 'done' and has_too_many() then return forget(id, job) end
  if drop_result(id, job) then call('HSET', K.job .. id, 'dropped_at', stamp) end
  if job.state == 'done' then call('ZADD', K.dropped, now_text, id) end
  if job.state ~= 'done' or job.settings_bytes or job.keeps_spec then
    count('bulky_bytes', record_bytes(job, job.state) * call('ZADD', K.bulky, now_text, id))
  end
end

-- Scripts of the first release take jobs out of these sets without counting their bytes off.
for field, key in pairs({bulky_bytes = K.bulky, kept_bytes = K.kept}) do
  if call('EXISTS', key) == 0 then count(field, -counted(field)) end
end

shrink(K.dropped, now, has_too_many, forget)
shrink(K.read, args.starved and now or now - READ_GRACE_MS, function()
  return args.starved or excess_bytes() > 0 or (has_too_many() and call('EXISTS', K.dropped) == 0)
end, retire)
shrink(K.bulky, now, function()
  return counted('bulky_bytes') > setting('result_budget') / 2 or (args.starved and call('EXISTS', K.read) == 0)
end, forget_early)
return more and 1 or 0
