-- Adds a trainer's call to a native transfer, whose members read the list as it grows.
-- args: weights_id, call (JSON), keep_seconds
-- Returns nothing.
call('RPUSH', K.transfer .. args.weights_id, args.call)
call('EXPIRE', K.transfer .. args.weights_id, args.keep_seconds)
return 0
