-- running -> done, failed or expired
-- args.jobs: the `Finish` records of leases.py, each with a reference in place of its payload
-- Returns a number per job: -1 stored, -2 the lease is not the caller's, -3 the payload did not
-- arrive, -4 its weights were undone, or its staleness if that is too high for it to be done.
local STORED, NOT_OWNER, NO_PAYLOAD, UNDONE = -1, -2, -3, -4
local FIELDS = {
  'state', 'lease', 'worker', 'n', 'tag', 'share', 'max_staleness', 'deadline', 'error_code', 'checkpoints',
  'checkpoint_files', 'checkpoint_bytes', 'spec_bytes', 'settings_bytes', 'keeps_spec', 'prompt_key', 'waiters',
  'abortable', 'pin',
}

-- The outcome for a job that is too stale to be done. The weights of a pin never change.
local function stale_outcome(job, finish)
  if job.pin or not (finish.state == 'done' and job.max_staleness and finish.made_by) then return end
  local behind = staleness(finish.made_by)
  if behind == math.huge then return UNDONE end
  if behind > number(job.max_staleness, math.huge) then return behind end
end

local function store(id, job, finish)
  local tokens, versions = finish.tokens or 0, finish.versions or {}
  local newest = versions[1] and whole(table.remove(versions))
  local older = versions[1] and table.concat(versions, ' ')
  local fields = {'tokens', whole(tokens)}
  local function set(name, value)
    if value then fields[#fields + 1], fields[#fields + 2] = name, value end
  end
  set('version', newest)
  set('older_versions', older)
  set('error_code', finish.code)
  set('error', finish.message)
  set('result_file', finish.file)
  if finish.payload then count('tokens', tokens) end
  index_versions('SADD', id, newest, older)
  if finish.file then gather('SADD', K.files, finish.file) end
  end_job(id, job, finish.state, fields, finish.payload and finish.size)
  -- The other states keep the job, for `retry`.
  if finish.state == 'done' then
    note_length(job, tokens)
    if not job.keeps_spec then gather('UNLINK', '', K.spec .. id) end
    if job.error_code then call('HDEL', K.job .. id, 'error_code', 'error') end
  end
end

local outcomes, worker, idle = {}, nil, nil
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
    outcomes[i], worker, idle, finish.payload = STORED, job.worker, in_pin(K.idle, job.pin), nil
  end
  discard(finish.payload)
end
store_lengths()
flush_gathered()
if worker then call('ZADD', idle, 'XX', call('SCARD', K.held .. worker), worker) end
return outcomes
