-- ended -> (nothing), whether or not the result was read or acknowledged
-- args: ids?; without them, a batch of the oldest ended jobs
-- Returns {jobs purged, ids looked at}.
local purged, ids = 0, args.ids or due(K.retained, now)
for _, id in ipairs(ids) do
  local job = load_job(id)
  if job and has_ended(job) then
    forget(id, job)
    purged = purged + 1
  end
  call('ZREM', K.retained, id)
end
wake_if_back_in_budget()
return {purged, #ids}
