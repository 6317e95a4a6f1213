-- Forgetting an episode before its time, together with its jobs.

-- Ends those that are unfinished. Returns how many were purged, which with `unless_held` no consumer group holds.
local function forget_jobs(ids, unless_held)
  local purged = 0
  cancel_jobs(ids, 'cancelled', 'its episode was deleted')
  mark_read(ids)
  flush_gathered()
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if job and not (unless_held and is_held(job.entry)) then
      forget_early(id, job)
      purged = purged + 1
    elseif job and job.bytes and call('HEXISTS', K.unread, id) == 0 then
      gather('ZADD', K.read, now_text, id)
    end
  end
  return purged
end

local function forget_episode(id, jobs, unless_held)
  set_episode_reader(id, nil)
  stop_counting_episode(id)
  call('UNLINK', K.episode .. id, K.turns .. id, K.session .. id)
  return forget_jobs(jobs, unless_held)
end
