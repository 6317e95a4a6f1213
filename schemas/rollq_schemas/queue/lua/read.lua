-- unread -> read: the results no longer count toward the budget.
-- args: ids, unless_held? (only those that every consumer group has acknowledged)
-- Returns nothing.
if args.unless_held then
  for _, id in ipairs(args.ids) do
    local job = load_job(id, {'state', 'bytes', 'entry'})
    if job and not is_held(job.entry) then mark_released(id, job) end
  end
else
  mark_read(args.ids)
end
wake_if_back_in_budget()
return 0
