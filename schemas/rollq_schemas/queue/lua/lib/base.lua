-- Arguments, the clock, counters, payloads and a job's hash. Scores are milliseconds on Redis's clock.
local call = redis.call
local args = cjson.decode(ARGV[1])
local clock = call('TIME')
local now = tonumber(clock[1]) * 1000 + math.floor(tonumber(clock[2]) / 1000)

local function seconds(ms) return string.format('%.3f', ms / 1000) end
local function whole(number) return string.format('%.0f', number) end
-- Redis formats a Lua number anew for every command, so values that many commands share are kept as text.
local stamp, now_text = seconds(now), whole(now)

local function number(text, default) return tonumber(text or '') or default end

local function hash(key)
  local flat, fields = call('HGETALL', key), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function as_set(list)
  local set = {}
  for _, item in ipairs(list) do set[item] = true end
  return set
end

-- Members of a sorted set whose score has been reached, a batch at a time.
local function due(key, limit)
  return call('ZRANGEBYSCORE', key, '-inf', limit, 'LIMIT', 0, BATCH_JOBS)
end

local function first_score(key) return number(call('ZRANGE', key, 0, 0, 'WITHSCORES')[2], math.huge) end

local settings
local function setting(name)
  settings = settings or hash(K.settings)
  return number(settings[name], DEFAULTS[name])
end

-- Changes to counters are gathered and written once, when the script ends.
local changes = {[K.counts] = {}, [K.busy] = {}}
local function count(field, by, key)
  local pending = changes[key or K.counts]
  pending[field] = (pending[field] or 0) + by
end

local function counted(field, key)
  key = key or K.counts
  return number(call('HGET', key, field), 0) + (changes[key][field] or 0)
end

local function flush_counts()
  for key, pending in pairs(changes) do
    for field, by in pairs(pending) do
      if by ~= 0 and call('HINCRBY', key, field, whole(by)) <= 0 then call('HDEL', key, field) end
    end
  end
end

-- A call from Lua costs more than the work in it, so what many jobs add to one key, or take from it,
-- goes in one command when the script ends. Flush before reading such a key. Lua cannot unpack many more operands.
local GATHERED_OPERANDS = 512
local gathered = {}

local function flush_gathered()
  for command, by_key in pairs(gathered) do
    for key, operands in pairs(by_key) do
      if key == '' then call(command, unpack(operands)) else call(command, key, unpack(operands)) end
    end
  end
  gathered = {}
end

-- `key` is '' for a command whose operands are keys.
local function gather(command, key, first, second)
  local by_key = gathered[command]
  if not by_key then by_key = {}; gathered[command] = by_key end
  local operands = by_key[key]
  if not operands then operands = {}; by_key[key] = operands end
  local size = #operands
  operands[size + 1] = first
  operands[size + 2] = second
  if size >= GATHERED_OPERANDS then flush_gathered() end
end

-- A payload reference is an ARGV index, or the token of a key that the caller has just staged.
local function discard(ref)
  if type(ref) == 'string' then call('UNLINK', K.staged .. ref) end
end

-- Returns false if the staged key is not there.
local function adopt(ref, key)
  if type(ref) ~= 'string' then
    gather('MSET', '', key, ARGV[ref])
    return true
  end
  local staged = K.staged .. ref
  return call('PERSIST', staged) == 1 and call('RENAME', staged, key) and true
end

local JOB_FIELDS = {
  'state', 'run', 'n', 'priority', 'lane', 'place', 'tag', 'session', 'worker', 'lease', 'faults',
  'crashes', 'crowd', 'submitted_at', 'deadline', 'deadline_at', 'max_staleness', 'checkpoints',
  'checkpoint_files', 'checkpoint_bytes', 'entry', 'bytes', 'result_file', 'spec_bytes', 'settings_bytes',
  'reader', 'error_code', 'keeps_spec', 'version', 'older_versions', 'waiters', 'share', 'abortable', 'pin',
}

-- The scripts that run most often name the few fields that they need, because reading all is slower.
local function load_job(id, fields)
  fields = fields or JOB_FIELDS
  local values = redis.pcall('HMGET', K.job .. id, unpack(fields))
  if values.err or not values[1] then return nil end
  local job = {}
  for i = 1, #fields do
    if values[i] then job[fields[i]] = values[i] end
  end
  return job
end
