-- (nothing) -> queued
-- args.jobs: {id, digest, payload, settings, n, priority, tag?, adapter?, session?, min_version?,
--             max_staleness?, deadline?}
-- Returns a word per job: 'new', 'known' (same content), 'conflict' (other content) or 'full'.
local room = setting('max_queued') - counted('queued')
local OPTIONAL = {'tag', 'adapter', 'session', 'min_version', 'max_staleness', 'deadline'}
local outcomes, format = {}, tostring(FORMAT)

local function accept(job)
  local home = job.session and call('GET', K.session .. job.session) or nil
  job.lane = lane_name(job.min_version, job.adapter, job.tag, home)
  job.place = next_place()
  local fields = {
    'format', format, 'state', 'queued', 'run', '1', 'attempts', '0', 'n', job.n, 'priority', job.priority,
    'submitted_at', stamp, 'settings', job.settings, 'digest', job.digest, 'lane', job.lane, 'place', job.place,
  }
  for _, name in ipairs(OPTIONAL) do
    if job[name] then
      fields[#fields + 1] = name
      fields[#fields + 1] = tostring(job[name])
    end
  end
  call('HSET', K.job .. job.id, unpack(fields))
  adopt(job.payload, K.spec .. job.id)
  admit(job.id, job)
end

for i, job in ipairs(args.jobs) do
  local digest = redis.pcall('HGET', K.job .. job.id, 'digest')
  if digest then
    outcomes[i] = digest == job.digest and 'known' or 'conflict'
  elseif room > 0 and is_present(job.payload) then
    accept(job)
    outcomes[i], room = 'new', room - 1
  else
    -- Later jobs wait too, so that the order of acceptance is the caller's.
    outcomes[i], room = 'full', 0
  end
  if outcomes[i] ~= 'new' then discard(job.payload) end
end
return outcomes
