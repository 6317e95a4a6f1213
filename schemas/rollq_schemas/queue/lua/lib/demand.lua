-- Back-pressure. Unread results over the budget stop claims, except of what a live reader is waiting for.
-- K.awaited has such jobs and K.hungry such consumer groups, each by the time at which the request lapses.

local function is_waiting_group(group, delivered)
  return number(call('ZSCORE', K.hungry, group), 0) > now
    and #call('XRANGE', K.ended, '(' .. delivered, '+', 'COUNT', 1) == 0
end

-- Which jobs may be claimed: 'all', 'awaited' or 'none'.
local function claimable()
  local unread, budget = counted('unread_bytes'), setting('result_budget')
  if unread <= budget then return 'all' end
  local some_wait, some_lag = false, false
  for group, delivered in pairs(consumer_groups()) do
    if is_waiting_group(group, delivered) then some_wait = true else some_lag = true end
  end
  -- Here reading frees nothing, because a group that does not keep up holds every new result too.
  if some_lag and counted('kept_bytes') > budget then return 'none' end
  return some_wait and 'all' or 'awaited'
end

-- Whether a job waits for nothing but a worker with this version.
local function is_ready(id, job, version)
  return job ~= nil and job.state == 'queued' and not call('ZSCORE', K.delayed, id)
    and not blocked_until(job.lane or '', version)
end

-- A batch of the waiting jobs that readers have asked for, oldest request first. Each has `id`, `lane` and `place`.
local function awaited_jobs()
  call('ZREMRANGEBYSCORE', K.awaited, '-inf', now)
  local jobs = {}
  while #jobs < BATCH_JOBS do
    local id = call('ZRANGE', K.awaited, #jobs, #jobs)[1]
    if not id then break end
    local job = load_job(id, {'state', 'lane', 'place'})
    if job and job.state == 'queued' then job.id, jobs[#jobs + 1] = id, job else call('ZREM', K.awaited, id) end
  end
  return jobs
end
