-- Finds which adapters an unfinished job names, whether it waits, runs or belongs to a worker that has died.
-- args: names
-- Returns those of the names.
local unseen, found = as_set(args.names), {}

local function see(lane)
  local _, adapter = lane_parts(lane or '')
  if unseen[adapter or ''] then unseen[adapter], found[#found + 1] = nil, adapter end
end

local function see_jobs(ids)
  for _, id in ipairs(ids) do
    if #found == #args.names then return end
    see(call('HGET', K.job .. id, 'lane'))
  end
end

for _, lane in ipairs(call('ZRANGE', K.lanes, 0, -1)) do see(lane) end
for _, lane in ipairs(call('ZRANGE', K.parked, 0, -1)) do see(lane) end
see_jobs(call('ZRANGE', K.delayed, 0, -1))
for _, worker in ipairs(call('ZRANGE', K.workers, 0, -1)) do see_jobs(call('SMEMBERS', K.held .. worker)) end
return found
