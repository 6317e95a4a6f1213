-- One change of the control record, made only if nobody else has changed it since it was read.
-- args: epoch (as read), fields (an empty value removes one), and for a publication: slot, record, entry (its history)
-- Returns the new epoch, or -1 to read the record again.
if epoch() ~= args.epoch then return -1 end
for field, value in pairs(args.fields) do
  if value == '' then
    call('HDEL', K.control, field)
    settle(field)
  else
    call('HSET', K.control, field, value)
  end
end
if args.slot then
  -- What it replaces is kept until a worker has loaded it. See lib/control.lua.
  local replaced = call('HGET', K.control, args.slot) or ''
  local is_first = call('HSETNX', K.pending, args.slot, replaced) == 1
  set_overtaken(args.slot, is_first and {} or {replaced, unpack(overtaken(args.slot))})
  set_slot(args.slot, args.record)
  add_to_history('LPUSH', args.entry)
end
return announce_change()
