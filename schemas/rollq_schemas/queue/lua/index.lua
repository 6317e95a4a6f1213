-- Adds jobs that the first release has submitted or ended to the indexes of their sessions and versions.
-- args: ids, caught_up? ({counter, value as text}: how far that release had come when the scan that ends here began)
-- Returns nothing.
for _, id in ipairs(args.ids) do
  local job = load_job(id, {'state', 'session', 'version'})
  if job and job.session then call('SADD', K.of_session .. job.session, id) end
  if job then index_versions('SADD', id, job.version) end
end
if args.caught_up then call('HSET', K.counts, unpack(args.caught_up)) end
