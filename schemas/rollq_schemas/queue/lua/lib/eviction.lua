-- Keeping ended jobs within `result_budget` and `max_retained`, oldest first. Only jobs that were read make room.
-- A job in K.read loses its result first. It is remembered for a while longer, so that its id is still known or it can
-- be retried: in K.dropped if it is done, and in K.bulky if it keeps a spec or long settings.

-- A result that was read stays this long in any case, for a second reader of the same id.
local READ_GRACE_MS = 10000

local function has_too_many_bytes()
  return counted('stored_bytes') + counted('bulky_bytes') > setting('result_budget')
end

local function has_too_many_jobs()
  return call('ZCARD', K.read) + call('ZCARD', K.dropped) > setting('max_retained')
end

-- Whether `evict` has had something to do since the time `since`.
local function is_eviction_due(since)
  local has_too_many = has_too_many_jobs()
  if has_too_many and first_score(K.dropped) <= since then return true end
  return (has_too_many or has_too_many_bytes()) and first_score(K.read) + READ_GRACE_MS <= since
end

local function evict_result(id, job)
  if not job.bytes or (job.state == 'done' and is_episode_kept(job)) then return end
  if is_held(job.entry) then
    -- A consumer group has come since it was read.
    count_as_unread(id, job)
    return keep_for_groups(id)
  end
  if job.state == 'done' and has_too_many_jobs() then return forget(id, job) end
  if drop_result(id, job) then call('HSET', K.job .. id, 'dropped_at', stamp) end
  if job.state == 'done' then call('ZADD', K.dropped, now_text, id) end
  if job.state ~= 'done' or job.settings_bytes or job.keeps_spec then
    count('bulky_bytes', record_bytes(job, job.state) * call('ZADD', K.bulky, now_text, id))
  end
end

-- Takes the oldest jobs out of a sorted set, for as long as `is_needed` says so. Returns whether more must go.
local function shrink(key, limit, is_needed, action)
  if not is_needed() then return false end
  flush_gathered()
  local ids = due(key, limit)
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if job and has_ended(job) then action(id, job) end
    call('ZREM', key, id)
    if not is_needed() then return false end
  end
  return #ids == BATCH_JOBS
end

-- If Redis is `starved`, at its maxmemory, all that was read may go. Returns whether more must go.
local function evict(starved)
  local more_jobs = shrink(K.dropped, now, has_too_many_jobs, forget)
  local more_results = shrink(K.read, starved and '+inf' or now - READ_GRACE_MS, function()
    return starved or has_too_many_bytes() or (has_too_many_jobs() and call('EXISTS', K.dropped) == 0)
  end, evict_result)
  local more_specs = shrink(K.bulky, now, function()
    return counted('bulky_bytes') > setting('result_budget') / 2 or (starved and call('EXISTS', K.read) == 0)
  end, forget_early)
  return more_jobs or more_results or more_specs
end
