-- The mean length of each prompt's rollouts, by which a submit starts the longest first.

-- K.lengths has "mean samples" for each prompt. The samples are capped, so that the mean follows the policy.
local MOST_SAMPLES = 16
local noted_prompts, noted_lengths = {}, {}

local function note_length(job, tokens)
  local key = job.prompt_key or ''
  if key == '' or tokens == 0 then return end
  local sums = noted_lengths[key] or {tokens = 0, samples = 0}
  if not noted_lengths[key] then noted_prompts[#noted_prompts + 1], noted_lengths[key] = key, sums end
  sums.tokens, sums.samples = sums.tokens + tokens, sums.samples + number(job.n, 1)
end

local function store_lengths()
  if #noted_prompts == 0 then return end
  local fields = {}
  for i, earlier in ipairs(call('HMGET', K.lengths, unpack(noted_prompts))) do
    local new, mean, samples = noted_lengths[noted_prompts[i]], (earlier or '0 0'):match('(%S+) (%S+)')
    local total = samples + new.samples
    fields[2 * i - 1] = noted_prompts[i]
    fields[2 * i] = string.format('%.1f %d', (mean * samples + new.tokens) / total, math.min(total, MOST_SAMPLES))
  end
  if call('HSET', K.lengths, unpack(fields)) > 0 then
    -- An epoch comes back to its oldest prompts first, so those are no better to forget than any others.
    local excess = math.min(call('HLEN', K.lengths) - setting('max_retained'), 2 * BATCH_JOBS)
    if excess > 0 then call('HDEL', K.lengths, unpack(call('HRANDFIELD', K.lengths, excess))) end
  end
  call('PEXPIRE', K.lengths, whole(setting('retention') * 1000 + 1))
end
