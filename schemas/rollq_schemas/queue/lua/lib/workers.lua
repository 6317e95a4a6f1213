-- Waking workers. K.idle has those that wait for work, by their load. Waking the least loaded one is enough, because a
-- claim that leaves work behind wakes the next.

-- Workers send a heartbeat at least once a second. No work is set aside for one that is silent for longer than this.
local FRESH_MS = 3000
-- A worker that is woken is no longer idle, but the others leave it its share of the work for this long.
local WOKEN_MS = 250

-- Each pin has its own K.lanes, K.idle and K.woken, so its jobs and workers never meet the others. '' is no pin.
local function in_pin(key, pin) return (pin or '') == '' and key or key .. '#' .. pin end
local function pin_of(worker) return call('HGET', K.control, 'pinned_worker:' .. worker) or '' end

-- Returns whether the worker had just been woken.
local function stop_idling(worker, pin)
  call('ZREM', in_pin(K.idle, pin), worker)
  return call('ZREM', in_pin(K.woken, pin), worker) == 1
end

local function is_fresh(worker)
  return number(call('HGET', K.worker .. worker, 'seen_ms'), 0) > now - FRESH_MS
end

-- Whether a worker has to read the control record before it may claim. `seen_epoch` is the one that it has reached.
local function is_behind(worker, seen_epoch, seen_pin)
  local wanted_epoch, paused, paused_alone, pin = unpack(
    call('HMGET', K.control, 'epoch', 'paused', 'paused:' .. worker, 'pinned_worker:' .. worker))
  return number(wanted_epoch, 0) ~= seen_epoch or (pin or '') ~= seen_pin or paused or paused_alone
    or call('EXISTS', K.worker .. worker) == 0
end

-- 'work' asks for a claim, 'look' for a heartbeat.
local function wake(worker, message)
  if call('EXISTS', K.worker .. worker) == 1 and not call('LPOS', K.wake .. worker, message) then
    call('RPUSH', K.wake .. worker, message)
  end
end

local function wake_least_loaded(pin)
  while true do
    local worker = call('ZPOPMIN', in_pin(K.idle, pin))[1]
    if not worker then return end
    if is_fresh(worker) then
      call('ZADD', in_pin(K.woken, pin), now, worker)
      call('PEXPIRE', in_pin(K.woken, pin), WOKEN_MS)
      return wake(worker, 'work')
    end
  end
end

-- The loads of up to `most` idle workers, and of as many that were woken and have yet to claim.
local function idle_loads(most, pin)
  local loads, idle = {}, call('ZRANGE', in_pin(K.idle, pin), 0, most - 1, 'WITHSCORES')
  for i = 2, #idle, 2 do loads[#loads + 1] = tonumber(idle[i]) end
  for _, worker in ipairs(call('ZRANGEBYSCORE', in_pin(K.woken, pin), now - WOKEN_MS, '+inf', 'LIMIT', 0, most)) do
    loads[#loads + 1] = call('SCARD', K.held .. worker)
  end
  return loads
end
