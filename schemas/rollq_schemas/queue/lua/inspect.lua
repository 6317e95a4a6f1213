-- Finds which of these jobs have ended. It changes nothing.
-- args: ids
-- Returns a number per id: -3 cancelled and purged, -2 unknown, -1 not ended, or the bytes that it stores.
local sizes = {}
for i, id in ipairs(args.ids) do
  local fields = redis.pcall('HMGET', K.job .. id, 'state', 'bytes')
  if fields.err or not fields[1] then
    sizes[i] = call('ZSCORE', K.purged, id) and -3 or -2
  else
    sizes[i] = has_ended({state = fields[1]}) and number(fields[2], 0) or -1
  end
end
return sizes
