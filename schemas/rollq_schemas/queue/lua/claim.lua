-- queued -> running
-- args: worker, lease (the new token), epoch and version (what the worker has reached), free (empty
--       slots), spare (samples it may prefetch), load (jobs it holds), without (adapters it lacks),
--       last_job? (while it fetches new weights, it may take only jobs accepted up to this one)
--       A worker with a prefix cache adds: newcomers (how many jobs the cache has room for, beside the turns of its
--       own sessions), patience_ms (the wait that costs as much as computing a prompt again), waiting? (by tag, the
--       best priority among the jobs that it holds back)
-- Returns {outcome, jobs, ms until a job that waits for another worker may be taken?}. The outcome is 'behind' (look
-- at the control record first), 'more' (work is left), 'listed' (the worker will be woken) or 'none'. A job is {id,
-- run, attempt, n, crowd, suspicions, checkpoints, ms waited, spec or '' if it is large}.
local LANE_WINDOW, PEER_WINDOW = 64, 64
local PREFIX_MS, PREFIX_IMBALANCE, WAITING_TAGS = 120000, 16, 8
local OTHERS, MY_PREFIXES, MY_SESSIONS = 0, 1, 2
local FIELDS = {
  'state', 'run', 'n', 'tag', 'session', 'faults', 'crowd', 'checkpoints', 'submitted_at', 'deadline_at',
  'spec_bytes', 'suspicions', 'prefixes',
}
local me = args.worker

call('ZREM', K.idle, me)
call('ZREM', K.woken, me)
local paused = call('HMGET', K.control, 'paused', 'paused:' .. me)
if epoch() ~= args.epoch or paused[1] or paused[2] or call('EXISTS', K.worker .. me) == 0 then
  return {'behind', {}}
end

local without = as_set(args.without)
local jobs, ids, overdue, samples, bytes = {}, {}, {}, 0, 0
local inline, spec_keys = {}, {}

local fleet_size
local function is_routed(job)
  if not (args.patience_ms and job.prefixes) then return false end
  fleet_size = fleet_size or call('ZCARD', K.workers)
  return fleet_size > 1
end

