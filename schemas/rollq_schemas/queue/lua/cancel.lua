-- queued or running -> cancelled
-- args: ids, or tag (a batch of its unfinished jobs)
-- Returns the ids that are now cancelled.
local cancelled = {}
local ids = args.ids or call('SPOP', K.tagged .. args.tag, BATCH_JOBS)
for _, id in ipairs(ids) do
  local job = load_job(id)
  local open = job and not has_ended(job)
  if open then abort_job(id, job, 'cancelled', 'cancelled', 'a client cancelled it') end
  if open or (job and job.state == 'cancelled') then cancelled[#cancelled + 1] = id end
end
return cancelled
