-- Waiting jobs. Those that may run under the same conditions share a lane, so blocked ones are set aside a lane at a
-- time, however many they are. K.lanes has the lanes by their most urgent job, and K.parked those that are set aside.
--
-- A lane is a sorted set by priority. A member is the job's sequence number (the hash's field `place`) followed by its
-- id, so jobs of equal priority are in the order of their arrival.
local SEQUENCE_WIDTH = 12

-- `affinity` is the worker that ran the jobs' session. After a '~' it is one that has computed a prefix of theirs, and
-- after a '!' the one that they avoid. `accepts` is the lowest version that they accept, or '0#' and their pin.
local function lane_name(accepts, adapter, tag, affinity)
  return table.concat({accepts or '0', adapter or '', tag or '', affinity or ''}, '\t')
end

local function lane_parts(name)
  return name:match('^(%d+)#?%x*\t([^\t]*)\t([^\t]*)\t([^\t]*)$')
end

local function lane_pin(name) return name:match('^0#(%x+)') or '' end
local function index_of(name) return in_pin(K.lanes, lane_pin(name)) end

local function with_affinity(name, affinity) return (name:match('^.*\t') or '') .. affinity end

local function set_affinity(id, job, affinity)
  job.lane = with_affinity(job.lane, affinity)
  call('HSET', K.job .. id, 'lane', job.lane)
end

-- The sequence number and the id.
local function member_parts(member)
  return number(member:sub(1, SEQUENCE_WIDTH), 0), member:sub(SEQUENCE_WIDTH + 1)
end

-- Why a lane cannot run under this version, as its score in K.parked: the version that it needs, or '+inf' for a
-- paused adapter.
local function blocked_until(name, version)
  local min_version, adapter = lane_parts(name)
  if not min_version or (adapter ~= '' and call('HEXISTS', K.control, 'paused_adapter:' .. adapter) == 1) then
    return '+inf'
  end
  return tonumber(min_version) > version and min_version
end

local function reindex_lane(name)
  local head = call('ZRANGE', K.lane .. name, 0, 0, 'WITHSCORES')
  if head[1] then call('ZADD', index_of(name), head[2], name) else call('ZREM', index_of(name), name) end
end

-- Returns whether the lane was blocked.
local function park_if_blocked(name, version)
  local score = blocked_until(name, version)
  if not score then return false end
  call('ZREM', index_of(name), name)
  call('ZADD', K.parked, score, name)
  return true
end

-- Brings back a batch of the lanes that waited for this version. Returns whether more may be left.
local function unpark(version)
  local names = due(K.parked, version)
  for _, name in ipairs(names) do
    call('ZREM', K.parked, name)
    reindex_lane(name)
  end
  return #names == BATCH_JOBS
end

local grown_lanes = {}
local function enqueue(id, job)
  local priority, lane = tonumber(job.priority or ''), job.lane
  gather('ZADD', K.lane .. lane, priority and job.priority or '0', job.place .. id)
  grown_lanes[lane] = math.min(priority or 0, grown_lanes[lane] or math.huge)
end

-- Runs when a script ends. It lists the lanes that have grown, and wakes the workers that can take their jobs.
local function flush_lanes()
  local for_anyone = {}
  for lane, priority in pairs(grown_lanes) do
    call('ZADD', index_of(lane), 'LT', priority, lane)
    local pin, preferred = lane_pin(lane), lane:match('\t~?([^\t]*)$')
    -- A worker with a full cache is not listed as idle, and still has room for the turns of its own sessions.
    local is_there = preferred ~= '' and is_fresh(preferred)
    if is_there then wake(preferred, 'work') end
    if not (is_there and call('ZSCORE', in_pin(K.idle, pin), preferred)) then for_anyone[pin] = true end
  end
  for pin in pairs(for_anyone) do wake_least_loaded(pin) end
end

local function dequeue(id, job)
  call('ZREM', K.delayed, id)
  if not (job.lane and job.place) then return end
  flush_gathered()
  call('ZREM', K.lane .. job.lane, job.place .. id)
  if call('EXISTS', K.lane .. job.lane) == 0 then
    call('ZREM', index_of(job.lane), job.lane)
    call('ZREM', K.parked, job.lane)
    grown_lanes[job.lane] = nil
  end
end

local function affinity_ms(seconds) return whole(math.min(seconds, setting('retention')) * 1000 + 1) end

-- Notes that a worker's KV cache now has this session and these prefixes, so that later jobs prefer that worker.
local function record_affinity(worker, session, prefixes)
  -- A prefix is soon evicted from a busy cache. A session may pause for as long as its tools take.
  local PREFIX_SECONDS, SESSION_SECONDS = 120, 3600
  if session then call('SET', K.session .. session, worker, 'PX', affinity_ms(SESSION_SECONDS)) end
  for prefix in (prefixes or ''):gmatch('%S+') do
    call('SADD', K.prefix .. prefix, worker)
    call('PEXPIRE', K.prefix .. prefix, affinity_ms(PREFIX_SECONDS))
  end
end
