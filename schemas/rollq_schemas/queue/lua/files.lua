-- Bookkeeping of the store. A script, so that it works at maxmemory.
-- args: trash (files that a worker could not delete); or prefix (proposed for the names of the queue's files)
-- Returns the prefix in force, or 0.
if args.trash then return call('SADD', K.trash, unpack(args.trash)) and 0 end
call('HSETNX', K.control, 'store_prefix', args.prefix)
return call('HGET', K.control, 'store_prefix')
