-- Creates a consumer group at the oldest retained result, or deletes one.
-- args: group, exists
-- Returns nothing.
if args.exists then
  call('SADD', K.groups, args.group)
  if not consumer_groups()[args.group] then call('XGROUP', 'CREATE', K.ended, args.group, 0, 'MKSTREAM') end
else
  if consumer_groups()[args.group] then call('XGROUP', 'DESTROY', K.ended, args.group) end
  call('SREM', K.groups, args.group)
end
return 0
