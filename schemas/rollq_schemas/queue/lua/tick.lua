-- Counts up a stream's number, unless Redis has lost some of its ticks. witness.py explains it.
-- args: name, ticks (the last number that the caller got), waiting (its agents that the fleet has no room for),
--       has_lost (it has found a loss, which status shows), accepts_loss? (it has heard that the number is too low)
-- Returns {the number, which is below `ticks` after a loss; how many episodes were ever cancelled or purged}.
-- K.streams has "number time waiting" for each stream.
local FORGOTTEN_MS = 3600000
local held = number((call('HGET', K.streams, args.name) or ''):match('^%d+'), 0)
if held < args.ticks and not args.accepts_loss then return {held, 0} end
if args.has_lost then call('HSET', K.counts, 'lost_writes_ms', now_text) end
for name, record in pairs(held == 0 and hash(K.streams) or {}) do
  if number(record:match(' (%d+)'), 0) < now - FORGOTTEN_MS then call('HDEL', K.streams, name) end
end
held = math.max(held, args.ticks) + 1
call('HSET', K.streams, args.name, table.concat({whole(held), now_text, whole(args.waiting)}, ' '))
call('PEXPIRE', K.streams, FORGOTTEN_MS)
return {held, counted('episodes_taken')}
