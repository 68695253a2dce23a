-- Rate limits, by the generic cell rate algorithm (GCRA), as in local/gcra.py. These functions
-- change only the records passed to them.
--
-- The upstream, a scope and a tenant each have two clocks, `call_at` and `token_at`. Spending moves
-- a clock forward, and the limit allows more whenever its clock is not in the future.
--
-- From store.lua: max, now.

local function spend(clock, cost_ms, burst_ms)
  return cost_ms == 0 and clock or max(clock, now - burst_ms) + cost_ms
end

-- A debt is owed in calls or tokens, so the time to pay it changes with the limit.
local function repriced(clock, old_ms, new_ms)
  if old_ms == new_ms or old_ms == 0 or clock <= now then return clock end
  return now + (clock - now) * new_ms / old_ms
end

local function free_at(record) return max(record.call_at, record.token_at) end

local function spend_tokens(record, tokens, burst_ms)
  record.token_at = spend(record.token_at, tokens * record.token_ms, burst_ms)
end

local function has_quota(tenant) return tenant.request_ms > 0 or tenant.token_ms > 0 end

-- One request. `clocks` is the tenant, or a copy of its clocks for a trial.
local function spend_quota(tenant, clocks, tokens)
  clocks.call_at = spend(clocks.call_at, tenant.request_ms, max(0, BURST_MS - tenant.request_ms))
  clocks.token_at = spend(clocks.token_at, tokens * tenant.token_ms, BURST_MS)
end
