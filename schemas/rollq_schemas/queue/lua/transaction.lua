-- Runs plain commands as one step. Unlike MULTI, a script also works at maxmemory.
-- args: the commands, each a list of its name and its operands
-- Returns the reply to the last command.
local reply
for _, command in ipairs(args) do reply = call(unpack(command)) end
return reply
