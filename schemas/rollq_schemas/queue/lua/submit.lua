-- (nothing) -> queued
-- args.kinds: what jobs share, as text: {settings, n, priority, tag?, adapter?, session?, min_version?,
--             max_staleness?, deadline?}
-- args.ids, and in step with it: digests, sizes, payloads, kind_of (an index into `kinds`)
-- Returns a word per job: 'new', 'known' (same content), 'conflict' (other content) or 'full'.
local OPTIONAL = {'tag', 'adapter', 'session', 'min_version', 'max_staleness', 'deadline'}
local room = setting('max_queued') - counted('queued')

for _, kind in ipairs(args.kinds) do
  local home = kind.session and call('GET', K.session .. kind.session) or nil
  kind.lane = lane_name(kind.min_version, kind.adapter, kind.tag, home)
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

local keys, accepted, outcomes = {}, {}, {}
for i, id in ipairs(args.ids) do keys[i] = K.job .. id end
local some_are_known = call('EXISTS', unpack(keys)) > 0

for i, id in ipairs(args.ids) do
  local digest = accepted[id] or (some_are_known and redis.pcall('HGET', keys[i], 'digest'))
  if digest then
    outcomes[i] = digest == args.digests[i] and 'known' or 'conflict'
  elseif room > 0 and adopt(args.payloads[i], K.spec .. id) then
    local job = args.kinds[args.kind_of[i]]
    job.place = next_place()
    call('HSET', keys[i], 'state', 'queued', 'digest', args.digests[i], 'place', job.place,
      'spec_bytes', args.sizes[i], unpack(job.fields))
    admit(id, job)
    outcomes[i], accepted[id], room = 'new', args.digests[i], room - 1
  else
    -- Later jobs wait too, so that the order of acceptance is the caller's.
    outcomes[i], room = 'full', 0
  end
  if outcomes[i] ~= 'new' then discard(args.payloads[i]) end
end
return outcomes
