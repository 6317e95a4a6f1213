-- A worker's one regular call. It is made of parts so that it costs one round trip.
-- args: worker, lease_ms, max_attempts, state, version?, report (JSON), held (ids), hungry,
--       loaded (weights ids), refused (reason by weights id)
-- Returns {lost ids, ms until a sweep is due, epoch, has a model, '=' and the pause mode or '', the queue's traits,
--          work is ready, is listed as idle, other idle workers, commands waiting, files to delete}
local me = args.worker

-- One deadline stands for all of a worker's leases. `steady_ms` starts an unbroken run of heartbeats, for sweep.lua.
local function renew_leases()
  local key = K.worker .. me
  if now - number(call('HGET', key, 'seen_ms'), 0) > args.lease_ms / 2 then call('HSET', key, 'steady_ms', now_text) end
  call('HSET', key, 'seen_ms', now_text, 'lease_ms', args.lease_ms, 'max_attempts', args.max_attempts,
    'state', args.state, 'version', args.version and whole(args.version) or '', 'report', args.report,
    'refused', cjson.encode(args.refused))
  call('HDEL', key, 'company')
  call('ZADD', K.workers, now + args.lease_ms, me)
  if not args.hungry then call('ZREM', K.idle, me) end
end

-- Requeues the jobs of a claim whose reply was lost. Returns the ids that were cancelled or have gone to another worker.
local function reconcile_held_jobs()
  local lost, in_redis = {}, as_set(call('SMEMBERS', K.held .. me))
  for _, id in ipairs(args.held) do
    if in_redis[id] then in_redis[id] = nil else lost[#lost + 1] = id end
  end
  for id in pairs(in_redis) do
    local job = load_job(id)
    if job and job.state == 'running' and job.worker == me then requeue(id, job) end
    if not job then count('running', -1) end
    call('SREM', K.held .. me, id)
  end
  return lost
end

local function first_score(zset)
  return number(call('ZRANGE', zset, 0, 0, 'WITHSCORES')[2], math.huge)
end

local function ms_until_a_sweep()
  local has_results_to_drop = first_score(K.retained) + setting('retention') * 1000 <= now
    or (counted('stored_bytes') > setting('result_budget') and call('EXISTS', K.read) == 1)
  local due_at = math.min(first_score(K.delayed), first_score(K.deadlines), first_score(K.workers))
  return has_results_to_drop and 0 or math.max(0, due_at - now)
end

-- The rest of the reply tells the worker when to read the control record, to claim, or to do a chore.
local function news()
  local own_pause, pause, traits = unpack(call('HMGET', K.control, 'paused:' .. me, 'paused', 'traits'))
  local ready = call('EXISTS', K.lanes) == 1 or first_score(K.parked) <= (args.version or -1)
  local listed = call('ZSCORE', K.idle, me) and 1 or 0
  return epoch(), call('HEXISTS', K.control, 'model'), (own_pause or pause) and '=' .. (own_pause or pause) or '',
    traits or '', ready and 1 or 0, listed, call('ZCARD', K.idle) - listed, call('LLEN', K.commands .. me),
    call('SCARD', K.trash)
end

renew_leases()
local lost = reconcile_held_jobs()
confirm_or_revert_publications(as_set(args.loaded), args.refused)
return {lost, ms_until_a_sweep(), news()}
