-- unread -> read: the results no longer count toward the budget, once no consumer group holds them either.
-- args: ids and reader? (whose private jobs they are); or ids and after_a_group (a consumer group was deleted, so
--       what the others have acknowledged is read); or nothing (the last was deleted: a batch of what was kept for it)
-- Returns 1 if more may be left, otherwise 0.
local ids = args.ids or (not next(consumer_groups()) and call('SRANDMEMBER', K.kept, BATCH_JOBS)) or {}
if args.reader then
  call('SREM', K.reader .. args.reader, unpack(ids))
  if call('EXISTS', K.reader .. args.reader) == 0 then call('ZREM', K.readers, args.reader) end
end
if args.after_a_group then
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if job and not is_held(job.entry) then mark_released(id, job) end
  end
else
  mark_read(ids)
end
if not args.ids and #ids > 0 then call('SREM', K.kept, unpack(ids)) end
wake_if_back_in_budget()
return #ids == BATCH_JOBS and 1 or 0
