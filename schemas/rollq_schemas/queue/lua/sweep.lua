-- Runs a batch of each chore that has fallen due. The rules are in lib/: faults.lua, retention.lua and eviction.lua.
-- args: worker? (only a live worker gives up another's lease), starved (Redis is at maxmemory)
-- Returns 1 if more may be due, otherwise 0.
local more = false

local function each_due(key, limit, action)
  flush_gathered()
  local ids = due(key, limit)
  more = more or #ids == BATCH_JOBS
  for _, id in ipairs(ids) do
    call('ZREM', key, id)
    local job = load_job(id)
    if job then action(id, job) end
  end
end

local steady_ms = 0
if args.worker and is_fresh(args.worker) then
  local steady_since, seen_at = unpack(call('HMGET', K.worker .. args.worker, 'steady_ms', 'seen_ms'))
  steady_ms = seen_at - number(steady_since, seen_at)
  more = reap_worker(seen_at, steady_ms)
end
more = reap_reader(steady_ms) or more

each_due(K.deadlines, now, function(id, job)
  if not has_ended(job) then expire_job(id, job) end
end)
each_due(K.delayed, now, function(id, job)
  if job.state == 'queued' then enqueue(id, job) end
end)

for _, id in ipairs(due(K.expiring, now)) do
  stop_counting_episode(id)
  more = true
end

local retained_since = now - setting('retention') * 1000
each_due(K.retained, retained_since, function(id, job)
  if has_ended(job) then end_retention(id, job) end
end)
wake_if_back_in_budget()
call('ZREMRANGEBYSCORE', K.purged, '-inf', retained_since)
call('ZREMRANGEBYRANK', K.purged, 0, -1 - setting('max_retained'))
return (evict(args.starved) or more) and 1 or 0
