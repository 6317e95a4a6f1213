-- Lets an episode begin if the budget has room for it and for all that the open ones are expected to add.
-- args: id, guess (its bytes, for as long as few have ended), ceiling? (what maxmemory leaves of the budget),
--       has_stream, is_urgent (its stream's next batch needs it, and frees no room before it is whole)
-- Returns 1 if it may begin, or has begun before, and otherwise 0.

-- An episode that has made no turn for this long is not expected to grow. One that is admitted is soon opened.
local ACTIVE_MS, OPENING_MS = 600000, 10000
-- Outside a stream, an episode may never be ended. So the guess holds only during its first turn and just after
-- each further one, and it lets at least a few begin.
local FIRST_TURN_MS, QUIET_MS, A_FEW = 60000, 3000, 8
local id = args.id
if number(call('ZSCORE', K.active, id), 0) > 0 or number(call('HGET', K.sizes, id), 0) > 0 then return 1 end

local budget = math.min(setting('result_budget'), args.ceiling or math.huge)
local held, growing = counted('episode_bytes'), call('ZCOUNT', K.active, now - ACTIVE_MS, '+inf')
local guessed = args.has_stream and growing or call('ZCOUNT', K.active, now - QUIET_MS, '+inf')
local guess = math.min(args.guess, args.has_stream and budget or budget / A_FEW) / (1 + counted('episodes_ended'))
local needed = held + (growing + 1) * expected_episode_bytes() + (guessed + 1) * guess
if needed > budget and held + growing > 0 and not args.is_urgent then
  call('HSET', K.counts, 'episodes_wait_ms', now_text)
  return 0
end
call('ZADD', K.active, whole(args.has_stream and now or now + FIRST_TURN_MS), id)
if call('EXISTS', K.episode .. id) == 0 then call('ZADD', K.expiring, now + OPENING_MS, id) end
return 1
