-- running -> done, failed or expired
-- args.jobs: {id, lease, state, payload?, size?, file?, tokens, version?, older?, made_by?, code?, message?}
--            What goes into the hash comes as text. `version` is the newest of its tokens, and `older` has any others,
--            with spaces between them. `made_by` has the {version, place} of its tokens' weights.
-- Returns a number per job: -1 stored, -2 the lease is not the caller's, -3 the payload did not
-- arrive, -4 its weights were undone, or the wanted version if its oldest token is too stale for it to be done.
local STORED, NOT_OWNER, NO_PAYLOAD, UNDONE = -1, -2, -3, -4
local FIELDS = {
  'state', 'lease', 'worker', 'n', 'tag', 'max_staleness', 'deadline', 'error_code', 'checkpoints',
  'checkpoint_files', 'checkpoint_bytes', 'spec_bytes', 'settings_bytes', 'keeps_spec', 'prompt_key',
}
local OPTIONAL = {
  'version', 'version', 'older_versions', 'older', 'error_code', 'code', 'error', 'message', 'result_file', 'file',
}
local wanted = number(call('HGET', K.control, 'version'), 0)

local rollbacks
local function is_undone(version, place)
  -- The record may hold a long probe and a chain of deltas, so only this part is decoded.
  rollbacks = rollbacks or publication((call('HGET', K.control, 'weights') or ''):match('"rollbacks":(%[%[.-%]%])'))
  for _, rollback in ipairs(rollbacks) do
    if place < rollback[1] and version >= rollback[2] then return true end
  end
  return version > wanted
end

local function staleness(job, ending)
  for _, weights in ipairs(ending.state == 'done' and job.max_staleness and ending.made_by or {}) do
    if is_undone(unpack(weights)) then return UNDONE end
    if wanted - weights[1] > number(job.max_staleness, math.huge) then return wanted end
  end
end

-- K.lengths has "mean samples" for each prompt. The samples are capped, so that the mean follows the policy.
local MOST_SAMPLES = 16
local prompts, lengths = {}, {}

local function note_length(job, tokens)
  local key = job.prompt_key or ''
  if key == '' or tokens == 0 then return end
  if not lengths[key] then prompts[#prompts + 1], lengths[key] = key, {tokens = 0, samples = 0} end
  lengths[key].tokens, lengths[key].samples = lengths[key].tokens + tokens, lengths[key].samples + number(job.n, 1)
end

local function store_lengths()
  if #prompts == 0 then return end
  local fields = {}
  for i, earlier in ipairs(call('HMGET', K.lengths, unpack(prompts))) do
    local new, mean, samples = lengths[prompts[i]], (earlier or '0 0'):match('(%S+) (%S+)')
    local total = samples + new.samples
    fields[2 * i - 1] = prompts[i]
    fields[2 * i] = string.format('%.1f %d', (mean * samples + new.tokens) / total, math.min(total, MOST_SAMPLES))
  end
  if call('HSET', K.lengths, unpack(fields)) > 0 then
    -- An epoch comes back to its oldest prompts first, so those are no better to forget than any others.
    local excess = math.min(call('HLEN', K.lengths) - setting('max_retained'), 2 * BATCH_JOBS)
    if excess > 0 then call('HDEL', K.lengths, unpack(call('HRANDFIELD', K.lengths, excess))) end
  end
  call('PEXPIRE', K.lengths, whole(setting('retention') * 1000 + 1))
end

local function store(id, job, ending)
  local fields = {'tokens', ending.tokens}
  for i = 1, #OPTIONAL, 2 do
    local value = ending[OPTIONAL[i + 1]]
    if value then
      fields[#fields + 1] = OPTIONAL[i]
      fields[#fields + 1] = value
    end
  end
  if ending.payload then
    count('tokens', tonumber(ending.tokens))
    count('tokens_indexed', tonumber(ending.tokens))
  end
  index_versions('SADD', id, ending.version, ending.older)
  if ending.file then gather('SADD', K.files, ending.file) end
  end_job(id, job, ending.state, fields, ending.size)
  -- The other endings keep the job, for `retry`.
  if ending.state == 'done' then
    note_length(job, tonumber(ending.tokens))
    if not job.keeps_spec then gather('UNLINK', '', K.spec .. id) end
    if job.error_code then call('HDEL', K.job .. id, 'error_code', 'error') end
  end
end

local outcomes, worker = {}, nil
for i, ending in ipairs(args.jobs) do
  local job = load_job(ending.id, FIELDS)
  local stale = job and staleness(job, ending)
  if job and has_ended(job) and job.lease == ending.lease then
    outcomes[i] = STORED
  elseif not is_owned(job, ending.lease) then
    outcomes[i] = NOT_OWNER
  elseif stale then
    outcomes[i] = stale
  elseif ending.payload and not adopt(ending.payload, K.result .. ending.id) then
    outcomes[i] = NO_PAYLOAD
  else
    store(ending.id, job, ending)
    outcomes[i], worker, ending.payload = STORED, job.worker, nil
  end
  discard(ending.payload)
end
store_lengths()
flush_gathered()
if worker then call('ZADD', K.idle, 'XX', call('SCARD', K.held .. worker), worker) end
return outcomes
