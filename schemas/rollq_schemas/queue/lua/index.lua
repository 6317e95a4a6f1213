-- Adds jobs that a client of the first release submitted to the index of their sessions.
-- args: ids, caught_up? (as text: how many such jobs had been accepted when the scan that ends here began)
-- Returns nothing.
for _, id in ipairs(args.ids) do
  local job = load_job(id, {'state', 'session'})
  if job and job.session then call('SADD', K.of_session .. job.session, id) end
end
if args.caught_up then call('HSET', K.counts, 'caught_up', args.caught_up) end
