-- What episodes hold until their trainer has had them. K.sizes has the bytes of each, and K.active the open ones by the
-- time of their last turn, or 0 until they are admitted. K.expiring has those whose hash has a time to live.

-- The results of an episode's turns are its record, so they stay until its trainer has had it.
local function is_episode_kept(job)
  return job.session and call('HEXISTS', K.episode .. job.session, 'pinned') == 1
end

-- An episode that nobody has received stays. One with no job, or left open by a stream, holds nothing that a reader
-- would miss, since a restored stream runs it again. Those and all others go after the retention.
local function keep_episode(id)
  local is_kept, state, has_stream = unpack(call('HMGET', K.episode .. id, 'pinned', 'state', 'has_stream'))
  local stays = is_kept and not (has_stream and state == 'open') and call('EXISTS', K.of_session .. id) == 1
  local lifetime = setting('retention') * 1000 + 1
  for _, key in ipairs({K.episode .. id, K.turns .. id}) do
    if stays then call('PERSIST', key) else call('PEXPIRE', key, whole(lifetime)) end
  end
  if is_kept and not stays then call('ZADD', K.expiring, whole(now + lifetime), id) else call('ZREM', K.expiring, id) end
end

local function grow_episode(id, bytes)
  if call('HEXISTS', K.episode .. id, 'pinned') == 0 then return end
  local size = call('HINCRBY', K.sizes, id, whole(bytes))
  count('episode_bytes', bytes)
  count('recent_episode_bytes', bytes)
  count('largest_episode', math.max(0, size - counted('largest_episode')))
end

-- The figures behind `expected_episode_bytes` are halved now and then, so that they follow the policy.
local function note_episode_end(id)
  local RECENT_EPISODES = 2048
  if call('ZREM', K.active, id) == 0 then return end
  count('episodes_ended', 1)
  count('recent_episodes', 1)
  if counted('recent_episodes') < RECENT_EPISODES then return end
  for _, field in ipairs({'recent_episodes', 'recent_episode_bytes', 'largest_episode'}) do
    count(field, -math.floor(counted(field) / 2))
  end
end

-- Short episodes end first, so the bytes of the open ones count too.
local function expected_episode_bytes()
  local mean = counted('recent_episode_bytes') / math.max(1, counted('recent_episodes'))
  return math.min(mean, counted('largest_episode'))
end

local function stop_counting_episode(id)
  count('episode_bytes', -number(call('HGET', K.sizes, id), 0))
  call('HDEL', K.sizes, id)
  call('ZREM', K.active, id)
  call('ZREM', K.expiring, id)
end

-- A stream that has saved no state is a reader of lib/faults.lua. A tab, which no job's id has, marks its episodes.
local function set_episode_reader(id, reader)
  local key = K.episode .. id
  local before = call('HGET', key, 'reader')
  if before then
    call('HDEL', key, 'reader')
    call('SREM', K.reader .. before, '\t' .. id)
    if call('EXISTS', K.reader .. before) == 0 then call('ZREM', K.readers, before) end
  end
  if not reader then return end
  call('HSET', key, 'reader', reader.name)
  call('SADD', K.reader .. reader.name, '\t' .. id)
  call('ZADD', K.readers, now + reader.lease_ms, reader.name)
end
