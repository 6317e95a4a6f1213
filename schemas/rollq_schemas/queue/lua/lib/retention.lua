-- Forgetting ended jobs: at a purge, or when the retention has passed since their results were read.
--
-- A job's `bytes` are its result (in Redis or in the store), its hash, and its spec if it can be retried or holds what
-- a turn adds. This is about what Redis needs for the hash and the job's entries in the indexes.
local RECORD_BYTES = 900

local function has_ended(job) return job.state ~= 'queued' and job.state ~= 'running' end

-- Workers delete files, because a script cannot.
local function trash_files(id, job, field)
  if not job[field] then return end
  for url in job[field]:gmatch('[^\n]+') do
    call('SREM', K.files, url)
    call('SADD', K.trash, url)
  end
  call('HDEL', K.job .. id, field)
end

local function drop_progress(id, job)
  if not job.checkpoints then return end
  for _, blob in ipairs(call('LRANGE', K.blob .. 'list:' .. id, 0, -1)) do call('UNLINK', K.blob .. blob) end
  call('UNLINK', K.progress .. id, K.blob .. 'list:' .. id)
  call('HDEL', K.job .. id, 'checkpoints', 'checkpoint_bytes')
  trash_files(id, job, 'checkpoint_files')
end

-- Returns whether there was a stored result.
local function drop_result(id, job)
  local bytes = number(job.bytes)
  if not bytes then return false end
  job.bytes = nil
  call('ZREM', K.read, id)
  call('HDEL', K.job .. id, 'bytes')
  count('stored_bytes', -bytes)
  forget_unread({id})
  drop_progress(id, job)
  trash_files(id, job, 'result_file')
  return call('UNLINK', K.result .. id) == 1
end

local function record_bytes(job, state)
  local has_spec = state ~= 'done' or job.keeps_spec
  return RECORD_BYTES + number(job.settings_bytes, 0) + (has_spec and number(job.spec_bytes, 0) or 0)
end

-- An ended job is listed under every version that made some of its tokens. `command` is SADD or SREM.
local function index_versions(command, id, newest, older)
  if newest then gather(command, K.of_version .. newest, id) end
  if not older then return end
  for version in older:gmatch('%d+') do gather(command, K.of_version .. version, id) end
end

-- Undoes all that the end of a job recorded, except its hash.
local function undo_end(id, job)
  drop_result(id, job)
  call('ZREM', K.retained, id)
  call('ZREM', K.dropped, id)
  index_versions('SREM', id, job.version, job.older_versions)
  count('bulky_bytes', -record_bytes(job, job.state) * call('ZREM', K.bulky, id))
  count(job.state, -1)
  if not job.entry then return end
  for name in pairs(consumer_groups()) do call('XACK', K.ended, name, job.entry) end
  call('XDEL', K.ended, job.entry)
end

local function forget(id, job)
  undo_end(id, job)
  call('UNLINK', K.job .. id, K.spec .. id)
  if not job.session then return end
  call('SREM', K.of_session .. job.session, id)
  if call('EXISTS', K.of_session .. job.session) == 1 then return end
  if is_episode_kept(job) then return keep_episode(job.session) end
  call('UNLINK', K.episode .. job.session, K.turns .. job.session, K.session .. job.session)
end

-- Whoever still waits for a cancelled job must not take it for one that Redis has lost, and submit it again.
local function forget_early(id, job)
  forget(id, job)
  if job.state == 'cancelled' and job.error_code ~= 'abandoned' then call('ZADD', K.purged, now_text, id) end
end

-- The job's retention is over. Time never takes an unread result, which stays until it is read or purged.
local function end_retention(id, job)
  local episode_ms = job.state == 'done' and job.bytes and is_episode_kept(job) and call('PTTL', K.episode .. job.session)
  if episode_ms == -1 then
    -- Nobody has come for its episode.
    call('ZREM', K.read, id)
    count_as_unread(id, job)
  end
  if call('HEXISTS', K.unread, id) == 1 then
    call('ZADD', K.retained, '+inf', id)
  elseif episode_ms then
    call('ZADD', K.retained, whole(now + episode_ms + 1 - setting('retention') * 1000), id)
  elseif is_held(job.entry) then
    call('ZADD', K.retained, now, id)
  else
    forget(id, job)
  end
end
