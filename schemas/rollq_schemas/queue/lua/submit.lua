-- (nothing) -> queued
-- args.kinds: what jobs share, as text: {settings, n, priority, tag?, adapter?, session?, min_version?,
--             max_staleness?, deadline?, keeps_spec?, abortable?}
-- args.ids, and in step with it: digests, sizes, payloads, kind_of (an index into `kinds`), and prompts and
--           prefixes, which are keys from codec/prompts.py or empty
-- args.reader?: {name, lease_ms}, for private jobs. args.awaited?: the caller waits, and has no job in the queue.
-- args.waiter: empty, or the token of a caller that will run stop_waiting.lua if it leaves before the job has ended
-- args.known: by adapter ('' for the base weights), the version that the caller knows the queue to have reached
-- Returns a word per job: 'new', 'known' (same content), 'conflict' (other content) or 'full'; or no word at all, and
-- no job is accepted, if the queue is behind a known version; or as text, why the jobs' `args.pin` has ended.
local function refuse(reply)
  for _, payload in ipairs(args.payloads) do discard(payload) end
  return reply
end

if args.pin and call('SISMEMBER', K.pins, args.pin) == 0 then
  return refuse(call('HGET', K.pin .. args.pin, 'ended') or 'the pin has ended, or Redis has lost it')
end
for name, known in pairs(args.known) do
  local version = name == '' and number(call('HGET', K.control, 'version'))
    or name ~= '' and decoded(call('HGET', K.control, 'adapter:' .. name)).version
  if (version or 0) < known then return refuse({}) end
end

local OPTIONAL = {
  'tag', 'adapter', 'session', 'min_version', 'max_staleness', 'deadline', 'keeps_spec', 'reader', 'settings_bytes',
  'abortable', 'pin',
}
-- Longer settings, such as a grammar, are counted toward the budgets by their own size.
local SHORT_SETTINGS = 512

local room, free_bytes = setting('max_queued') - counted('queued'), setting('backlog_budget') - counted('backlog_bytes')
-- A full backlog that cannot move must not shut out a reader whose own jobs could.
if args.awaited and (room <= 0 or free_bytes <= 0) and claimable() == 'awaited' then
  room, free_bytes = #args.ids, math.huge
end

for _, kind in ipairs(args.kinds) do
  local affinity = kind.session and call('GET', K.session .. kind.session) or nil
  kind.lane = lane_name(args.pin and '0#' .. args.pin or kind.min_version, kind.adapter, kind.tag, affinity)
  kind.pin, kind.reader = args.pin, args.reader and args.reader.name
  kind.settings_bytes = #kind.settings > SHORT_SETTINGS and whole(#kind.settings) or nil
  local fields = {
    'format', tostring(FORMAT), 'run', '1', 'attempts', '0', 'submitted_at', stamp, 'n', kind.n,
    'priority', kind.priority, 'settings', kind.settings, 'lane', kind.lane,
  }
  for _, name in ipairs(OPTIONAL) do
    if kind[name] then
      fields[#fields + 1] = name
      fields[#fields + 1] = kind[name]
    end
  end
  kind.fields = fields
end

local function add_waiter(key)
  local state, waiters = unpack(call('HMGET', key, 'state', 'waiters'))
  if state == 'done' or (waiters or ''):find(args.waiter, 1, true) then return end
  call('HSET', key, 'waiters', (waiters or '') .. args.waiter .. ' ')
end

local keys, accepted, outcomes = {}, {}, {}
for i, id in ipairs(args.ids) do keys[i] = K.job .. id end
local some_are_known = call('EXISTS', unpack(keys)) > 0
local some_were_purged = call('EXISTS', K.purged) == 1

for i, id in ipairs(args.ids) do
  local digest = accepted[id] or (some_are_known and redis.pcall('HGET', keys[i], 'digest'))
  if digest then
    outcomes[i] = digest == args.digests[i] and 'known' or 'conflict'
  elseif room > 0 and free_bytes > 0 and adopt(args.payloads[i], K.spec .. id) then
    local job = args.kinds[args.kind_of[i]]
    job.place, job.spec_bytes, free_bytes = next_sequence(), args.sizes[i], free_bytes - args.sizes[i]
    call('HSET', keys[i], 'state', 'queued', 'digest', args.digests[i], 'place', job.place,
      'spec_bytes', args.sizes[i], 'prompt_key', args.prompts[i], unpack(job.fields))
    if args.prefixes[i] ~= '' then call('HSET', keys[i], 'prefixes', args.prefixes[i]) end
    admit(id, job)
    if some_were_purged then gather('ZREM', K.purged, id) end
    if job.session then gather('SADD', K.of_session .. job.session, id) end
    if job.reader then gather('SADD', K.reader .. job.reader, id) end
    outcomes[i], accepted[id], room = 'new', args.digests[i], room - 1
  else
    -- Later jobs wait too, so that the order of acceptance is the caller's.
    outcomes[i], room = 'full', 0
  end
  if args.waiter ~= '' and (outcomes[i] == 'new' or outcomes[i] == 'known') then add_waiter(keys[i]) end
  if outcomes[i] ~= 'new' then discard(args.payloads[i]) end
end
if args.reader and next(accepted) then call('ZADD', K.readers, now + args.reader.lease_ms, args.reader.name) end
return outcomes
