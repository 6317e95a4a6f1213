-- Back-pressure. Unread results over the budget stop claims, except of what a live reader is waiting for.
-- K.awaited has such jobs and K.hungry such consumer groups, each by the time at which the request lapses.
local DEMAND_MS = 3000

local function is_hungry(group, delivered)
  return number(call('ZSCORE', K.hungry, group), 0) > now
    and #call('XRANGE', K.ended, '(' .. delivered, '+', 'COUNT', 1) == 0
end

-- Which jobs may be claimed: 'all', 'awaited' or 'none'.
local function claimable()
  local unread, budget = counted('unread_bytes'), setting('result_budget')
  if unread <= budget then return 'all' end
  local hungry, idle = false, false
  for group, delivered in pairs(consumer_groups()) do
    if is_hungry(group, delivered) then hungry = true else idle = true end
  end
  -- Here reading frees nothing, because a group that does not keep up holds every new result too.
  if idle and counted('kept_bytes') > budget then return 'none' end
  return hungry and 'all' or 'awaited'
end

-- The fields of a lane's name.
local function lane_parts(name)
  return name:match('^(%d+)\t([^\t]*)\t([^\t]*)\t([^\t]*)$')
end

local function is_paused(adapter)
  return adapter ~= '' and call('HEXISTS', K.control, 'paused_adapter:' .. adapter) == 1
end

-- Whether a job waits for nothing but a worker with this version.
local function is_ready(id, job, version)
  if not job or job.state ~= 'queued' or call('ZSCORE', K.delayed, id) then return false end
  local min_version, adapter = lane_parts(job.lane or '')
  return min_version ~= nil and tonumber(min_version) <= version and not is_paused(adapter)
end
