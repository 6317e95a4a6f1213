-- Adds a trainer's call to a native transfer, whose members read the list as it grows.
-- args: weights_id, call (JSON)
-- Returns nothing.
local KEEP_SECONDS = 900
call('RPUSH', K.transfer .. args.weights_id, args.call)
call('EXPIRE', K.transfer .. args.weights_id, KEEP_SECONDS)
return 0
