-- Sends a one-off command to live workers. Workers run a command id once, so a repeat is harmless.
-- args: workers, command (JSON)
-- Returns nothing.
for _, worker in ipairs(args.workers) do
  if call('EXISTS', K.worker .. worker) == 1 then
    call('RPUSH', K.commands .. worker, args.command)
    wake(worker, 'look')
  end
end
return 0
