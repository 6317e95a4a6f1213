-- A pin keeps some workers at one weight version, and they take only its jobs. K.pins lists the pins. The control record
-- has each pin's weights and each worker's pin, and the hash K.pin has what pin.lua was given.
-- A pin is also a reader of lib/faults.lua: its owner renews that lease, and that set has the pin's unfinished jobs.

local function set_pin_of(worker, pin)
  stop_idling(worker, pin_of(worker))
  local field = 'pinned_worker:' .. worker
  if pin then call('HSET', K.control, field, pin) else call('HDEL', K.control, field) end
end

-- The workers of a pin, or of none for ''. One that is overdue stays until `reap_worker` takes it for dead.
local function workers_of(pin)
  local workers = {}
  for _, worker in ipairs(call('ZRANGE', K.workers, 0, -1)) do
    if pin_of(worker) == pin then workers[#workers + 1] = worker end
  end
  return workers
end

local function state_of(worker) return call('HGET', K.worker .. worker, 'state') end

-- Its lease ends too, so the next sweep fails its jobs. The reason stays for those who submit more.
local function end_pin(pin, reason)
  if call('SREM', K.pins, pin) == 0 then return end
  for _, worker in ipairs(workers_of(pin)) do set_pin_of(worker, nil) end
  call('HDEL', K.control, 'pinned_weights:' .. pin)
  call('HSET', K.pin .. pin, 'ended', 'the pin has ended, because ' .. reason)
  call('ZADD', K.readers, 0, pin)
  announce_change()
end

-- Up to `wanted` workers for a pin. Those that have its weights come first, and one able worker is always left.
local function recruits(pin, wanted, weights_id, can_be_loaded)
  local able, found, cost = 0, {}, {}
  for _, worker in ipairs(workers_of('')) do
    if is_fresh(worker) and will_serve(worker) then
      local holds = (call('HGET', K.worker .. worker, 'loaded') or ''):find(weights_id, 1, true)
      able, cost[worker] = able + 1, call('SCARD', K.held .. worker) + (holds and 0 or 2 ^ 32)
      local has_failed = call('HEXISTS', K.pin .. pin, 'failed:' .. worker) == 1
      if (holds or can_be_loaded) and not has_failed then found[#found + 1] = worker end
    end
  end
  table.sort(found, function(a, b) return cost[a] < cost[b] end)
  return {unpack(found, 1, math.min(#found, wanted, able - 1))}
end

local function why_unable(worker, ids)
  local state, refused, report = unpack(call('HMGET', K.worker .. worker, 'state', 'refused', 'report'))
  if state == 'stopping' then return 'has stopped' end
  if state == 'halted' then return 'has halted (' .. tostring(decoded(report).detail) .. ')' end
  for id, reason in pairs(decoded(refused)) do
    if ids:find(id, 1, true) then return 'cannot load its weights (' .. reason .. ')' end
  end
end

-- Replaces the pin's workers that are gone or cannot serve it. A pin without any ends, unless a worker is on its way.
local function staff(pin)
  local fields, members, has_changed = hash(K.pin .. pin), 0, false
  for _, worker in ipairs(workers_of(pin)) do
    local why = why_unable(worker, fields.ids)
    if why then
      fields.loss, has_changed = 'its worker ' .. worker .. ' ' .. why, true
      call('HSET', K.pin .. pin, 'failed:' .. worker, 1, 'loss', fields.loss)
      set_pin_of(worker, nil)
    else
      members = members + 1
    end
  end
  local can_be_loaded, is_coming = fields.can_be_loaded == '1', false
  for _, worker in ipairs(recruits(pin, fields.workers - members, fields.ids:match('%x+'), can_be_loaded)) do
    set_pin_of(worker, pin)
    members, has_changed = members + 1, true
  end
  if has_changed then announce_change() end
  if members > 0 then return end
  for _, worker in ipairs(workers_of('')) do is_coming = is_coming or state_of(worker) == 'starting' end
  if can_be_loaded and is_coming then return end
  local lack = can_be_loaded and 'no other can be spared' or 'no other can get weights that were sent without files'
  end_pin(pin, (fields.loss or 'its workers are gone') .. ', and ' .. lack)
end

-- The rest of the queue must not stand still for a pin. If it has work and no worker, the largest pin gives one up.
local function keep_one_unpinned()
  for _, worker in ipairs(workers_of('')) do
    if state_of(worker) ~= 'halted' then return end
  end
  if call('EXISTS', K.lanes, K.pending) == 0 then return end
  local largest, members = nil, {}
  for _, pin in ipairs(call('SMEMBERS', K.pins)) do
    if #workers_of(pin) > #members then largest, members = pin, workers_of(pin) end
  end
  if #members == 1 then end_pin(largest, 'the queue has lost all other workers, and needs this one') end
  if #members > 1 then
    set_pin_of(members[1], nil)
    announce_change()
  end
end

-- This reads every worker, so only a few heartbeats a second do it, however large the fleet.
local function staff_pins()
  if call('EXISTS', K.pins) == 0 or not call('SET', K.staffed, 1, 'NX', 'PX', 200) then return end
  for _, pin in ipairs(call('SMEMBERS', K.pins)) do staff(pin) end
  keep_one_unpinned()
end

-- Fails a batch of the jobs of a pin whose lease is over.
local function reap_pin(pin, has_lapsed)
  end_pin(pin, has_lapsed and 'its owner has died or lost Redis' or 'its owner has left the block')
  local ids, reason = call('SPOP', K.reader .. pin, BATCH_JOBS), call('HGET', K.pin .. pin, 'ended')
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if job and not has_ended(job) then abort_job(id, job, 'failed', 'pin_ended', reason) end
  end
  flush_gathered()
  mark_read(ids)
  if call('EXISTS', K.reader .. pin) == 1 then return end
  call('ZREM', K.readers, pin)
  call('PEXPIRE', K.pin .. pin, whole(setting('retention') * 1000 + 1))
end
