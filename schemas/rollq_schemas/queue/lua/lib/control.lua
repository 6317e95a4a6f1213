-- The control record, and the set of workers that follow it.
local function epoch() return number(call('HGET', K.control, 'epoch'), 0) end
local function live_workers() return call('ZRANGEBYSCORE', K.workers, now, '+inf') end

local function publication(record)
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
    wanted_version, wanted_rollbacks = number(version, 0), publication((record or ''):match('"rollbacks":(%[%[.-%]%])'))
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

-- Whether some other worker takes jobs of this adapter ('' for none), or will once the whole fleet does.
local function another_serves(worker, adapter)
  local adapter_id = publication(call('HGET', K.control, 'adapter:' .. adapter)).weights_id or ''
  for _, other in ipairs(live_workers()) do
    local fields = call('HMGET', K.worker .. other, 'state', 'refused')
    local held = call('HMGET', K.control, 'paused:' .. other, 'asleep:' .. other)
    local serves = fields[1] and not (NOT_SERVING[fields[1]] or held[1] or held[2])
    if serves and other ~= worker and not publication(fields[2])[adapter_id] then return true end
  end
  return false
end

-- An empty record clears the slot.
local function set_slot(slot, record)
  if record == '' then call('HDEL', K.control, slot) else call('HSET', K.control, slot, record) end
  if slot == 'weights' then call('HSET', K.control, 'version', whole(publication(record).version or 0)) end
end

-- The records, newest first, that were replaced before any worker had loaded or refused them.
local function overtaken(slot) return publication(call('HGET', K.overtaken, slot)) end

local function set_overtaken(slot, records)
  local MAX_OVERTAKEN = 8
  records[MAX_OVERTAKEN + 1] = nil
  if #records == 0 then call('HDEL', K.overtaken, slot) else call('HSET', K.overtaken, slot, cjson.encode(records)) end
end

-- The slot has nothing to revert to any more.
local function settle(slot)
  call('HDEL', K.pending, slot)
  call('HDEL', K.overtaken, slot)
end

local function add_to_history(push, text)
  local MAX_HISTORY, entry = 32, cjson.decode(text)
  entry.published_at = now / 1000
  call(push, K.history, cjson.encode(entry))
  call('LTRIM', K.history, 0, MAX_HISTORY - 1)
end

local function change_history(weights_id, change)
  for i, text in ipairs(call('LRANGE', K.history, 0, -1)) do
    local entry = text:find(weights_id, 1, true) and publication(text)
    if entry and entry.weights_id == weights_id then
      change(entry)
      return call('LSET', K.history, i - 1, cjson.encode(entry))
    end
  end
end

local function drop_unused_pins()
  local fields, used = hash(K.control), {}
  for field, record in pairs(fields) do
    if field == 'weights' or field:find('^adapter:') then used[publication(record).weights_id or ''] = true end
  end
  for slot, confirmed in pairs(hash(K.pending)) do
    for _, record in ipairs({confirmed, unpack(overtaken(slot))}) do used[publication(record).weights_id or ''] = true end
  end
  for field in pairs(fields) do
    if field:find('^pin:') and not used[field:sub(5)] then call('HDEL', K.control, field) end
  end
end

local function announce_change()
  local changed = math.max(epoch() + 1, now)
  call('HSET', K.control, 'format', FORMAT, 'epoch', whole(changed))
  drop_unused_pins()
  -- Lanes of paused adapters get another look.
  for _, lane in ipairs(call('ZRANGEBYSCORE', K.parked, '+inf', '+inf')) do call('ZADD', K.parked, 0, lane) end
  for _, worker in ipairs(live_workers()) do wake(worker, 'look') end
  return changed
end

-- A rollback, a refusal or an unloading takes a version down on purpose. Clients tell that from a loss by this note.
-- Adapters that are gone share one note, so that their names do not pile up.
local function note_lowering(slot)
  call('HDEL', K.control, 'lowered:' .. slot)
  local name = call('HEXISTS', K.control, slot) == 1 and slot or slot:match('^%a+')
  call('HSET', K.control, 'lowered:' .. name, whole(math.max(epoch() + 1, now)))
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

-- The slot goes back to the newest publication that was not refused, which may itself be pending.
local function revert(slot, weights_id, reasons)
  local MAX_REASONS, earlier = 5, overtaken(slot)
  set_slot(slot, earlier[1] or call('HGET', K.pending, slot))
  note_lowering(slot)
  if table.remove(earlier, 1) then set_overtaken(slot, earlier) else settle(slot) end
  call('HSET', K.control, 'rejected:' .. slot, cjson.encode({weights_id = weights_id, reasons = reasons}))
  change_history(weights_id, function(entry)
    local kept = 0
    entry.fate, entry.reasons = 'refused', {}
    for worker, reason in pairs(reasons) do
      if kept < MAX_REASONS then entry.reasons[worker], kept = reason, kept + 1 end
    end
  end)
  announce_change()
end

-- An overtaken publication that a worker has loaded after all is what the slot would revert to at worst.
local function confirm_overtaken(slot, loaded)
  local earlier = overtaken(slot)
  for i, record in ipairs(earlier) do
    if loaded[publication(record).weights_id or ''] then
      call('HSET', K.pending, slot, record)
      return set_overtaken(slot, {unpack(earlier, 1, i - 1)})
    end
  end
end

-- A publication stands once one worker has loaded it, and is taken back once all have refused it.
local function confirm_or_revert_publications(loaded, refused)
  for _, slot in ipairs(call('HKEYS', K.pending)) do
    confirm_overtaken(slot, loaded)
    local weights_id = publication(call('HGET', K.control, slot)).weights_id or ''
    local reasons = refused[weights_id] and reasons_if_all_refuse(weights_id)
    if loaded[weights_id] then settle(slot) elseif reasons then revert(slot, weights_id, reasons) end
  end
end

local function remove_worker(worker)
  call('ZREM', K.workers, worker)
  call('ZREM', K.idle, worker)
  call('ZREM', K.woken, worker)
  call('UNLINK', K.worker .. worker, K.held .. worker, K.wake .. worker, K.commands .. worker)
  -- It may have left files in the store, so the next search for them is due at once.
  call('HDEL', K.control, 'paused:' .. worker, 'asleep:' .. worker, 'store_swept_ms')
end
