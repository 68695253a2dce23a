-- When a group is due, and how large its next batch may be. local/flush_rule.py has the same rules,
-- and explains the fields. These functions change only the group passed to them.
--
-- From store.lua: limits, max, min, now.

local function mean_active_tokens(group) return group.active_tokens / max(1, group.active) end

local function progress_ms(group)
  return group.in_flight > 0 and max(0, now - max(group.flushed_at, group.ended_at)) or 0
end

-- What the tuning lets the next batch hold.
local function batch_tokens(group)
  if group.probe == PROBE_ALONE then return 0 end
  local tuning, slots = group.tuning, limits[LIMITS.slots]
  local calls = tuning[TUNING.max_calls]
  calls = max(1, slots > 0 and min(calls, slots) or calls)
  local share = (group.tokens + IN_FLIGHT_WEIGHT * group.active_tokens) / calls
  local tokens = max(tuning[TUNING.free_tokens], min(share, tuning[TUNING.backlog_tokens]))
  if group.probe == PROBE_PAIR then
    tokens = max(tokens, PAIR_ITEMS * group.tokens / group.items)
  end
  return max(tokens, tuning[TUNING.paced_tokens], tuning[TUNING.paced_share] * group.tokens)
end

-- The padding that another request may bring a batch of this many up to.
local function max_padding(group, requests)
  local saved = group.tuning[TUNING.max_padding] * max(1, PADDING_SHARE * requests)
  return max(saved, group.tuning[TUNING.paced_tokens] * max(1, LEFT_BEHIND * group.items))
end

local function is_at_caps(group)
  local rules = group.rules
  return group.items >= rules[RULES.max_items] or group.tokens >= rules[RULES.max_tokens]
end

-- Whether one more typical item would not fit.
local function is_full(group)
  return is_at_caps(group) or group.tokens + group.tokens / group.items > batch_tokens(group)
end

-- Whether the next batch is as large as is useful, or as the caps allow.
local function cannot_improve(group)
  local rules, tokens = group.rules, min(group.tokens, batch_tokens(group))
  local at_caps = min(rules[RULES.max_tokens], rules[RULES.max_items] * group.tokens / group.items)
  return tokens >= min(group.tuning[TUNING.efficient_tokens], at_caps)
end

local function is_at_max_calls(group)
  local max_calls = group.tuning[TUNING.max_calls]
  return max_calls > 0 and group.active >= max_calls
end

local function stalled_at(group)
  local tuning = group.tuning
  local for_tokens_ms = tuning[TUNING.stall_token_ms] * mean_active_tokens(group)
  local timeout_ms = max(tuning[TUNING.stall_ms], for_tokens_ms)
  return group.flushed_at + timeout_ms * 2 ^ min(group.stalls, MAX_DOUBLINGS)
end

-- When a batch may go, if nothing changes before. Something must be waiting.
local function due_at(group)
  local flush, tuning = group.rules[RULES.flush], group.tuning
  if group.urgent > 0 or flush == FLUSH_WHEN_PACED then return 0 end
  local waited = group.oldest + tuning[TUNING.wait_ms]
  if flush == FLUSH_FIXED then return is_at_caps(group) and 0 or waited end
  local full = is_full(group)
  if is_at_max_calls(group) then
    if not full then return max(waited, stalled_at(group)) end
    return cannot_improve(group) and 0 or stalled_at(group)
  end
  local is_single = (tuning[TUNING.max_calls] == 1 or limits[LIMITS.slots] == 1)
    and group.in_flight == 0
  if full and (not is_single or cannot_improve(group)) then return 0 end
  if group.in_flight > 0 then return waited end
  if group.expected <= 0 or now >= group.return_until then return 0 end
  -- Only a batch that was already being held for capacity may outlast its wait.
  local was_held = waited <= group.ended_at
  return was_held and group.return_until or min(group.return_until, waited)
end

local function flush_reason(group, priority)
  if is_at_caps(group) then return "full" end
  if group.urgent > 0 then return priority == HIGH and "priority" or "hurried" end
  if (group.in_flight > 0 or group.items > 1) and is_full(group) then
    return batch_tokens(group) < 2 * group.tokens / group.items and "costly" or "full"
  end
  local waited = now >= group.oldest + group.tuning[TUNING.wait_ms]
  return (waited or group.in_flight > 0) and "waited" or "idle"
end

local function begin_call(group, requests, tokens)
  if is_at_max_calls(group) and now >= stalled_at(group) then
    group.active, group.active_tokens = 0, 0
    group.generation, group.stalls = group.generation + 1, group.stalls + 1
  end
  group.in_flight, group.active = group.in_flight + 1, group.active + 1
  group.active_tokens, group.flushed_at = group.active_tokens + tokens, now
  if group.probe == PROBE_ALONE or requests > 1 then group.probe = PROBE_NONE end
end

local function end_call(group, tokens, generation)
  group.in_flight, group.stalls, group.ended_at = group.in_flight - 1, 0, now
  if generation == group.generation then
    group.active, group.active_tokens = group.active - 1, group.active_tokens - tokens
  end
end

local function retune(group, tuning)
  local samples = group.tuning[TUNING.samples]
  if tuning[TUNING.samples] >= samples then
    group.tuning = tuning
    if tuning[TUNING.probe] ~= PROBE_NONE then group.probe = tuning[TUNING.probe] end
  else
    -- A copy, because a new group shares this table with its rules.
    group.tuning = { unpack(group.tuning) }
    group.tuning[TUNING.samples] = samples - 1
  end
end

local function expect(group, answered)
  group.expected = (now < group.return_until and group.expected or 0) + answered
  group.return_until = now + group.tuning[TUNING.return_wait_ms]
end
