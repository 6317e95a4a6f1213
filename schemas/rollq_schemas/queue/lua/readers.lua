-- Readers of private jobs: jobs whose ids only their submitter knows. sweep.lua ends those of a reader that is gone.
-- args: lease_ms, and names of readers: alive, disowned (their jobs go on without them), abandoned (their jobs end)
-- Returns nothing.
for _, reader in ipairs(args.alive) do
  -- Renewals come from a thread, so one may arrive after its reader has given up.
  if number(call('ZSCORE', K.readers, reader), 0) > 0 then call('ZADD', K.readers, now + args.lease_ms, reader) end
end
for _, reader in ipairs(args.abandoned) do call('ZADD', K.readers, 'XX', 0, reader) end
for _, reader in ipairs(args.disowned) do
  call('ZREM', K.readers, reader)
  call('UNLINK', K.reader .. reader)
end
return 0
