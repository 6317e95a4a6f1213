-- Renews a worker's leases. To save round trips, it also passes on the worker's report and brings back news.
-- args: worker, lease_ms, max_attempts, state, version?, report (JSON), held (ids), has_room, pin,
--       loaded (weights ids), refused (reason by weights id), slots, own_fields (its pause and sleep in the control
--       record), costs ({weights id, cost} of each update since its last heartbeat),
--       speed (a `PeerSpeed` of leases.py as JSON, or ''), is_slow, wants_peers,
--       and with a store: uploads (the name of its oldest file that is not recorded yet), takes_trash
-- Returns {lost ids, aborted ids, the queue's aborted jobs,
--          ms until a sweep is due, the speeds of some peers,
--          epoch, has a model, '=' and the pause mode or '', the engine config,
--          is left behind, work is ready, is listed as idle, other idle workers, commands waiting, files to delete,
--          whether it should search the store for files that nobody owns}

-- Returns some files of forgotten jobs for a worker to delete, and 1 if it should also search the store for orphans.
local function store_chores()
  -- Listing a store is slow and may cost money, so one worker does it every five minutes.
  local TRASH_AT_ONCE, STORE_SWEEP_MS = 256, 300000
  local is_due = number(call('HGET', K.control, 'store_swept_ms'), 0) + STORE_SWEEP_MS <= now
  if is_due then call('HSET', K.control, 'store_swept_ms', now_text) end
  return call('SPOP', K.trash, TRASH_AT_ONCE), is_due and 1 or 0
end

-- Making room is never urgent. It waits until a batch has gathered, or every worker would sweep at every beat.
local GATHERING_MS = 200
local me, idle = args.worker, in_pin(K.idle, args.pin)

-- One deadline stands for all of a worker's leases. `steady_ms` starts an unbroken run of heartbeats, for `reap_worker`.
local function renew_leases()
  local key = K.worker .. me
  local seen = number(call('HGET', key, 'seen_ms'))
  if now - (seen or 0) > args.lease_ms / 2 then call('HSET', key, 'steady_ms', now_text) end
  -- A worker that was taken for dead has lost its own pause and sleep, and must not serve because of that.
  for field, value in pairs(seen and {} or args.own_fields) do call('HSETNX', K.control, field, value) end
  call('HSET', key, 'seen_ms', now_text, 'lease_ms', args.lease_ms, 'max_attempts', args.max_attempts,
    'state', args.state, 'version', args.version and whole(args.version) or '', 'report', args.report,
    'refused', cjson.encode(args.refused), 'slots', args.slots, 'uploads', args.uploads,
    'loaded', table.concat(args.loaded, ' '), 'speed', args.speed, 'is_slow', args.is_slow and 1 or 0)
  call('HDEL', key, 'company')
  call('ZADD', K.workers, now + args.lease_ms, me)
  if not args.has_room then call('ZREM', idle, me) end
end

-- Whether it has lacked base weights that another worker has for as long again as that one took, and at least 2 s.
local function is_left_behind(loaded)
  local key, confirmed = K.worker .. me, call('HGET', K.pending, 'weights')
  local id = (confirmed or call('HGET', K.control, 'weights') or ''):match('"weights_id":"(%x+)"')
  if not id or loaded[id] or args.pin ~= '' or args.state == 'asleep' or args.state == 'starting' then
    call('HDEL', key, 'lacking_ms', 'left_behind')
    return 0
  end
  -- Every worker gives up the confirmed weights to load a pending version, so that does not start the clock.
  if not confirmed then call('HSETNX', key, 'lacking_ms', now_text) end
  local allowed_ms = math.max(2000, number(call('HGET', K.control, 'load_ms'), 0))
  if now - number(call('HGET', key, 'lacking_ms'), now) > allowed_ms then call('HSET', key, 'left_behind', 1) end
  return call('HEXISTS', key, 'left_behind')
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

local function ms_until_a_sweep()
  local gathered_by = now - GATHERING_MS
  local retention_ends = math.min(first_score(K.retained), first_score(K.purged)) + setting('retention') * 1000
  retention_ends = math.min(retention_ends, first_score(K.expiring))
  if retention_ends <= gathered_by or is_eviction_due(gathered_by) or first_score(K.readers) <= now then return 0 end
  return math.max(0, math.min(first_score(K.delayed), first_score(K.deadlines), first_score(K.workers)) - now)
end

-- A few peers stand for a fleet of any size.
local function speeds_of_peers()
  local PEERS, speeds = 8, {}
  for _, peer in ipairs(args.wants_peers and call('ZRANDMEMBER', K.workers, PEERS) or {}) do
    local speed = peer ~= me and call('HGET', K.worker .. peer, 'speed') or ''
    local counts = speed ~= '' and is_fresh(peer) and pin_of(peer) == args.pin and will_serve(peer)
    if counts then speeds[#speeds + 1] = speed end
  end
  return speeds
end

-- The rest of the reply tells the worker when to read the control record, to claim, or to do a chore.
local function news(left_behind)
  local own_pause, pause, traits = unpack(call('HMGET', K.control, 'paused:' .. me, 'paused', 'traits'))
  local ready = call('EXISTS', in_pin(K.lanes, args.pin)) == 1 or first_score(K.parked) <= (args.version or -1)
  local trash, sweeps_store = {}, 0
  if args.takes_trash then trash, sweeps_store = store_chores() end
  local listed = call('ZSCORE', idle, me) and 1 or 0
  return epoch(), call('HEXISTS', K.control, 'model'), (own_pause or pause) and '=' .. (own_pause or pause) or '',
    traits or '', left_behind, ready and 1 or 0, listed, call('ZCARD', idle) - listed, call('LLEN', K.commands .. me),
    trash, sweeps_store
end

renew_leases()
local lost, loaded = reconcile_held_jobs(), as_set(args.loaded)
record_costs(me, args.costs)
confirm_or_revert_versions(loaded, args.refused)
local left_behind = is_left_behind(loaded)
staff_pins()
local aborted = call('SINTER', K.aborted, K.held .. me)
return {lost, aborted, call('SCARD', K.aborted), ms_until_a_sweep(), speeds_of_peers(), news(left_behind)}
