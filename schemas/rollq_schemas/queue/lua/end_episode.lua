-- open -> done or failed
-- args: id, fields (the new state, and those of the outcome), run? (as text: only that run may do this),
--       overrides (the trainer's word replaces that of whoever has ended the episode, unless it was cancelled)
-- Returns 1 if it has ended the episode, and otherwise 0.
local key = K.episode .. args.id
local state, run, code = unpack(call('HMGET', key, 'state', 'run', 'error_code'))
if not state or (args.run or run) ~= run or (state ~= 'open' and (code == 'cancelled' or not args.overrides)) then
  return 0
end
note_episode_end(args.id)
call('HDEL', key, 'reward', 'error_code', 'error', 'truncated')
for name, text in pairs(args.fields) do call('HSET', key, name, text) end
keep_episode(args.id)
return 1
