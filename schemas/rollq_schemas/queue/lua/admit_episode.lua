-- Lets an episode begin if the budget has room for it and for all that the open ones are expected to add.
-- args: id, guess (its bytes, for as long as few have ended), ceiling? (what maxmemory leaves of the budget),
--       is_urgent (its stream's next batch needs it, and frees no room before it is whole)
-- Returns 1 if it may begin, or has begun before, and otherwise 0.

-- An episode that has made no turn for this long is not expected to grow. One that is admitted is opened sooner.
local ACTIVE_MS = 600000
local id = args.id
if number(call('ZSCORE', K.active, id), 0) > 0 or number(call('HGET', K.sizes, id), 0) > 0 then return 1 end

local budget = math.min(setting('result_budget'), args.ceiling or math.huge)
local held, growing = counted('episode_bytes'), call('ZCOUNT', K.active, now - ACTIVE_MS, '+inf')
local needed = held + (growing + 1) * expected_episode_bytes(math.min(args.guess, budget))
if needed > budget and held + growing > 0 and not args.is_urgent then
  call('HSET', K.counts, 'episodes_wait_ms', now_text)
  return 0
end
call('ZADD', K.active, now_text, id)
if call('EXISTS', K.episode .. id) == 0 then call('ZADD', K.expiring, now + ACTIVE_MS, id) end
return 1
