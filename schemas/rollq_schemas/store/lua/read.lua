-- unread -> read: the results no longer count toward the budget.
-- args: ids
-- Returns nothing.
for _, id in ipairs(args.ids) do
  local fields = call('HMGET', K.job .. id, 'bytes', 'read_at')
  mark_read(id, {bytes = fields[1] or nil, read_at = fields[2] or nil})
end
wake_if_back_in_budget()
return 0
