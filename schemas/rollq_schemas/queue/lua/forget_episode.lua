-- any state -> (nothing), for an episode and a batch of its jobs
-- args: id, jobs, unless_held (spare the jobs that a consumer group holds)
-- Returns the number of jobs that were purged.
local purged = forget_episode(args.id, args.jobs, args.unless_held)
wake_if_back_in_budget()
return purged
