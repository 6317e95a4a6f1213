-- Stored results: who still holds them, and what they cost.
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
  if next(found) then call('HDEL', K.unread, unpack(ids)) end
  return found
end

local function mark_read(ids)
  for id in pairs(forget_unread(ids)) do gather('ZADD', K.read, now_text, id) end
end

-- The last consumer group has let this result go, and sweeps may have passed it over until now.
local function mark_released(id, job)
  if not job.bytes then return end
  forget_unread({id})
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
  for url in job[field]:gmatch('[^\n]+') do call('SADD', K.trash, url) end
  call('HDEL', K.job .. id, field)
end

local function drop_result(id, job)
  local bytes = tonumber(job.bytes or '')
  if not bytes then return end
  call('UNLINK', K.result .. id)
  call('ZREM', K.read, id)
  call('HDEL', K.job .. id, 'bytes')
  count('stored_bytes', -bytes)
  forget_unread({id})
  trash_files(id, job, 'result_file')
end

-- Undo all that ending a job recorded, except its hash.
local function drop_ending(id, job)
  drop_result(id, job)
  call('ZREM', K.retained, id)
  count(job.state, -1)
  if not job.entry then return end
  for name in pairs(consumer_groups()) do call('XACK', K.ended, name, job.entry) end
  call('XDEL', K.ended, job.entry)
end

local function forget(id, job)
  drop_ending(id, job)
  call('UNLINK', K.job .. id, K.spec .. id)
end
