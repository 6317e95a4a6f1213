-- An open episode gains a turn, and the turn's result counts as read.
-- args: id, born, run (as text), known (the entries that the caller has seen), job, entry (JSON), tokens,
--       max_turns, max_tokens?, departs (from the log of earlier runs), token (the same when a call is repeated)
-- Returns {outcome, the entries after `known`...}. The outcome is 'added', 'taken' (another call has this job's
-- answer), 'over' (it has ended, or its agent has started again), 'max_turns' or 'max_tokens'.
local key, list = K.episode .. args.id, K.turns .. args.id
local state, born, run, turns, tokens = unpack(call('HMGET', key, 'state', 'born', 'run', 'turns', 'tokens'))
mark_read({args.job})
wake_if_back_in_budget()
if state ~= 'open' or born ~= args.born or run ~= args.run then return {'over'} end

local entries = call('LRANGE', list, args.known, -1)
local function reply(outcome)
  table.insert(entries, 1, outcome)
  return entries
end

for _, text in ipairs(entries) do
  local entry = cjson.decode(text)
  if entry.job == args.job and entry.run == tonumber(run) then
    return reply(call('HGET', K.job .. args.job, 'turn_token') == args.token and 'added' or 'taken')
  end
end
if tonumber(turns) >= args.max_turns then return reply('max_turns') end
if tokens + args.tokens > (args.max_tokens or math.huge) then return reply('max_tokens') end

call('RPUSH', list, args.entry)
call('HSET', key, 'turns', whole(turns + 1), 'tokens', whole(tokens + args.tokens))
call('HDEL', key, 'error_code', 'error')
if args.departs then call('HSET', key, 'since', run) end
if call('EXISTS', K.job .. args.job) == 1 then call('HSET', K.job .. args.job, 'turn_token', args.token) end
keep_episode(args.id)
-- The caller has the text of its own entry.
entries[#entries + 1] = ''
return reply('added')
