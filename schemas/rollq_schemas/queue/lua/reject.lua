-- (nothing) -> failed, for a request that could not become a job. It has no spec and no lane entry.
-- args: id, tag, digest, error ({code, message}), payload (its result)
-- Returns 'new', 'known' or 'conflict', as submit.lua does.
local key, size = K.job .. args.id, tostring(#ARGV[args.payload])
local digest = redis.pcall('HGET', key, 'digest')
if digest then return digest == args.digest and 'known' or 'conflict' end
adopt(args.payload, K.result .. args.id)
next_sequence()
count('queued', 1)
end_job(args.id, {state = 'queued'}, 'failed', {
  'format', tostring(FORMAT), 'digest', args.digest, 'tag', args.tag, 'lane', lane_name(nil, nil, args.tag),
  'submitted_at', stamp, 'error_code', args.error.code, 'error', args.error.message,
}, size)
return 'new'
