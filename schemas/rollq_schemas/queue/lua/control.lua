-- One change of the control record, made only if nobody else has changed it since it was read.
-- args: epoch (as read), fields (an empty value removes one), and for a weight version: slot, record,
--       entry (its history), is_rollback, was_lost (Redis had it before)
-- Returns the new epoch, or -1 to read the record again.
if epoch() ~= args.epoch then return -1 end
for field, value in pairs(args.fields) do
  if value == '' then
    call('HDEL', K.control, field)
    settle(field)
    if field:find('^adapter:') then note_lowering(field) end
  else
    call('HSET', K.control, field, value)
  end
end
if args.was_lost then call('HSET', K.counts, 'lost_writes_ms', now_text) end
if args.slot then
  -- What it replaces is kept until a worker has loaded it. See lib/versions.lua.
  local replaced = call('HGET', K.control, args.slot) or ''
  local is_first = call('HSETNX', K.pending, args.slot, replaced) == 1
  set_overtaken(args.slot, is_first and {} or {replaced, unpack(overtaken(args.slot))})
  local goes_down = decoded(args.record).version < (decoded(replaced).version or 0)
  -- An adapter that is loaded anew may have had a higher version before it was unloaded.
  local is_new_adapter = replaced == '' and args.slot ~= 'weights'
  set_slot(args.slot, args.record)
  if args.is_rollback or goes_down or is_new_adapter then note_lowering(args.slot) end
  add_to_history('LPUSH', args.entry)
end
-- Workers move the epoch too, so only this field tells a client that the last of these changes is lost.
local changed = announce_change()
call('HSET', K.control, 'steered', whole(changed))
return changed
