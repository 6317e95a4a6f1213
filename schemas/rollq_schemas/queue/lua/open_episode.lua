-- (nothing) -> open; or with `again`, open -> open as the next run; or with `voids` too, any state -> open
-- args: id, settings (JSON), is_kept, again (only streams give it), voids, token (the same when a call is repeated),
--       after (the last run that the caller knows, which Redis may have lost), reader? ({name, lease_ms})
-- Returns nothing.
local key = K.episode .. args.id
local state, token = unpack(call('HMGET', key, 'state', 'token'))
if not state then
  call('UNLINK', K.turns .. args.id)
  call('HSET', key, 'state', 'open', 'born', args.token, 'run', 1, 'since', 1, 'turns', 0, 'tokens', 0,
    'settings', args.settings, 'token', args.token)
elseif not args.again then
  return
elseif (state == 'open' or args.voids) and token ~= args.token then
  call('HSET', key, 'run', math.max(number(call('HGET', key, 'run'), 0), args.after) + 1)
  call('HSET', key, 'state', 'open', 'turns', 0, 'tokens', 0, 'token', args.token)
  call('HDEL', key, 'reward', 'error_code', 'error', 'truncated', 'policy')
  for _, name in ipairs(call('HKEYS', key)) do
    if name:find(args.voids and ':' or '^call:') then call('HDEL', key, name) end
  end
end
call('HSET', key, 'active_at', stamp)
if args.is_kept then
  call('HSET', key, 'pinned', 1)
  call('HSETNX', K.sizes, args.id, 0)
  if call('HGET', key, 'state') ~= 'open' then
    call('ZREM', K.active, args.id)
  else
    call('ZADD', K.active, args.again and now_text or 0, args.id)
  end
end
if args.again then
  call('HSET', key, 'has_stream', 1)
  set_episode_reader(args.id, args.reader)
end
keep_episode(args.id)
