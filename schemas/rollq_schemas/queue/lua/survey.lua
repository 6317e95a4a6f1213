-- Shows a worker the most urgent lanes and the workers that they prefer, so that routing.py can choose what to claim.
-- args: worker, epoch, version and pin (what it has reached), depth (jobs to show), by_prefix (show who has their
--       prefixes), hidden_owners (see routing.py), load (jobs that it holds), idle_below (it is listed as idle if fewer
--       jobs than this wait for any worker), is_slow
-- Returns the `Survey` of routing.py as JSON, or nothing if the worker must read the control record first.

-- This many lanes, and as many idle workers, bound the script's time in a queue of any size.
local WINDOW = 64
local me, lanes, holders, loads, for_anyone = args.worker, {}, {}, {}, 0
local index, idle = in_pin(K.lanes, args.pin), in_pin(K.idle, args.pin)
stop_idling(me, args.pin)
if is_behind(me, args.epoch, args.pin) then return end
local survey = {by_prefix = args.by_prefix and call('ZCARD', K.workers) > 1}
if args.is_slow then
  survey.tokens_per_job = counted('tokens') / math.max(1, counted('accepted') - counted('queued') - counted('running'))
end

-- If too many lanes are equally urgent, the window moves over them with the clock.
local function most_urgent_lanes()
  local flat, names = call('ZRANGE', index, 0, WINDOW, 'WITHSCORES'), {}
  local horizon = flat[2 * WINDOW + 2]
  if horizon and horizon == flat[2] then
    local total = call('ZCOUNT', index, horizon, horizon)
    local first = math.max(0, math.min(tonumber(clock[2]) % (total + WINDOW) - WINDOW, total - WINDOW))
    flat = call('ZRANGE', index, first, first + WINDOW - 1, 'WITHSCORES')
  end
  for i = 1, math.min(#flat, 2 * WINDOW), 2 do names[#names + 1] = flat[i] end
  -- In a large fleet, the lanes of other workers must not hide those that this one should look at first.
  local listed = as_set(names)
  for i = 1, horizon and WINDOW or 0 do
    for _, affinity in ipairs({me, '~' .. me, ''}) do
      local name = with_affinity(names[i], affinity)
      if not listed[name] and call('ZSCORE', index, name) then names[#names + 1] = name end
      listed[name] = true
    end
  end
  return names, number(horizon)
end

local function owner_of(name)
  local preferred = name:match('\t~?([^!\t][^\t]*)$')
  if preferred and preferred ~= me and is_serving(preferred, name, args.version, args.pin) then
    return call('ZSCORE', idle, preferred) and 'idle' or 'busy'
  end
end

-- Every worker may have a system prompt, so two of a prefix's holders stand for all.
local function show_holders(prefix, lane)
  local workers = call('SISMEMBER', K.prefix .. prefix, me) == 1 and {me} or call('SRANDMEMBER', K.prefix .. prefix, 2)
  for _, worker in ipairs(workers) do
    if not loads[worker] and is_serving(worker, lane, args.version, args.pin) then
      loads[worker] = call('SCARD', K.held .. worker) + call('ZCARD', K.lane .. with_affinity(lane, '~' .. worker))
    end
  end
  holders[prefix] = table.concat(workers, '\t')
end

-- `members` alternates members of the lane and their priorities.
local function show_lane(name, size, members, owner)
  local _, adapter, tag, affinity = lane_parts(name)
  local lane = {name = name, size = size, owner = owner, jobs = {}}
  lane.running = counted('samples:' .. (tag ~= '' and tag or adapter), K.busy)
  lane.avoids_me = affinity == '!' .. me and another_serves(me, adapter)
  for i = 1, #members, 2 do
    local sequence, id = member_parts(members[i])
    local job = load_job(id, {'state', 'n', 'routed_at', 'submitted_at', 'prefixes', 'session'}) or {}
    local waited_ms = math.floor(now - number(job.routed_at or job.submitted_at, 0) * 1000)
    local prefixes = survey.by_prefix and affinity == '' and job.prefixes or ''
    for prefix in prefixes:gmatch('%S+') do
      if not holders[prefix] then show_holders(prefix, name) end
    end
    local samples = math.max(1, math.floor(number(job.n, 1)))
    lane.jobs[#lane.jobs + 1] = {tonumber(members[i + 1]), sequence, samples, waited_ms, prefixes, job.session ~= nil}
  end
  lanes[#lanes + 1] = lane
  if affinity == '' then for_anyone = for_anyone + size end
  return lane
end

local allowed = claimable()
if allowed == 'all' then
  local hidden, names = as_set(args.hidden_owners), nil
  survey.is_partial = unpark(args.version)
  names, survey.horizon = most_urgent_lanes()
  -- The jobs of a single lane are taken in their order, so nothing depends on those behind its first.
  local last = (#names > 1 or survey.by_prefix) and math.ceil(args.depth / #names) or 0
  for _, name in ipairs(names) do
    local owner = owner_of(name)
    local size = not hidden[owner or ''] and call('ZCARD', K.lane .. name)
    if size == 0 or park_if_blocked(name, args.version) then
      call('ZREM', index, name)
      survey.is_partial = survey.is_partial or survey.horizon ~= nil
    elseif size then
      show_lane(name, size, call('ZRANGE', K.lane .. name, 0, last, 'WITHSCORES'), owner)
    end
  end
elseif allowed == 'awaited' then
  survey.is_over_budget, survey.by_prefix = true, false
  for rank, job in ipairs(awaited_jobs()) do
    local lane = show_lane(job.lane, 1, {job.place .. job.id, rank})
    lane.awaited, lane.is_blocked = job.id, lane_pin(job.lane) ~= args.pin or not is_ready(job.id, job, args.version)
  end
  survey.horizon = #lanes == BATCH_JOBS and BATCH_JOBS or nil
end

-- cjson cannot tell an empty list from an empty map, so empty ones are left out.
local tables = {lanes = lanes, holders = holders, loads = loads, idle_loads = lanes[1] and idle_loads(WINDOW, args.pin)}
for field, value in pairs(tables) do survey[field] = next(value) and value or nil end
-- Listing the worker now, and not only at its claim, makes sure that a job that arrives in between wakes it.
survey.is_listed = for_anyone < args.idle_below
if survey.is_listed then call('ZADD', idle, args.load, me) end
return cjson.encode(survey)
