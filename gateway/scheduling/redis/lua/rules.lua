-- The rules that concern one record alone. state.py has the same rules, and explains them.
local BURST_MS, LEARNED_BURST_MS, CALL_SLACK_MS = 1000, 30000, 5
local FADE_MS, MOST_DOUBLINGS, RECENT_MS, PACE_MEMORY_MS = 150000, 4, 10000, 30000
local RECHECK_MS = 1000
local PLAIN, RELUCTANT = 0, 2
-- Positions in Rules and in Tuning.
local MAX_ITEMS, MAX_TOKENS, BASE_TOKENS, FLUSH, BY_LENGTH, SCOPE, TUNING = 1, 2, 3, 4, 5, 6, 7
local SIZE, WAIT_MS, OPEN_CALLS, CALLS, REGROUP_MS, PATIENCE_MS, QUIET_CALLS = 1, 2, 3, 4, 5, 6, 7

local function spend(clock, cost_ms, burst_ms)
  return cost_ms == 0 and clock or max(clock, now - burst_ms) + cost_ms
end

local function reprice(record, clock, old_ms, new_ms)
  if old_ms ~= new_ms and old_ms > 0 and record[clock] > now then
    record[clock] = now + (record[clock] - now) * new_ms / old_ms
  end
end

local function free_at(record) return max(record.call_at, record.token_at) end

local function spend_tokens(record, tokens, burst_ms)
  record.token_at = spend(record.token_at, tokens * record.token_ms, burst_ms)
end

-- `clocks` is the tenant, or a copy of its clocks to try things out on.
local function spend_quota(tenant, clocks, tokens)
  clocks.call_at = spend(clocks.call_at, tenant.request_ms, max(0, BURST_MS - tenant.request_ms))
  clocks.token_at = spend(clocks.token_at, tokens * tenant.token_ms, BURST_MS)
end

local function quota_wait(tenant)
  if not tenant.blocked and free_at(tenant) <= now then return nil end
  return { tenant.call_at >= tenant.token_at and "rpm" or "tpm", max(0, free_at(tenant) - now) }
end

local function scope_spacing(scope)
  if not scope.fades then return scope.call_ms end
  local faded = scope.call_ms * 0.5 ^ (((now - scope.learned_at) / FADE_MS) ^ 3)
  return faded >= 1 and faded or 0
end

local function scope_charge(scope, tokens)
  scope.call_at = spend(scope.call_at, scope_spacing(scope), CALL_SLACK_MS)
  spend_tokens(scope, tokens, LEARNED_BURST_MS)
  if now - scope.recent_since > RECENT_MS then scope.recent_calls, scope.recent_since = 0, now end
  scope.recent_calls, scope.in_flight, scope.cut_at = scope.recent_calls + 1, scope.in_flight + 1, now
end

local function scope_learn(scope, pause_ms, call_ms, token_ms, fades)
  if call_ms > 0 then
    if scope.call_ms == 0 then scope.call_at = max(scope.call_at, scope.cut_at + call_ms) end
    scope.call_ms, scope.fades, scope.learned_at = call_ms, fades, now
  end
  if token_ms > 0 then scope.token_ms = token_ms end
  if pause_ms > 0 then
    scope.call_at = max(scope.call_at, now + pause_ms)
    scope.recent_calls, scope.recent_since = 0, 0
  end
end

local function group_size(group) return min(group.rules[MAX_ITEMS], group.tuning[SIZE]) end

local function is_full(group)
  return group.items >= group_size(group) or group.tokens >= group.rules[MAX_TOKENS]
end

local function is_quiet(group) return group.in_flight < max(1, group.tuning[QUIET_CALLS]) end

local function due_at(group)
  local flush, tuning, in_flight = group.rules[FLUSH], group.tuning, group.in_flight
  if group.urgent > 0 or flush == RELUCTANT then return 0 end
  local waited = group.oldest + tuning[WAIT_MS]
  if flush == PLAIN then return is_full(group) and 0 or waited end
  local cap = is_full(group) and tuning[CALLS] or tuning[OPEN_CALLS]
  if cap > 0 and in_flight >= cap then
    local stuck = group.cut_at + tuning[PATIENCE_MS] * 2 ^ min(in_flight - cap, MOST_DOUBLINGS)
    return is_full(group) and stuck or max(waited, stuck)
  end
  if is_full(group) then return 0 end
  if not is_quiet(group) then return waited end
  if group.expected == 0 or now >= group.regroup_until then return 0 end
  return in_flight > 0 and min(waited, group.regroup_until) or group.regroup_until
end

local function flush_reason(group, priority)
  if is_full(group) then return "full" end
  if group.urgent > 0 then return priority == "0" and "priority" or "hurried" end
  local waited = now >= group.oldest + group.tuning[WAIT_MS]
  return (waited or not is_quiet(group)) and "waited" or "idle"
end

local function is_idle(name, record)
  local kind = sub(name, 1, 1)
  if kind == "g" then
    return record.items == 0 and record.in_flight == 0 and record.touched < now - IDLE_MS
  elseif kind == "s" then
    local memory_ms = (record.call_ms > 0 or record.token_ms > 0) and PACE_MEMORY_MS or IDLE_MS
    return record.in_flight == 0 and max(record.cut_at, free_at(record)) < now - memory_ms
  end
  for _, flow in pairs(record.flows) do
    if flow.waiting > 0 or flow.in_flight > 0 then return false end
  end
  return max(record.touched, free_at(record)) < now - IDLE_MS
end
