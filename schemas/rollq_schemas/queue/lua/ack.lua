-- A consumer group lets go of results that were delivered to it.
-- args: group, ids
-- Returns how many it held until now.
local released = 0
if not consumer_groups()[args.group] then return 0 end
for _, id in ipairs(args.ids) do
  local job = load_job(id)
  if job and job.entry then
    local acknowledged = call('XACK', K.ended, args.group, job.entry)
    released = released + acknowledged
    if not is_held(job.entry) then mark_released(id, job) elseif acknowledged == 1 then keep_for_groups(id) end
  end
end
wake_if_back_in_budget()
return released
