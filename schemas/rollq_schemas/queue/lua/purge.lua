-- ended -> (nothing), whether or not the result was read or acknowledged
-- args: ids? (without them, a batch of the oldest ended jobs), unless_held? (spare those that a consumer group holds)
-- Returns {jobs purged, ids looked at}.
local purged, ids = 0, args.ids or due(K.retained, '+inf')
for _, id in ipairs(ids) do
  local job = load_job(id)
  if not (job and has_ended(job)) then
    call('ZREM', K.retained, id)
  elseif not (args.unless_held and is_held(job.entry)) then
    forget_early(id, job)
    purged = purged + 1
  end
end
wake_if_back_in_budget()
return {purged, #ids}
