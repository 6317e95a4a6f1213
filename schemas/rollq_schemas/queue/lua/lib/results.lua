-- What ended jobs store: who still holds it, and what it costs.
--
-- A job's `bytes` are its result (in Redis or in the store), its hash, and its spec if it can be retried
-- or holds what a turn adds.
-- They go from unread to read, and are dropped when room is needed. See sweep.lua.
local RECORD_BYTES = 900
-- A result that was read stays this long in any case, for a second reader of the same id.
local READ_GRACE_MS = 10000

local function excess_bytes() return counted('stored_bytes') + counted('bulky_bytes') - setting('result_budget') end
local function excess_jobs() return call('ZCARD', K.read) + call('ZCARD', K.dropped) - setting('max_retained') end

local function is_after(a, b)
  local a_time, a_count = a:match('(%d+)-(%d+)')
  local b_time, b_count = b:match('(%d+)-(%d+)')
  if a_time ~= b_time then return tonumber(a_time) > tonumber(b_time) end
  return tonumber(a_count) > tonumber(b_count)
end

local groups
local function consumer_groups()
  if groups then return groups end
  groups = {}
  if call('EXISTS', K.groups, K.ended) == 2 then
    for _, flat in ipairs(call('XINFO', 'GROUPS', K.ended)) do
      local group = {}
      for i = 1, #flat, 2 do group[flat[i]] = flat[i + 1] end
      groups[group.name] = group['last-delivered-id']
    end
  end
  return groups
end

-- Whether some consumer group has yet to acknowledge this entry of the stream.
local function is_held(entry)
  if not entry then return false end
  for name, delivered in pairs(consumer_groups()) do
    if is_after(entry, delivered) or #call('XPENDING', K.ended, name, entry, entry, 1) > 0 then
      return true
    end
  end
  return false
end

-- K.unread has the size of each result that counts toward the budget. `size` is text.
local function count_result(id, size)
  gather('HSET', K.unread, id, size)
  count('stored_bytes', tonumber(size))
  count('unread_bytes', tonumber(size))
end

local function forget_unread(ids)
  local found = {}
  if #ids == 0 then return found end
  for i, bytes in ipairs(call('HMGET', K.unread, unpack(ids))) do
    if bytes then found[ids[i]] = tonumber(bytes) or 0 end
  end
  for _, bytes in pairs(found) do count('unread_bytes', -bytes) end
  if not next(found) then return found end
  call('HDEL', K.unread, unpack(ids))
  for id, bytes in pairs(call('EXISTS', K.kept) == 1 and found or {}) do
    count('kept_bytes', -bytes * call('SREM', K.kept, id))
  end
  return found
end

-- Someone is done with this result, and it stays only for a consumer group. It still counts as unread.
local function keep_for_groups(id)
  local bytes = number(call('HGET', K.unread, id))
  if bytes then count('kept_bytes', bytes * call('SADD', K.kept, id)) end
end

-- The retention runs from the moment at which a result is read.
local function start_retention(id) gather('ZADD', K.retained, now_text, id) end

local function mark_read(ids)
  local free = ids
  if next(consumer_groups()) then
    free = {}
    for _, id in ipairs(ids) do
      if is_held(call('HGET', K.job .. id, 'entry')) then keep_for_groups(id) else free[#free + 1] = id end
    end
  end
  for id in pairs(forget_unread(free)) do
    gather('ZADD', K.read, now_text, id)
    start_retention(id)
  end
end

-- No consumer group holds this result any more. If the job has a reader of its own, it waits for that one too.
local function mark_released(id, job)
  if not job.bytes or (job.reader and call('SISMEMBER', K.reader .. job.reader, id) == 1) then return end
  if forget_unread({id})[id] then start_retention(id) end
  call('ZADD', K.read, 'NX', now_text, id)
end

local function wake_if_back_in_budget()
  local freed = -(changes[K.counts].unread_bytes or 0)
  if freed <= 0 then return end
  local unread, budget = counted('unread_bytes'), setting('result_budget')
  if unread <= budget and unread + freed > budget then wake_least_loaded() end
end

-- Workers delete files, because a script cannot.
local function trash_files(id, job, field)
  if not job[field] then return end
  for url in job[field]:gmatch('[^\n]+') do
    call('SREM', K.files, url)
    call('SADD', K.trash, url)
  end
  call('HDEL', K.job .. id, field)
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

-- Undo all that ending a job recorded, except its hash.
local function drop_ending(id, job)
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

-- The results of an episode's turns are its record, so they stay until its trainer has had it.
local function is_pinned(job)
  return job.session and call('HEXISTS', K.episode .. job.session, 'pinned') == 1
end

-- An episode that nobody has received stays. One with no job, or left open by a stream, holds nothing that a reader
-- would miss, since a restored stream runs it again. Those and all others go after the retention.
local function keep_episode(id)
  local pinned, state, has_stream = unpack(call('HMGET', K.episode .. id, 'pinned', 'state', 'has_stream'))
  local stays = pinned and not (has_stream and state == 'open') and call('EXISTS', K.of_session .. id) == 1
  for _, key in ipairs({K.episode .. id, K.turns .. id}) do
    if stays then call('PERSIST', key) else call('PEXPIRE', key, whole(setting('retention') * 1000 + 1)) end
  end
end

local function forget(id, job)
  drop_ending(id, job)
  call('UNLINK', K.job .. id, K.spec .. id)
  if not job.session then return end
  call('SREM', K.of_session .. job.session, id)
  if call('EXISTS', K.of_session .. job.session) == 1 then return end
  if is_pinned(job) then return keep_episode(job.session) end
  call('UNLINK', K.episode .. job.session, K.turns .. job.session)
end

-- Whoever still waits for a cancelled job must not take it for one that Redis has lost, and submit it again.
local function forget_early(id, job)
  forget(id, job)
  if job.state == 'cancelled' and job.error_code ~= 'abandoned' then call('ZADD', K.purged, now_text, id) end
end
