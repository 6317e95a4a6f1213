-- queued or running -> cancelled
-- args: ids
-- Returns the ids that are now cancelled.
return cancel_jobs(args.ids, 'cancelled', 'a client cancelled it')
