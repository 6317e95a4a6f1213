-- running -> running, with one more checkpoint
-- args.jobs: the `Checkpoint` records of leases.py, each with a reference in place of its payload
-- Returns a number per job, as finish.lua does. K.progress lists small checkpoints themselves, and
-- for a large one '@' and the name of its blob.
local STORED, NOT_OWNER, NO_PAYLOAD = -1, -2, -3
local FIELDS = {'state', 'lease', 'checkpoint_files', 'checkpoint_bytes'}
-- A reader that misses a notice looks again within a second.
local NOTICES_KEPT, NOTICE_SECONDS = 4096, 10

local function append(id, job, checkpoint)
  if type(checkpoint.payload) == 'string' then
    call('RPUSH', K.blob .. 'list:' .. id, checkpoint.payload)
    return call('RPUSH', K.progress .. id, '@' .. checkpoint.payload)
  end
  if checkpoint.file then
    call('HSET', K.job .. id, 'checkpoint_files', (job.checkpoint_files or '') .. checkpoint.file .. '\n')
    call('SADD', K.files, checkpoint.file)
  end
  return call('RPUSH', K.progress .. id, ARGV[checkpoint.payload])
end

local outcomes = {}
for i, checkpoint in ipairs(args.jobs) do
  local id, job = checkpoint.id, load_job(checkpoint.id, FIELDS)
  if not is_owned(job, checkpoint.lease) then
    outcomes[i] = NOT_OWNER
    discard(checkpoint.payload)
  elseif type(checkpoint.payload) == 'string' and not adopt(checkpoint.payload, K.blob .. checkpoint.payload) then
    outcomes[i] = NO_PAYLOAD
  else
    call('HSET', K.job .. id, 'checkpoints', append(id, job, checkpoint), 'tokens', checkpoint.tokens,
      'checkpoint_bytes', whole(number(job.checkpoint_bytes, 0) + checkpoint.size))
    count('backlog_bytes', checkpoint.size)
    if checkpoint.announce then
      call('XADD', K.grown, 'MAXLEN', '~', NOTICES_KEPT, '*', 'id', id)
      call('EXPIRE', K.grown, NOTICE_SECONDS)
    end
    outcomes[i] = STORED
  end
end
return outcomes
