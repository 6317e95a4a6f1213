-- Waiting jobs, and waking the workers that can take them.
--
-- Jobs that may run under the same conditions share a lane, so blocked ones are set aside a lane
-- at a time, however many they are. A lane is ordered by priority, then by `place`.
local PLACE_WIDTH = 12
-- Workers send a heartbeat at least once a second. No work is set aside for one that is silent for longer than this.
local FRESH_MS = 3000

-- `home` is the worker that ran the jobs' session. After a '~' it is one that has computed a prefix of theirs, and
-- after a '!' the one that they avoid.
local function lane_name(min_version, adapter, tag, home)
  return table.concat({min_version or '0', adapter or '', tag or '', home or ''}, '\t')
end

local function set_home(id, job, home)
  job.lane = job.lane:match('^.*\t') .. home
  call('HSET', K.job .. id, 'lane', job.lane)
end

local function is_fresh(worker)
  return (tonumber(call('HGET', K.worker .. worker, 'seen_ms') or '') or 0) > now - FRESH_MS
end

-- 'work' asks for a claim, 'look' for a heartbeat.
local function wake(worker, message)
  if call('EXISTS', K.worker .. worker) == 1 and not call('LPOS', K.wake .. worker, message) then
    call('RPUSH', K.wake .. worker, message)
  end
end

-- A worker that is woken is no longer idle, but the others leave it its share of the work for this long.
local WOKEN_MS = 250

-- Waking one worker is enough, because a claim that leaves work behind wakes the next.
local function wake_least_loaded()
  while true do
    local worker = call('ZPOPMIN', K.idle)[1]
    if not worker then return end
    if is_fresh(worker) then
      call('ZADD', K.woken, now, worker)
      call('PEXPIRE', K.woken, WOKEN_MS)
      return wake(worker, 'work')
    end
  end
end

local grown_lanes = {}
local function enqueue(id, job)
  local priority, lane = tonumber(job.priority or ''), job.lane
  gather('ZADD', K.lane .. lane, priority and job.priority or '0', job.place .. id)
  grown_lanes[lane] = math.min(priority or 0, grown_lanes[lane] or math.huge)
end

local function flush_lanes()
  local for_anyone = false
  for lane, priority in pairs(grown_lanes) do
    call('ZADD', K.lanes, 'LT', priority, lane)
    local home = lane:match('\t~?([^\t]*)$')
    -- A worker with a full cache is not listed as idle, and still has room for the turns of its own sessions.
    local is_there = home ~= '' and is_fresh(home)
    if is_there then wake(home, 'work') end
    for_anyone = for_anyone or not (is_there and call('ZSCORE', K.idle, home))
  end
  if for_anyone then wake_least_loaded() end
end

local function dequeue(id, job)
  call('ZREM', K.delayed, id)
  if not (job.lane and job.place) then return end
  flush_gathered()
  call('ZREM', K.lane .. job.lane, job.place .. id)
  if call('EXISTS', K.lane .. job.lane) == 0 then
    call('ZREM', K.lanes, job.lane)
    call('ZREM', K.parked, job.lane)
    grown_lanes[job.lane] = nil
  end
end
