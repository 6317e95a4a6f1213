-- The first worker fixes the queue's model and version 0.
-- args: model, record (version 0), entry (its history), weights_id, fingerprint
-- Returns nothing.
if call('HSETNX', K.control, 'model', args.model) == 1 then
  call('HSET', K.control, 'format', FORMAT, 'pin:' .. args.weights_id, args.fingerprint)
  add_to_history('RPUSH', args.entry)
  if call('HEXISTS', K.control, 'weights') == 0 then
    set_slot('weights', args.record)
  elseif call('HGET', K.pending, 'weights') == '' then
    call('HSET', K.pending, 'weights', args.record)
  end
end
return 0