local function take(id, job)
  local attempt = number(job.faults, 0) + 1
  call('HSET', K.job .. id, 'state', 'running', 'worker', me, 'lease', args.lease, 'started_at', stamp,
    'attempts', job.faults and attempt or '1')
  count('queued', -1)
  count_running(job, 1)
  if job.session then
    call('SET', K.session .. job.session, me, 'PX', whole(math.min(3600, setting('retention')) * 1000 + 1))
  end
  for key in (is_routed(job) and job.prefixes or ''):gmatch('%S+') do
    call('SADD', K.prefix .. key, me)
    call('PEXPIRE', K.prefix .. key, whole(math.min(PREFIX_MS, setting('retention') * 1000 + 1)))
  end
  local size = number(job.spec_bytes, math.huge)
  if size <= INLINE_BYTES then
    inline[#inline + 1], spec_keys[#inline + 1], bytes = #jobs + 1, K.spec .. id, bytes + size
  end
  local waited = math.floor(now - number(job.submitted_at, 0) * 1000 + 0.5)
  ids[#ids + 1] = id
  jobs[#jobs + 1] = {
    id, number(job.run, 1), attempt, number(job.n, 1), number(job.crowd, 0), number(job.suspicions, 1),
    number(job.checkpoints, 0), waited, '',
  }
end

local function hand_over()
  for id, job in pairs(overdue) do expire_job(id, job) end
  if #ids > 0 then call('SADD', K.held .. me, unpack(ids)) end
  for i, spec in ipairs(#inline > 0 and call('MGET', unpack(spec_keys)) or {}) do jobs[inline[i]][9] = spec or '' end
end

local function is_overdue(job) return number(job.deadline_at, math.huge) * 1000 <= now end

local function is_for_others(adapter, home)
  return without[adapter] or (home == '!' .. me and another_serves(me, adapter))
end

-- Takes jobs out of turn, for empty slots only. Returns whether some were passed over.
local function take_awaited()
  call('ZREMRANGEBYSCORE', K.awaited, '-inf', now)
  local passed_over = false
  for _, id in ipairs(call('ZRANGE', K.awaited, 0, BATCH_JOBS - 1)) do
    if samples >= args.free or bytes >= BATCH_BYTES then break end
    local job = load_job(id, {'state', 'lane', 'place'})
    local _, adapter, _, home = lane_parts(job and job.lane or '')
    if not job or job.state ~= 'queued' then
      call('ZREM', K.awaited, id)
    elseif not is_ready(id, job, args.version) or is_for_others(adapter, home)
      or tonumber(job.place) > (args.last_job or math.huge) then
      passed_over = true
    else
      call('ZREM', K.awaited, id)
      dequeue(id, job)
      job = load_job(id, FIELDS)
      if is_overdue(job) then overdue[id] = load_job(id) else take(id, job) end
      samples = samples + number(job.n, 1)
    end
  end
  hand_over()
  return passed_over
end

local allowed = claimable()
if allowed ~= 'all' then
  local passed_over = allowed == 'awaited' and take_awaited()
  local left = allowed == 'awaited' and call('EXISTS', K.awaited) == 1
  if left and samples < args.free and not passed_over then return {'more', jobs} end
  if left then wake_least_loaded() end
  if samples >= args.free or passed_over then return {'none', jobs} end
  call('ZADD', K.idle, args.load + #jobs, me)
  return {'listed', jobs}
end

local function reindex(name)
  local head = call('ZRANGE', K.lane .. name, 0, 0, 'WITHSCORES')
  if head[1] then call('ZADD', K.lanes, head[2], name) else call('ZREM', K.lanes, name) end
end

local unblocked = due(K.parked, args.version)
for _, name in ipairs(unblocked) do
  call('ZREM', K.parked, name)
  reindex(name)
end

-- Takes the most urgent lanes. If too many are equally urgent, it takes a window of them that moves with the clock.
local function lane_window()
  local flat = call('ZRANGE', K.lanes, 0, LANE_WINDOW, 'WITHSCORES')
  local horizon = flat[2 * LANE_WINDOW + 2]
  if horizon and horizon == flat[2] then
    local total = call('ZCOUNT', K.lanes, horizon, horizon)
    local first = math.max(0, math.min(tonumber(clock[2]) % (total + LANE_WINDOW) - LANE_WINDOW, total - LANE_WINDOW))
    flat = call('ZRANGE', K.lanes, first, first + LANE_WINDOW - 1, 'WITHSCORES')
  end
  local names = {}
  for i = 1, math.min(#flat, 2 * LANE_WINDOW), 2 do names[#names + 1] = flat[i] end
  -- In a large fleet, the lanes of other workers must not hide those that this one should look at first.
  local listed = as_set(names)
  for i = 1, horizon and LANE_WINDOW or 0 do
    for _, home in ipairs({me, '~' .. me, ''}) do
      local name = (names[i]:match('^.*\t') or '') .. home
      if not listed[name] and call('ZSCORE', K.lanes, name) then names[#names + 1] = name end
      listed[name] = true
    end
  end
  return names, tonumber(horizon or '') or math.huge
end

local names, horizon = lane_window()
local lanes, ready, passed_over, parked = {}, 0, false, false
local busy, newcomers, retry_ms = {}, args.newcomers or math.huge, nil

-- Sets the lane's `place`, `id` and `priority` to its next job, or `id` to nil.
local function advance(lane)
  lane.at = lane.at + 2
  if lane.at > #lane.buffer then
    local ahead = math.ceil(math.min(BATCH_JOBS, args.free + args.spare) / #names)
    lane.buffer, lane.at = call('ZRANGE', lane.key, lane.taken, lane.taken + ahead, 'WITHSCORES'), 1
  end
  local member = lane.buffer[lane.at]
  lane.id = member and member:sub(PLACE_WIDTH + 1)
  if not member then return end
  lane.place, lane.priority = number(member:sub(1, PLACE_WIDTH), 0), tonumber(lane.buffer[lane.at + 1])
  if args.last_job and lane.place > args.last_job then lane.id, passed_over = nil, true end
  if lane.id and lane.is_foreign and args.patience_ms then
    local since = call('HMGET', K.job .. lane.id, 'routed_at', 'submitted_at')
    local wait = math.ceil(number(since[1] or since[2], 0) * 1000 + args.patience_ms - now)
    if wait > 0 then lane.id, retry_ms = nil, math.min(wait, retry_ms or wait) end
  end
end

local function is_worth_waiting_for(worker)
  local state = call('HGET', K.worker .. worker, 'state')
  return (state == 'serving' or state == 'fetching') and is_fresh(worker)
end

local function open_lane(name, tag, home)
  local worker = home:match('^~?([^!].*)') or ''
  local is_foreign = worker ~= '' and worker ~= me and is_worth_waiting_for(worker)
  if is_foreign and (newcomers == 0 or call('ZSCORE', K.idle, worker)) then return end
  local lane = {
    name = name, key = K.lane .. name, tag = tag, home = home, is_foreign = is_foreign, buffer = {}, at = 0, taken = 0,
    nearness = home == me and MY_SESSIONS or worker == me and MY_PREFIXES or OTHERS,
  }
  advance(lane)
  lanes[#lanes + 1] = lane
  busy[tag] = busy[tag] or counted('samples:' .. tag, K.busy)
  if lane.id and lane.nearness == OTHERS then ready = ready + call('ZCARD', lane.key) end
end

for _, name in ipairs(names) do
  local min_version, adapter, tag, home = lane_parts(name)
  local adapter_paused = adapter and is_paused(adapter)
  if not min_version then
    call('ZREM', K.lanes, name)
  elseif adapter_paused or tonumber(min_version) > args.version then
    call('ZREM', K.lanes, name)
    call('ZADD', K.parked, adapter_paused and '+inf' or min_version, name)
    parked = true
  elseif is_for_others(adapter, home) then
    passed_over = true
  else
    open_lane(name, tag, home)
  end
end

local function goes_before(a, b)
  if a.priority ~= b.priority then return a.priority < b.priority end
  if busy[a.tag] ~= busy[b.tag] then return busy[a.tag] < busy[b.tag] end
  if a.nearness ~= b.nearness then return a.nearness > b.nearness end
  return a.place < b.place
end

-- The loads of the other workers that have empty slots, least first.
local function peer_loads()
  local found, idle = {}, call('ZRANGE', K.idle, 0, PEER_WINDOW - 1, 'WITHSCORES')
  for i = 2, #idle, 2 do found[#found + 1] = tonumber(idle[i]) end
  for _, worker in ipairs(call('ZRANGEBYSCORE', K.woken, now - WOKEN_MS, '+inf', 'LIMIT', 0, PEER_WINDOW)) do
    found[#found + 1] = call('SCARD', K.held .. worker)
  end
  table.sort(found)
  return found
end

-- With other workers idle, take only what brings this one level with them, and prefetch nothing.
local peers = peer_loads()
local room, share = args.free + args.spare, math.huge
if #peers > 0 then
  local total, workers = ready + args.load, 1
  for _, load in ipairs(peers) do
    if load >= total / workers then break end
    total, workers = total + load, workers + 1
  end
  room, share = args.free, math.max(1, math.ceil(total / workers) - args.load)
end

-- A worker with a full cache still takes the first job of each tag. It then has one at hand when room comes free, and
-- can let an urgent job, or a tag that is short of its share, displace others.
local waiting, waiting_tags, most_urgent = #peers == 0 and newcomers == 0 and args.waiting, 0, math.huge
for _, priority in pairs(waiting or {}) do
  waiting_tags, most_urgent = waiting_tags + 1, math.min(most_urgent, priority)
end

local function may_take(lane)
  if lane.nearness == MY_SESSIONS then return true end
  if newcomers > 0 then return share > 0 or lane.nearness == MY_PREFIXES end
  return waiting and lane.priority < (waiting[lane.tag] or waiting_tags < WAITING_TAGS and math.huge or most_urgent)
end

local function next_lane()
  local best
  for _, lane in ipairs(lanes) do
    if lane.id and may_take(lane) and (not best or goes_before(lane, best)) then best = lane end
  end
  return best
end

-- Another worker that has computed the job's longest known prefix, unless it has far more to do than this one.
local loads = {}
local function holder_of(job, lane)
  for key in job.prefixes:gmatch('%S+') do
    if call('SISMEMBER', K.prefix .. key, me) == 1 then return end
    for _, worker in ipairs(call('SRANDMEMBER', K.prefix .. key, 2)) do
      loads[worker] = loads[worker] or is_worth_waiting_for(worker)
        and call('SCARD', K.held .. worker) + call('ZCARD', lane.key .. '~' .. worker)
      if loads[worker] and loads[worker] < args.load + #jobs + PREFIX_IMBALANCE then return worker end
    end
  end
end

local function send_to(worker, id, lane)
  local job = {lane = lane.name, priority = whole(lane.priority), place = string.format(PLACE_FORMAT, lane.place)}
  set_home(id, job, '~' .. worker)
  call('HSET', K.job .. id, 'routed_at', stamp)
  enqueue(id, job)
  loads[worker] = loads[worker] + 1
end

for _ = 1, BATCH_JOBS do
  local lane = next_lane()
  if not lane or samples >= room or bytes >= BATCH_BYTES then break end
  -- More urgent jobs lie past the window. They are no reason to stop if this worker may be unable to take them.
  if lane.priority > horizon and newcomers > 0 and not retry_ms then break end
  local id, job = lane.id, load_job(lane.id, FIELDS)
  local holder = job and lane.home == '' and is_routed(job) and holder_of(job, lane)
  if not job then
    count('queued', -1)
  elseif job.state == 'queued' and is_overdue(job) then
    overdue[id] = load_job(id)
  elseif job.state == 'queued' and holder then
    send_to(holder, id, lane)
  elseif job.state == 'queued' then
    take(id, job)
    samples, busy[lane.tag] = samples + number(job.n, 1), busy[lane.tag] + number(job.n, 1)
    if lane.nearness == OTHERS then share = share - 1 end
    if lane.nearness ~= MY_SESSIONS then newcomers, waiting = newcomers - 1, false end
  end
  lane.taken = lane.taken + 1
  advance(lane)
end

local moved = parked or #unblocked == BATCH_JOBS
for _, lane in ipairs(lanes) do
  if lane.taken > 0 then call('ZREMRANGEBYRANK', lane.key, 0, lane.taken - 1) end
  moved = moved or lane.taken > 0
  reindex(lane.name)
end
hand_over()

local left = moved and (horizon < math.huge or #unblocked == BATCH_JOBS)
for _, lane in ipairs(lanes) do left = left or lane.id ~= nil end
local has_room = newcomers > 0
if moved and samples < room and ((left and share > 0 and has_room) or next_lane()) then return {'more', jobs} end
-- A worker that cannot take some of the waiting jobs must not absorb the wake-ups for them.
local listed = samples < args.free and has_room and not passed_over
if left or passed_over then wake_least_loaded() end
if listed then call('ZADD', K.idle, args.load + #jobs, me) end
local has_more = moved and left and has_room and #peers == 0
return {listed and 'listed' or has_more and 'more' or 'none', jobs, retry_ms}
