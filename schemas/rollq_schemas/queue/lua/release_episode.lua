-- The results of an episode that its trainer has had, or given up, may be dropped like any that were read.
-- args: id, jobs (a batch of its jobs)
-- Returns nothing.
call('HDEL', K.episode .. args.id, 'pinned')
set_episode_reader(args.id, nil)
stop_counting_episode(args.id)
if call('EXISTS', K.of_session .. args.id) == 0 then call('UNLINK', K.episode .. args.id, K.turns .. args.id) end
keep_episode(args.id)
mark_read(args.jobs)
for _, id in ipairs(args.jobs) do
  local is_read = call('HEXISTS', K.job .. id, 'bytes') == 1 and call('HEXISTS', K.unread, id) == 0
  if is_read then
    gather('ZADD', K.read, now_text, id)
    start_retention(id)
  end
end
wake_if_back_in_budget()
