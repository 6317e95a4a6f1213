-- A reader that has taken all there is for it asks for more, although unread results are over the budget.
-- args: group; or ids, and room? (samples still to ask for; at first, the fleet's slots)
-- Returns the room that is left.

-- A reader that still waits asks again sooner than this, so a dead one soon asks for nothing.
local DEMAND_MS = 3000

local function ask(key, member, rank)
  call('ZADD', key, string.format('%.3f', now + DEMAND_MS + rank / 1000), member)
  call('PEXPIRE', key, 2 * DEMAND_MS)
end

local room, asked = args.room or 0, 0
if args.group then
  ask(K.hungry, args.group, 0)
  asked = 1
elseif not args.room then
  for _, worker in ipairs(live_workers()) do room = room + number(call('HGET', K.worker .. worker, 'slots'), 0) end
end

local version, pin = number(call('HGET', K.control, 'version'), 0), nil
for _, id in ipairs(args.ids or {}) do
  if room <= 0 then break end
  local job = load_job(id, {'state', 'lane', 'n'})
  if is_ready(id, job, version) then
    ask(K.awaited, id, asked)
    room, asked, pin = room - number(job.n, 1), asked + 1, lane_pin(job.lane)
  end
end
if asked > 0 and claimable() ~= 'none' then wake_least_loaded(pin) end
return math.max(room, 0)
