-- running -> queued, or failed when a fault uses its last attempt
-- args.jobs: {id, lease, fault?, delay_ms?, to_anyone?, to_another?}; see `Release` in leases.py.
--            Without a fault it costs no attempt.
-- Returns nothing. Jobs under another lease are left alone.

-- The cause may lie with the worker, so the job's next try is on another one if there is any.
local function blame(id, job, fault)
  local key, elsewhere = K.job .. id, another_serves(job.worker, job.lane:match('\t([^\t]*)'))
  if elsewhere then set_affinity(id, job, '!' .. job.worker) end
  if not fault.repeatable then
    fault_job(id, job, fault)
  elseif elsewhere and call('HSETNX', key, 'doubted', job.worker) == 1 then
    call('HSET', key, 'error_code', fault.code, 'error', fault.message)
    requeue(id, job)
  else
    abort_job(id, job, 'failed', fault.code, fault.message)
  end
end

for _, release in ipairs(args.jobs) do
  local job = load_job(release.id)
  if is_owned(job, release.lease) then
    if release.to_anyone and not job.lane:find('\t![^\t]*$') then set_affinity(release.id, job, '') end
    if release.to_another then set_affinity(release.id, job, '!' .. job.worker) end
    if release.fault then blame(release.id, job, release.fault) else requeue(release.id, job, release.delay_ms) end
  end
end
return 0
