-- The control record, and the set of workers that follow it.
local function epoch() return number(call('HGET', K.control, 'epoch'), 0) end
local function live_workers() return call('ZRANGEBYSCORE', K.workers, now, '+inf') end

local function publication(record)
  local ok, parsed = pcall(cjson.decode, record or '')
  return ok and type(parsed) == 'table' and parsed or {}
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

local function drop_unused_pins()
  local fields, used = hash(K.control), {}
  for field, record in pairs(fields) do
    if field == 'weights' or field:find('^adapter:') then used[publication(record).weights_id or ''] = true end
  end
  for _, record in pairs(hash(K.pending)) do used[publication(record).weights_id or ''] = true end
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
local function confirm_or_revert_publications(loaded, refused)
  for slot, previous in pairs(hash(K.pending)) do
    local weights_id = publication(call('HGET', K.control, slot)).weights_id or ''
    local reasons = refused[weights_id] and reasons_if_all_refuse(weights_id)
    if loaded[weights_id] then
      call('HDEL', K.pending, slot)
    elseif reasons then
      call('HDEL', K.pending, slot)
      set_slot(slot, previous)
      call('HSET', K.control, 'rejected:' .. slot, cjson.encode({weights_id = weights_id, reasons = reasons}))
      announce_change()
    end
  end
end

local function remove_worker(worker)
  call('ZREM', K.workers, worker)
  call('ZREM', K.idle, worker)
  call('UNLINK', K.worker .. worker, K.held .. worker, K.wake .. worker, K.commands .. worker)
  -- It may have left files in the store, so the next search for them is due at once.
  call('HDEL', K.control, 'paused:' .. worker, 'asleep:' .. worker, 'store_swept_ms')
end
