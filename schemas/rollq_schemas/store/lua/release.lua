-- running -> queued, or failed when a fault uses its last attempt
-- args.jobs: {id, lease, fault?, delay_ms?}; see `fault_job`. Without a fault it costs no attempt.
-- Returns nothing. Jobs under another lease are left alone.
for _, release in ipairs(args.jobs) do
  local job = load_job(release.id)
  if is_owned(job, release.lease) then
    if release.fault then fault_job(release.id, job, release.fault) else requeue(release.id, job, release.delay_ms) end
  end
end
return 0
