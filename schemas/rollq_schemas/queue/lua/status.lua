-- Changes nothing.
-- args.tags: whether to count jobs by tag
-- Returns {control, counts, settings, worker reports, {tag, unfinished, running}..., parked lanes,
--          the records that pending publications would revert to, consumer groups}.
local MAX_TAGS = 1000
local reports, tags = {}, {}
for _, worker in ipairs(live_workers()) do
  reports[#reports + 1] = call('HGET', K.worker .. worker, 'report') or nil
end
for _, tag in ipairs(args.tags and call('SRANDMEMBER', K.tags, MAX_TAGS) or {}) do
  tags[#tags + 1] = {tag, call('SCARD', K.tagged .. tag), counted('jobs:' .. tag, K.busy)}
end
return {
  call('HGETALL', K.control), call('HGETALL', K.counts), call('HGETALL', K.settings), reports, tags,
  call('ZCARD', K.parked), call('HVALS', K.pending), call('SMEMBERS', K.groups),
}
