-- The rules that concern one record alone: a scope's learned pace, and when a record is idle.
-- local/state.py has the same rules, and explains the fields. These functions change only the
-- records passed to them.
--
-- From store.lua: GROUP, SCOPE, max, now.
-- From gcra.lua: free_at, set_token_rate, spend.

local function scope_spacing(scope)
  if not scope.fades then return scope.call_ms end
  local faded = scope.call_ms * 0.5 ^ (((now - scope.learned_at) / FADE_MS) ^ 3)
  return faded >= 1 and faded or 0
end

local function scope_count_call(scope)
  scope.call_at = spend(scope.call_at, scope_spacing(scope), CALL_SLACK_MS)
  if now - scope.recent_since > RECENT_MS then scope.recent_calls, scope.recent_since = 0, now end
  scope.recent_calls, scope.in_flight = scope.recent_calls + 1, scope.in_flight + 1
  scope.flushed_at = now
end

local function scope_learn(scope, pace)
  local pause_ms, call_ms, token_ms = pace[PACE.pause_ms], pace[PACE.call_ms], pace[PACE.token_ms]
  if call_ms > 0 then
    if scope.call_ms == 0 then scope.call_at = max(scope.call_at, scope.flushed_at + call_ms) end
    scope.call_ms, scope.fades, scope.learned_at = call_ms, pace[PACE.fades], now
  end
  if token_ms > 0 then set_token_rate(scope, token_ms) end
  if pause_ms > 0 then
    scope.call_at = max(scope.call_at, now + pause_ms)
    scope.recent_calls, scope.recent_since = 0, 0
  end
end

local function is_idle(kind, record)
  if kind == GROUP then
    return record.items == 0 and record.in_flight == 0 and record.touched < now - IDLE_MS
  elseif kind == SCOPE then
    local memory_ms = (record.call_ms > 0 or record.token_ms > 0) and PACE_MEMORY_MS or IDLE_MS
    return record.in_flight == 0 and max(record.flushed_at, free_at(record)) < now - memory_ms
  end
  if max(record.touched, free_at(record)) >= now - IDLE_MS then return false end
  for _, flow in pairs(record.flows) do
    if flow.waiting > 0 or flow.in_flight > 0 then return false end
  end
  return true
end
