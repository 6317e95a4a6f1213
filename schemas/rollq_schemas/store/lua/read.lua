-- unread -> read: the results no longer count toward the budget.
-- args: ids, unless_held? (only those that every consumer group has acknowledged)
-- Returns nothing.
for _, id in ipairs(args.ids) do
  local fields = call('HMGET', K.job .. id, 'bytes', 'read_at', 'entry')
  if not (args.unless_held and is_held(fields[3])) then
    mark_read(id, {bytes = fields[1] or nil, read_at = fields[2] or nil})
  end
end
wake_if_back_in_budget()
return 0
