-- Reads all that `rollq status` shows, at one moment. It changes nothing.
-- args.tags: whether to count jobs by tag
-- Returns {control, counts, settings, {report, is silent, has missed base weights}..., {tag, unfinished, running}...,
--          lanes held back, by slot the confirmed and the overtaken records that pending versions would revert to,
--          the history, consumer groups, {open episodes, all that are kept, agents that wait for the fleet, the time}}.
local MAX_TAGS, MAX_LANES = 1000, 64

-- A survey parks the lanes that must wait, but over the budget none looks at them.
local function lanes_held_back()
  local held, version = call('ZCARD', K.parked), number(call('HGET', K.control, 'version'), 0)
  for _, name in ipairs(held == 0 and claimable() ~= 'all' and call('ZRANGE', K.lanes, 0, MAX_LANES - 1) or {}) do
    if blocked_until(name, version) then held = held + 1 end
  end
  return held
end

local reports, tags = {}, {}
for _, worker in ipairs(live_workers()) do
  local report, lacks = unpack(call('HMGET', K.worker .. worker, 'report', 'lacking_ms'))
  reports[#reports + 1] = report and {report, is_fresh(worker) and 0 or 1, lacks and 1 or 0} or nil
end
for _, tag in ipairs(args.tags and call('SRANDMEMBER', K.tags, MAX_TAGS) or {}) do
  tags[#tags + 1] = {tag, call('SCARD', K.tagged .. tag), counted('jobs:' .. tag, K.busy)}
end
local agents = 0
for _, record in ipairs(call('HVALS', K.streams)) do
  local seen_ms, waiting = record:match(' (%d+) (%d+)')
  if number(seen_ms, 0) > now - FRESH_MS then agents = agents + waiting end
end
return {
  call('HGETALL', K.control), call('HGETALL', K.counts), call('HGETALL', K.settings), reports, tags,
  lanes_held_back(), call('HGETALL', K.pending), call('HVALS', K.overtaken), call('LRANGE', K.history, 0, -1),
  call('SMEMBERS', K.groups), {call('ZCARD', K.active), call('HLEN', K.sizes), agents, now},
}
