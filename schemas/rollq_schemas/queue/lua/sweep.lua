-- All that falls due with time: lost leases, retries, deadlines and retention.
-- args: worker? (only a live worker requeues a lease), starved? (Redis is at maxmemory)
-- Returns 1 if a full batch was handled, so that more may be due; otherwise 0.
local READ_GRACE_MS = 10000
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
if mine and mine[1] and is_fresh(args.worker) then
  local steady_for = number(mine[2], 0) - number(mine[1], now)
  for _, worker in ipairs(due(K.workers, number(mine[2], 0))) do
    if reap(worker, steady_for) then
      more = true
      break
    end
  end
end

each_due(K.deadlines, now, function(id, job)
  if not has_ended(job) then expire_job(id, job) end
end)

each_due(K.delayed, now, function(id, job)
  if job.state == 'queued' then enqueue(id, job) end
end)

each_due(K.retained, now - setting('retention') * 1000, function(id, job)
  if not has_ended(job) then return end
  if is_held(job.entry) then call('ZADD', K.retained, now, id) else forget(id, job) end
end)
wake_if_back_in_budget()

-- Results that were read make room, oldest first. The grace is for a second reader of the same id.
local excess = args.starved and math.huge or counted('stored_bytes') - setting('result_budget')
local droppable = excess > 0 and due(K.read, args.starved and now or now - READ_GRACE_MS) or {}
for _, id in ipairs(droppable) do
  if excess <= 0 then break end
  call('ZREM', K.read, id)
  local job = load_job(id)
  if job and job.bytes and not is_held(job.entry) then
    excess = excess - number(job.bytes, 0)
    drop_result(id, job)
    call('HSET', K.job .. id, 'dropped_at', stamp)
  end
end
return (more or (excess > 0 and #droppable == BATCH_JOBS)) and 1 or 0
