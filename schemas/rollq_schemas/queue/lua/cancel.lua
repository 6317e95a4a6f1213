-- queued or running -> cancelled
-- args: ids, or tag (a batch of its unfinished jobs)
-- Returns the ids that are now cancelled.
return cancel_jobs(args.ids or call('SPOP', K.tagged .. args.tag, BATCH_JOBS), 'cancelled', 'a client cancelled it')
