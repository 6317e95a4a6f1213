-- Changes the queue's settings. A script, so that it works at maxmemory.
-- args: the settings to change, as text
-- Returns nothing.
for name, value in pairs(args) do call('HSET', K.settings, name, value) end
if args.retention then call('PEXPIRE', K.lengths, whole(args.retention * 1000 + 1)) end
wake_least_loaded()
return 0
