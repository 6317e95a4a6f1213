-- queued or running -> cancelled, when the last of the job's waiters leaves
-- args: ids, waiter (as given to submit.lua), keeps_progress (for a retry), purge (forget the job as well)
-- Returns nothing. Nobody may ever ask for the result, so it counts as read.
local unwanted = {}
for _, id in ipairs(args.ids) do
  local job = load_job(id)
  local others = job and (job.waiters or ''):gsub(args.waiter .. ' ', '')
  if others == '' then
    job.keeps_progress, unwanted[#unwanted + 1] = args.keeps_progress, id
    if not has_ended(job) then abort_job(id, job, 'cancelled', 'cancelled', 'its request has left or timed out') end
  elseif job then
    call('HSET', K.job .. id, 'waiters', others)
  end
end
flush_gathered()
mark_read(unwanted)
flush_gathered()
for _, id in ipairs(args.purge and unwanted or {}) do forget(id, load_job(id)) end
wake_if_back_in_budget()
return 0
