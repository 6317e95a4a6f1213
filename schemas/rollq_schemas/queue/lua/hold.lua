-- Results that were read stay whatever the budget, because they count as read only at a later time.
-- args: ids, ms (for how long from now; 0 ends it)
-- Returns nothing.
for _, id in ipairs(args.ids) do call('ZADD', K.read, 'XX', whole(now + args.ms), id) end
