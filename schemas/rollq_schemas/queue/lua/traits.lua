-- Records the settings that all of the queue's workers must share, and tells them to look.
-- It leaves the epoch alone, which would otherwise hide from workers that Redis has lost writes.
-- args: traits, replaced (the record that the caller saw)
-- Returns nothing.
local present = call('HGET', K.control, 'traits')
if not present or present == args.replaced then
  call('HSET', K.control, 'traits', args.traits)
  for _, worker in ipairs(live_workers()) do wake(worker, 'look') end
end
return 0
