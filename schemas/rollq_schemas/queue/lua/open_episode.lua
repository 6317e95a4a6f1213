-- (nothing) -> open; or with `again`, open -> open as the next run; or with `voids` too, any state -> open
-- args: id, settings (JSON), is_kept, again (only streams give it), voids, token (the same when a call is repeated)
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
  call('HINCRBY', key, 'run', 1)
  call('HSET', key, 'state', 'open', 'turns', 0, 'tokens', 0, 'token', args.token)
  call('HDEL', key, 'reward', 'error_code', 'error', 'truncated', 'policy')
  for _, name in ipairs(call('HKEYS', key)) do
    if name:find(args.voids and ':' or '^call:') then call('HDEL', key, name) end
  end
end
if args.is_kept then call('HSET', key, 'pinned', 1) end
if args.again then call('HSET', key, 'has_stream', 1) end
keep_episode(args.id)
