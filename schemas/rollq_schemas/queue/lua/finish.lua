-- running -> done, failed or expired
-- args.jobs: {id, lease, state, payload?, size?, file?, tokens, version?, older?, made_by?, code?, message?}
--            What goes into the hash comes as text. `version` is the newest of its tokens, and `older` has any others,
--            with spaces between them. `made_by` has the {version, weights id} of its tokens' weights.
-- Returns a number per job: -1 stored, -2 the lease is not the caller's, -3 the payload did not
-- arrive, -4 its weights were undone, or its staleness if that is too high for it to be done.
local STORED, NOT_OWNER, NO_PAYLOAD, UNDONE = -1, -2, -3, -4
local FIELDS = {
  'state', 'lease', 'worker', 'n', 'tag', 'max_staleness', 'deadline', 'error_code', 'checkpoints',
  'checkpoint_files', 'checkpoint_bytes', 'spec_bytes', 'settings_bytes', 'keeps_spec', 'prompt_key',
}
local OPTIONAL = {
  'version', 'version', 'older_versions', 'older', 'error_code', 'code', 'error', 'message', 'result_file', 'file',
}

-- The outcome for a job that is too stale to be done.
local function stale_outcome(job, finish)
  if not (finish.state == 'done' and job.max_staleness and finish.made_by) then return end
  local behind = staleness(finish.made_by)
  if behind == math.huge then return UNDONE end
  if behind > number(job.max_staleness, math.huge) then return finish.by_place and wanted_version or behind end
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

local function store(id, job, finish)
  local fields = {'tokens', finish.tokens}
  for i = 1, #OPTIONAL, 2 do
    local value = finish[OPTIONAL[i + 1]]
    if value then
      fields[#fields + 1] = OPTIONAL[i]
      fields[#fields + 1] = value
    end
  end
  if finish.payload then count('tokens', tonumber(finish.tokens)) end
  index_versions('SADD', id, finish.version, finish.older)
  if finish.file then gather('SADD', K.files, finish.file) end
  end_job(id, job, finish.state, fields, finish.size)
  -- The other states keep the job, for `retry`.
  if finish.state == 'done' then
    note_length(job, tonumber(finish.tokens))
    if not job.keeps_spec then gather('UNLINK', '', K.spec .. id) end
    if job.error_code then call('HDEL', K.job .. id, 'error_code', 'error') end
  end
end

local outcomes, worker = {}, nil
for i, finish in ipairs(args.jobs) do
  local job = load_job(finish.id, FIELDS)
  local stale = job and stale_outcome(job, finish)
  if job and has_ended(job) and job.lease == finish.lease then
    outcomes[i] = STORED
  elseif not is_owned(job, finish.lease) then
    outcomes[i] = NOT_OWNER
  elseif stale then
    outcomes[i] = stale
  elseif finish.payload and not adopt(finish.payload, K.result .. finish.id) then
    outcomes[i] = NO_PAYLOAD
  else
    store(finish.id, job, finish)
    outcomes[i], worker, finish.payload = STORED, job.worker, nil
  end
  discard(finish.payload)
end
store_lengths()
flush_gathered()
if worker then call('ZADD', K.idle, 'XX', call('SCARD', K.held .. worker), worker) end
return outcomes
