-- Renews all of a worker's leases at once, and squares what it holds with what Redis says it holds.
-- args: worker, lease_ms, max_attempts, state, version?, report (JSON), held (ids), hungry,
--       loaded (weights ids), refused (reason by weights id)
-- Returns {epoch, has a model, '=' and the pause mode or '', lost ids, work is ready, is listed as
--          idle, other idle workers, ms until a sweep is due, commands waiting, files to delete,
--          the queue's traits}
local me, key = args.worker, K.worker .. args.worker

-- `steady_ms` is the start of an unbroken run of heartbeats. See sweep.lua.
local seen = number(call('HGET', key, 'seen_ms'), 0)
if now - seen > args.lease_ms / 2 then call('HSET', key, 'steady_ms', whole(now)) end
call('HSET', key, 'seen_ms', whole(now), 'lease_ms', args.lease_ms, 'max_attempts', args.max_attempts,
  'state', args.state, 'version', args.version and whole(args.version) or '', 'report', args.report,
  'refused', cjson.encode(args.refused))
call('HDEL', key, 'company')
call('ZADD', K.workers, now + args.lease_ms, me)
if not args.hungry then call('ZREM', K.idle, me) end

-- Redis holds more after a claim whose reply was lost, and less after a cancel or a lost lease.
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

local function reasons_if_all_refuse(weights_id)
  local reasons = {}
  for _, worker in ipairs(live_workers()) do
    local fields = call('HMGET', K.worker .. worker, 'state', 'refused')
    reasons[worker] = publication(fields[2])[weights_id]
    local will_try = fields[1] ~= 'starting' and fields[1] ~= 'stopping' and fields[1] ~= 'halted'
      and call('HEXISTS', K.control, 'asleep:' .. worker) == 0
    if will_try and not reasons[worker] then return nil end
  end
  return reasons
end

-- A publication stands once one worker has loaded it, and is taken back once all have refused it.
local loaded = as_set(args.loaded)
for slot, previous in pairs(hash(K.pending)) do
  local weights_id = publication(call('HGET', K.control, slot)).weights_id or ''
  local reasons = args.refused[weights_id] and reasons_if_all_refuse(weights_id)
  if loaded[weights_id] then
    call('HDEL', K.pending, slot)
  elseif reasons then
    call('HDEL', K.pending, slot)
    set_slot(slot, previous)
    call('HSET', K.control, 'rejected:' .. slot, cjson.encode({weights_id = weights_id, reasons = reasons}))
    announce_change()
  end
end

local function first_score(zset)
  return number(call('ZRANGE', zset, 0, 0, 'WITHSCORES')[2], math.huge)
end

local due_at = math.min(first_score(K.delayed), first_score(K.deadlines), first_score(K.workers))
local untidy = first_score(K.retained) + setting('retention') * 1000 <= now
  or (counted('stored_bytes') > setting('result_budget') and call('EXISTS', K.read) == 1)
local ready = call('EXISTS', K.lanes) == 1 or first_score(K.parked) <= (args.version or -1)
local paused = call('HMGET', K.control, 'paused:' .. me, 'paused')
local listed = call('ZSCORE', K.idle, me) and 1 or 0
return {
  epoch(), call('HEXISTS', K.control, 'model'), (paused[1] or paused[2]) and '=' .. (paused[1] or paused[2]) or '',
  lost, ready and 1 or 0, listed, call('ZCARD', K.idle) - listed, untidy and 0 or math.max(0, due_at - now),
  call('LLEN', K.commands .. me), call('SCARD', K.trash), call('HGET', K.control, 'traits') or '',
}
