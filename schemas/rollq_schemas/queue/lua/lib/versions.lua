-- A new weight version is pending until one worker has loaded it, and is taken back if all refuse it.
-- Meanwhile K.pending keeps the last version that was loaded, and K.overtaken the pending ones that it replaced.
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
    local entry = text:find(weights_id, 1, true) and decoded(text)
    if entry and entry.weights_id == weights_id then
      change(entry)
      return call('LSET', K.history, i - 1, cjson.encode(entry))
    end
  end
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
    reasons[worker] = decoded(fields[2])[weights_id]
    local will_try = fields[1] ~= 'starting' and fields[1] ~= 'stopping' and fields[1] ~= 'halted'
      and call('HEXISTS', K.control, 'asleep:' .. worker) == 0 and pin_of(worker) == ''
    if will_try and not reasons[worker] then return nil end
  end
  return reasons
end

-- The error code that one of these workers gives for its refusal, if any does.
local function refusal_code(weights_id, reasons)
  for worker in pairs(reasons) do
    local codes = decoded(call('HGET', K.worker .. worker, 'report')).refusal_codes or {}
    if codes[weights_id] then return codes[weights_id] end
  end
end

-- The slot goes back to the newest version that was not refused, which may itself be pending.
local function revert(slot, weights_id, reasons)
  local MAX_REASONS, earlier = 5, overtaken(slot)
  set_slot(slot, earlier[1] or call('HGET', K.pending, slot))
  note_lowering(slot)
  if table.remove(earlier, 1) then set_overtaken(slot, earlier) else settle(slot) end
  local rejection = {weights_id = weights_id, reasons = reasons, code = refusal_code(weights_id, reasons)}
  call('HSET', K.control, 'rejected:' .. slot, cjson.encode(rejection))
  change_history(weights_id, function(entry)
    local kept = 0
    entry.fate, entry.reasons = 'refused', {}
    for worker, reason in pairs(reasons) do
      if kept < MAX_REASONS then entry.reasons[worker], kept = reason, kept + 1 end
    end
  end)
  announce_change()
end

-- An overtaken version that a worker has loaded after all is what the slot would revert to at worst.
local function confirm_overtaken(slot, loaded)
  local earlier = overtaken(slot)
  for i, record in ipairs(earlier) do
    if loaded[decoded(record).weights_id or ''] then
      call('HSET', K.pending, slot, record)
      return set_overtaken(slot, {unpack(earlier, 1, i - 1)})
    end
  end
end

-- A version stands once one worker has loaded it, and is taken back once all have refused it.
local function confirm_or_revert_versions(loaded, refused)
  for _, slot in ipairs(call('HKEYS', K.pending)) do
    confirm_overtaken(slot, loaded)
    local weights_id = decoded(call('HGET', K.control, slot)).weights_id or ''
    local reasons = refused[weights_id] and reasons_if_all_refuse(weights_id)
    if loaded[weights_id] and slot == 'weights' then call('HSET', K.control, 'load_ms', whole(now - epoch())) end
    if loaded[weights_id] then settle(slot) elseif reasons then revert(slot, weights_id, reasons) end
  end
end

-- Adds what each update has cost a worker to that version's entry in the history.
local function record_costs(worker, costs)
  local newest = costs[#costs]
  -- A call whose reply was lost comes again.
  if not newest or call('HGET', K.worker .. worker, 'costed') == newest[1] then return end
  call('HSET', K.worker .. worker, 'costed', newest[1])
  for _, item in ipairs(costs) do
    change_history(item[1], function(entry)
      entry.workers = (entry.workers or 0) + 1
      for name, value in pairs(item[2]) do
        entry[name] = name == 'bytes' and (entry[name] or 0) + value or math.max(entry[name] or 0, value)
      end
    end)
  end
end
