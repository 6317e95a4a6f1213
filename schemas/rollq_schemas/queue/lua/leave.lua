-- A worker signs off. What it still holds goes back to the queue at no cost.
-- args: worker
-- Returns 1 while there is more to do, otherwise 0.
for _, id in ipairs(call('SPOP', K.held .. args.worker, BATCH_JOBS)) do
  local job = load_job(id)
  if job and job.state == 'running' and job.worker == args.worker then requeue(id, job) end
end
if call('EXISTS', K.held .. args.worker) == 1 then return 1 end
remove_worker(args.worker)
return 0
