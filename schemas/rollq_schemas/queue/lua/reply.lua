-- A worker answers the command at the head of its list.
-- args: worker, command (JSON, as it was read), id, reply (JSON)
-- Returns nothing.
local KEEP_SECONDS = 600
call('LREM', K.commands .. args.worker, 0, args.command)
call('HSET', K.replies .. args.id, args.worker, args.reply)
call('EXPIRE', K.replies .. args.id, KEEP_SECONDS)
return 0
