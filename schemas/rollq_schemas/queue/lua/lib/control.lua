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

local function remove_worker(worker)
  call('ZREM', K.workers, worker)
  call('ZREM', K.idle, worker)
  call('UNLINK', K.worker .. worker, K.held .. worker, K.wake .. worker, K.commands .. worker)
end
