-- Sets and deletes fields of an episode's hash: its unanswered calls, what it has logged, and its turns' rewards.
-- args: id, born, run (as text), fields (by name; false deletes), is_trainers? (they are not a call's, and may follow
--       the end), job? and known? (nothing is written if an entry after the first `known` has that job)
-- Returns 'added', 'taken', 'over' (it has ended, or its agent has started again) or 'full'.
local key = K.episode .. args.id
local state, born, run, turns = unpack(call('HMGET', key, 'state', 'born', 'run', 'turns'))
if born ~= args.born or run ~= args.run or (state ~= 'open' and not args.is_trainers) then return 'over' end
for _, text in ipairs(args.job and call('LRANGE', K.turns .. args.id, args.known, -1) or {}) do
  local entry = cjson.decode(text)
  if entry.job == args.job and entry.run == tonumber(run) then return 'taken' end
end

-- Each turn may have a reward. Beyond those, the limit keeps an agent from starting any number of jobs at once.
-- The trainer's is lower, so that what it logs always leaves room for calls.
local room = (args.is_trainers and 2048 or 3072) + turns - call('HLEN', key)
for name, text in pairs(args.fields) do room = room + call('HEXISTS', key, name) - (text and 1 or 0) end
if room < 0 then return 'full' end
for name, text in pairs(args.fields) do
  if args.is_trainers then grow_episode(args.id, #text - call('HSTRLEN', key, name)) end
  if text then call('HSET', key, name, text) else call('HDEL', key, name) end
end
return 'added'
