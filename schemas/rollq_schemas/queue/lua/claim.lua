-- queued -> running, or to the lane of another worker, for the jobs that routing.py has picked
-- args: worker, lease (the new token), epoch and pin (what it has reached), load (jobs that it holds), free (empty slots),
--       by_prefix (record the jobs' prefixes), and the `Plan` of routing.py: picks, room, may_idle, leaves_work;
--       or `aborted`, to take a batch of the aborted jobs, which a worker answers in any state
-- Returns {whether the worker is listed as idle, whether every pick was met, jobs}, or nothing if the worker must read
-- the control record first. A job has the fields of `Claim` in leases.py.

local FIELDS = {
  'state', 'run', 'n', 'tag', 'session', 'faults', 'crowd', 'checkpoints', 'submitted_at', 'deadline_at',
  'spec_bytes', 'suspicions', 'prefixes', 'share',
}
local me = args.worker
local was_woken = stop_idling(me, args.pin)
if not args.aborted and is_behind(me, args.epoch, args.pin) or call('EXISTS', K.worker .. me) == 0 then return end

local jobs, ids, overdue, samples, bytes = {}, {}, {}, 0, 0
local inline, spec_keys, popped_lanes = {}, {}, {}

local function lease(id, job, adapter)
  local attempt, size, n = number(job.faults, 0) + 1, number(job.spec_bytes, math.huge), number(job.n, 1)
  call('HSET', K.job .. id, 'state', 'running', 'worker', me, 'lease', args.lease, 'started_at', stamp,
    'attempts', job.faults and attempt or '1')
  if adapter ~= '' and not job.tag then
    job.share = adapter
    call('HSET', K.job .. id, 'share', adapter)
  end
  count('queued', -1)
  count_running(job, 1)
  record_affinity(me, job.session, args.by_prefix and job.prefixes)
  if size <= INLINE_BYTES then
    inline[#inline + 1], spec_keys[#inline + 1], bytes = #jobs + 1, K.spec .. id, bytes + size
  end
  local waited_ms = math.floor(now - number(job.submitted_at, 0) * 1000 + 0.5)
  ids[#ids + 1], samples = id, samples + n
  jobs[#jobs + 1] = {
    id, number(job.run, 1), attempt, n, number(job.crowd, 0), number(job.suspicions, 1), number(job.checkpoints, 0),
    waited_ms, '',
  }
end

local function forward(id, worker)
  local job = load_job(id, {'lane', 'priority', 'place'})
  set_affinity(id, job, '~' .. worker)
  call('HSET', K.job .. id, 'routed_at', stamp)
  enqueue(id, job)
end

-- Other workers may have claimed since the survey, so a pick takes the lane's present first jobs, within its bounds.
local function members_of(pick, key)
  if not pick.awaited then
    return call('ZRANGEBYSCORE', key, '-inf', pick.max_priority or '+inf', 'LIMIT', 0, pick.jobs)
  end
  call('ZREM', K.awaited, pick.awaited)
  local member = (call('HGET', K.job .. pick.awaited, 'place') or '') .. pick.awaited
  return {call('ZSCORE', key, member) and member or nil}
end

-- Returns whether it has popped as many jobs as the pick asks for.
local function pop(pick)
  local key, popped, _, adapter = K.lane .. pick.lane, {}, lane_parts(pick.lane)
  for _, member in ipairs(members_of(pick, key)) do
    local sequence, id = member_parts(member)
    if samples >= args.room or bytes >= BATCH_BYTES or sequence > (pick.max_sequence or sequence) then break end
    local job = load_job(id, FIELDS)
    if not job then
      count('queued', -1)
    elseif job.state == 'queued' and number(job.deadline_at, math.huge) * 1000 <= now then
      overdue[id] = load_job(id)
    elseif job.state == 'queued' then
      if pick.forward_to then forward(id, pick.forward_to) else lease(id, job, adapter) end
    end
    popped[#popped + 1] = member
  end
  if #popped > 0 then popped_lanes[pick.lane] = call('ZREM', key, unpack(popped)) end
  return #popped == pick.jobs
end

for _, id in ipairs(args.aborted and call('SRANDMEMBER', K.aborted, BATCH_JOBS) or {}) do
  local job = load_job(id, {'state', 'lane', 'place', 'pin'})
  if not job or has_ended(job) then
    call('SREM', K.aborted, id)
  elseif job.state == 'queued' and (job.pin or '') == args.pin and bytes < BATCH_BYTES then
    dequeue(id, job)
    lease(id, load_job(id, FIELDS), '')
  end
end

local is_met = true
for _, pick in ipairs(args.picks) do is_met = pop(pick) and is_met end
for name in pairs(popped_lanes) do reindex_lane(name) end
for id, job in pairs(overdue) do expire_job(id, job) end
if #ids > 0 then call('SADD', K.held .. me, unpack(ids)) end
for i, spec in ipairs(#inline > 0 and call('MGET', unpack(spec_keys)) or {}) do jobs[inline[i]][9] = spec or '' end

-- A wake-up that has reached this worker since its survey must go on to another if this one is full now.
local is_listed = args.may_idle and is_met and samples < args.free
if args.leaves_work or not is_met or (was_woken and not is_listed) then wake_least_loaded(args.pin) end
if is_listed then call('ZADD', in_pin(K.idle, args.pin), args.load + #jobs, me) end
return {is_listed and 1 or 0, is_met and 1 or 0, jobs}
