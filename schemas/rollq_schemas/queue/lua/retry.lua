-- failed, cancelled or expired -> queued, as the next run, with the checkpoints that stop_waiting.lua has kept
-- args: ids, token (the same when a call is repeated),
--       waiter (empty, or as given to submit.lua: a job that has ended since then stays ended, so a cancel holds)
-- Returns the ids that this token has started again. A rejected request has no job to run, so it stays failed.
-- So does a job whose pin has ended, or is not the caller's `args.pin` if it has one.
local retried = {}
for _, id in ipairs(args.ids) do
  local job, key = load_job(id), K.job .. id
  local is_wanted = (job and job.waiters or ''):find(args.waiter, 1, true)
  if job and (job.pin or args.pin) then
    is_wanted = is_wanted and job.pin == (args.pin or job.pin) and call('SISMEMBER', K.pins, job.pin) == 1
  end
  if job and call('HGET', key, 'retry_token') == args.token then
    retried[#retried + 1] = id
  elseif job and has_ended(job) and job.state ~= 'done' and job.place and is_wanted then
    if not job.checkpoints then call('HDEL', key, 'tokens') end
    -- The checkpoints return to the backlog, so `undo_end` must not see them.
    count('backlog_bytes', number(job.checkpoint_bytes, 0))
    job.checkpoints = nil
    undo_end(id, job)
    job.place = next_sequence()
    call('HDEL', key, 'worker', 'lease', 'faults', 'crashes', 'crowd', 'suspicions', 'started_at', 'finished_at',
      'version', 'older_versions', 'error_code', 'error', 'entry', 'dropped_at', 'doubted')
    call('HSET', key, 'state', 'queued', 'run', number(job.run, 1) + 1, 'attempts', 0, 'place', job.place,
      'submitted_at', stamp, 'retry_token', args.token)
    admit(id, job)
    retried[#retried + 1] = id
  end
end
return retried
