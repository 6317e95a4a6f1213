-- The first worker to read a source fixes what its weights id stands for.
-- args: weights_id, pin
-- Returns the pin that holds.
call('HSETNX', K.control, 'pin:' .. args.weights_id, args.pin)
return call('HGET', K.control, 'pin:' .. args.weights_id)
