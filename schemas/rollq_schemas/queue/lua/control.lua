-- One change of the control record, made only if nobody else has changed it since it was read.
-- args: epoch (as read), fields (an empty value removes one), slot? and record? (a publication)
-- Returns the new epoch, or -1 to read the record again.
if epoch() ~= args.epoch then return -1 end
for field, value in pairs(args.fields) do
  if value == '' then
    call('HDEL', K.control, field)
    call('HDEL', K.pending, field)
  else
    call('HSET', K.control, field, value)
  end
end
if args.slot then
  -- What it replaces is kept until a worker has loaded it. See lib/control.lua.
  call('HSETNX', K.pending, args.slot, call('HGET', K.control, args.slot) or '')
  set_slot(args.slot, args.record)
end
return announce_change()
