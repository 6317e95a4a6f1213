-- A consumer group lets go of results that were delivered to it.
-- args: group, ids
-- Returns how many it held until now.
local released = 0
if not consumer_groups()[args.group] then return 0 end
for _, id in ipairs(args.ids) do
  local job = load_job(id)
  if job and job.entry then
    released = released + call('XACK', K.ended, args.group, job.entry)
    if not is_held(job.entry) then mark_released(id, job) end
  end
end
wake_if_back_in_budget()
return released
