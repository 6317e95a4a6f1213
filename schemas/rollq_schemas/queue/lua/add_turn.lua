-- An open episode gains a turn, and the turn's result counts as read.
-- args: id, born, run (as text), known (the entries that the caller has seen), entry (JSON), turns and tokens? (what
--       those entries have left for its model), departs (from the log of earlier runs),
--       token (the same when a call is repeated), is_here (its job is in this queue)
-- Returns {outcome, the entries after `known`...}. The outcome is 'added', 'taken' (another call has this job's
-- answer), 'over' (it has ended, or its agent has started again), 'max_turns', 'max_tokens' or 'lost' (Redis
-- lacks the job's result, or entries that the caller has seen).
local key, list, new = K.episode .. args.id, K.turns .. args.id, cjson.decode(args.entry)
local state, born, run, is_kept = unpack(call('HMGET', key, 'state', 'born', 'run', 'pinned'))
local job = load_job(new.job, {'state', 'bytes', 'turn_token'}) or {}
mark_read({new.job})
wake_if_back_in_budget()
if state ~= 'open' or born ~= args.born or run ~= args.run then return {'over'} end
if call('LLEN', list) < args.known or (is_kept and args.is_here and job.state ~= 'done') then return {'lost'} end

local entries = call('LRANGE', list, args.known, -1)
local function reply(outcome)
  table.insert(entries, 1, outcome)
  return entries
end

local turns, tokens = args.turns, args.tokens or math.huge
for _, text in ipairs(entries) do
  local entry = cjson.decode(text)
  if entry.job == new.job and entry.run == new.run then
    return reply(job.turn_token == args.token and 'added' or 'taken')
  end
  if entry.model == new.model and entry.run == new.run then turns, tokens = turns - 1, tokens - entry.tokens end
end
if turns < 1 then return reply('max_turns') end
if tokens < new.tokens then return reply('max_tokens') end

call('RPUSH', list, args.entry)
call('HINCRBY', key, 'turns', 1)
call('HINCRBY', key, 'tokens', whole(new.tokens))
-- The first release with episodes kept the last refusal in these fields.
call('HDEL', key, 'error_code', 'error')
if args.departs then call('HSET', key, 'since', run) end
if job.state then call('HSET', K.job .. new.job, 'turn_token', args.token) end
call('HSET', key, 'active_at', stamp)
call('ZADD', K.active, 'XX', now_text, args.id)
-- A turn that is replayed has been counted before.
grow_episode(args.id, #args.entry + (job.turn_token and 0 or number(job.bytes, 0)))
keep_episode(args.id)
-- The caller has the text of its own entry.
entries[#entries + 1] = ''
return reply('added')
