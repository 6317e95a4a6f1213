-- open -> done or failed; or, without `ends`, it notes why a call was refused
-- args: id, ends, reward? (as text), code? and message?, run? (as text: only that run may do this),
--       overrides (the trainer's word replaces that of whoever has ended the episode)
-- Returns nothing. An episode whose last call was refused fails with that cause, whatever its reward.
local key = K.episode .. args.id
local state, run, refusal = unpack(call('HMGET', key, 'state', 'run', 'error_code'))
if not state or (args.run or run) ~= run or (state ~= 'open' and not args.overrides) then return end
-- A refusal is the likely cause of whatever the agent did next.
local is_explained = args.ends and refusal and refusal ~= 'unanswered' and args.code ~= 'dropped'
if args.code and not is_explained then call('HSET', key, 'error_code', args.code, 'error', args.message) end
if not args.ends then return end
if refusal or args.code then
  call('HSET', key, 'state', 'failed')
  call('HDEL', key, 'reward')
else
  call('HSET', key, 'state', 'done', 'reward', args.reward)
end
keep_episode(args.id)
