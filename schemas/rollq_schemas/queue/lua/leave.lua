-- A worker signs off. What it still holds goes back to the queue at no cost.
-- args: worker
-- Returns 1 while there is more to do, otherwise 0.
return take_jobs_from(args.worker, requeue) and 1 or 0
