-- abortable -> aborted. The job stays queued or running, until a worker ends it with the tokens that it has.
-- args: ids. Only a gateway's requests outside episodes are abortable, and other jobs are left alone.
-- Returns the ids that are now aborted.
local aborted = {}
for _, id in ipairs(args.ids) do
  if call('SMOVE', K.abortable, K.aborted, id) == 1 then aborted[#aborted + 1] = id end
end
for _, worker in ipairs(aborted[1] and live_workers() or {}) do wake(worker, 'look') end
return aborted
