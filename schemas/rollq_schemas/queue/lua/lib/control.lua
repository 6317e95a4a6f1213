-- The control record, and the set of workers that follow it. lib/versions.lua decides which weight versions stand.
local function epoch() return number(call('HGET', K.control, 'epoch'), 0) end
local function live_workers() return call('ZRANGEBYSCORE', K.workers, now, '+inf') end

-- A JSON record as a table, which is empty if the record is missing or damaged.
local function decoded(record)
  local ok, parsed = pcall(cjson.decode, record or '')
  return ok and type(parsed) == 'table' and parsed or {}
end

-- How many versions the oldest of `made_by`, a list of {version, weights id}, is behind the wanted base weights, or
-- math.huge if a rollback has undone any of them. `staleness` in control.py is the same rule for Python.
-- The wanted weights are read once, so a script that changes them must not call this afterwards.
local wanted_version, wanted_rollbacks
local function staleness(made_by)
  if not wanted_version then
    local version, record = unpack(call('HMGET', K.control, 'version', 'weights'))
    -- The record may hold a long probe and a chain of deltas, so only its rollbacks are decoded.
    wanted_version, wanted_rollbacks = number(version, 0), decoded((record or ''):match('"rollbacks":(%[%[.-%]%])'))
  end
  local behind = 0
  for _, weights in ipairs(made_by) do
    local version, id = unpack(weights)
    local sequence = #id == 24 and tonumber(id:sub(1, 12), 16) or 0
    if version > wanted_version then return math.huge end
    for _, rollback in ipairs(wanted_rollbacks) do
      if sequence < rollback[1] and version >= rollback[2] then return math.huge end
    end
    behind = math.max(behind, wanted_version - version)
  end
  return behind
end

local NOT_SERVING = as_set({'starting', 'stopping', 'halted', 'needs_weights'})

-- Whether a worker takes jobs, or will once the whole fleet does.
local function will_serve(worker)
  local state, left_behind = unpack(call('HMGET', K.worker .. worker, 'state', 'left_behind'))
  local paused, asleep = unpack(call('HMGET', K.control, 'paused:' .. worker, 'asleep:' .. worker))
  return state and not (NOT_SERVING[state] or left_behind or paused or asleep)
end

-- No job is left to a worker that is slow, is behind this version or lacks the lane's adapter.
local function is_serving(worker, lane, least_version, pin)
  local state, version, loaded, slow = unpack(call('HMGET', K.worker .. worker, 'state', 'version', 'loaded', 'is_slow'))
  local adapter = pin == '' and call('HGET', K.control, 'adapter:' .. lane:match('\t([^\t]*)'))
  return (state == 'serving' or state == 'fetching') and slow ~= '1' and is_fresh(worker) and pin_of(worker) == pin
    and number(version, -1) >= least_version and (loaded or ''):find(decoded(adapter).weights_id or '', 1, true)
end

-- Whether some other worker could take this one's jobs of this adapter ('' for none).
local function another_serves(worker, adapter)
  local adapter_id = decoded(call('HGET', K.control, 'adapter:' .. adapter)).weights_id or ''
  for _, other in ipairs(live_workers()) do
    local serves = other ~= worker and pin_of(other) == pin_of(worker) and will_serve(other)
    if serves and not decoded(call('HGET', K.worker .. other, 'refused'))[adapter_id] then return true end
  end
  return false
end

-- An empty record clears the slot.
local function set_slot(slot, record)
  if record == '' then call('HDEL', K.control, slot) else call('HSET', K.control, slot, record) end
  if slot == 'weights' then call('HSET', K.control, 'version', whole(decoded(record).version or 0)) end
end

-- The records, newest first, that were replaced before any worker had loaded or refused them.
local function overtaken(slot) return decoded(call('HGET', K.overtaken, slot)) end

local function drop_unused_fingerprints()
  local fields, used = hash(K.control), {}
  for field, record in pairs(fields) do
    if field == 'weights' or field:find('^adapter:') then used[decoded(record).weights_id or ''] = true end
  end
  for _, pin in ipairs(call('SMEMBERS', K.pins)) do
    for id in call('HGET', K.pin .. pin, 'ids'):gmatch('%x+') do used[id] = true end
  end
  for slot, confirmed in pairs(hash(K.pending)) do
    for _, record in ipairs({confirmed, unpack(overtaken(slot))}) do used[decoded(record).weights_id or ''] = true end
  end
  for field in pairs(fields) do
    if field:find('^pin:') and not used[field:sub(5)] then call('HDEL', K.control, field) end
  end
end

local function announce_change()
  local changed = math.max(epoch() + 1, now)
  call('HSET', K.control, 'format', FORMAT, 'epoch', whole(changed))
  drop_unused_fingerprints()
  -- Lanes of paused adapters get another look.
  for _, lane in ipairs(call('ZRANGEBYSCORE', K.parked, '+inf', '+inf')) do call('ZADD', K.parked, 0, lane) end
  for _, worker in ipairs(live_workers()) do wake(worker, 'look') end
  return changed
end

local function remove_worker(worker)
  call('ZREM', K.workers, worker)
  stop_idling(worker, pin_of(worker))
  call('UNLINK', K.worker .. worker, K.held .. worker, K.wake .. worker, K.commands .. worker)
  -- It may have left files in the store, so the next search for them is due at once.
  call('HDEL', K.control, 'paused:' .. worker, 'asleep:' .. worker, 'store_swept_ms')
  -- If it was only frozen, it must learn that it has lost its pin.
  if call('HDEL', K.control, 'pinned_worker:' .. worker) == 1 then announce_change() end
end
