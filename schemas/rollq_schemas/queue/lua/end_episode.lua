-- open -> done or failed
-- args: id, fields (the new state, and those of the outcome), run? (as text: only that run may do this),
--       overrides (the trainer's word replaces that of whoever has ended the episode)
-- Returns nothing.
local key = K.episode .. args.id
local state, run = unpack(call('HMGET', key, 'state', 'run'))
if not state or (args.run or run) ~= run or (state ~= 'open' and not args.overrides) then return end
call('HDEL', key, 'reward', 'error_code', 'error', 'truncated')
for name, text in pairs(args.fields) do call('HSET', key, name, text) end
keep_episode(args.id)
