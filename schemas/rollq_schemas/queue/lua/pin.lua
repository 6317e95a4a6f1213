-- Begins a pin, unless the control record has changed since it was read. lib/pins.lua has the rules.
-- args: epoch (as read), pin, lease_ms, record (its weights), workers (how many), ids (the weights ids, the base's
--       first), can_be_loaded (a worker that lacks the weights can get them)
-- Returns 1 if the pin stands, or 0 to try again.
if call('EXISTS', K.pin .. args.pin) == 1 then return 1 end
local workers = epoch() == args.epoch and recruits(args.pin, args.workers, args.ids[1], args.can_be_loaded) or {}
if #workers < args.workers then return 0 end
for _, worker in ipairs(workers) do set_pin_of(worker, args.pin) end
call('HSET', K.pin .. args.pin, 'workers', args.workers, 'ids', table.concat(args.ids, ' '),
  'can_be_loaded', args.can_be_loaded and 1 or 0)
call('HSET', K.control, 'pinned_weights:' .. args.pin, args.record)
call('SADD', K.pins, args.pin)
call('ZADD', K.readers, now + args.lease_ms, args.pin)
announce_change()
return 1
