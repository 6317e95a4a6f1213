-- Whether the result of an ended job has been read. It counts toward `unread_bytes` until its reader and every
-- consumer group are done with it. Then it moves to K.read, from which lib/eviction.lua may drop it.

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

-- A result that was read must be kept after all, so the budget has to bound it again.
local function count_as_unread(id, job)
  count('unread_bytes', tonumber(job.bytes) * call('HSETNX', K.unread, id, job.bytes))
end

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
