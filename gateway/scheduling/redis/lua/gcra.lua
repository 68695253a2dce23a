-- Rate limits, by the generic cell rate algorithm (GCRA), as in local/gcra.py. These functions
-- change only the records passed to them.
--
-- The upstream, a scope and a tenant each have two clocks, `call_at` and `token_at`. Spending moves
-- a clock forward, and the limit allows more whenever its clock is not in the future.
--
-- From store.lua: max, min, now.

local function spend(clock, cost_ms, burst_ms)
  return cost_ms == 0 and clock or max(clock, now - burst_ms) + cost_ms
end

-- A debt is owed in calls or tokens, so the time to pay it changes with the limit.
local function repriced(clock, old_ms, new_ms)
  if old_ms == new_ms or old_ms == 0 or clock <= now then return clock end
  return now + (clock - now) * new_ms / old_ms
end

local function free_at(record) return max(record.call_at, record.token_at) end

local function has_quota(tenant) return tenant.request_ms > 0 or tenant.token_ms > 0 end

-- One request. `clocks` is the tenant, or a copy of its clocks for a trial.
local function spend_quota(tenant, clocks, tokens)
  clocks.call_at = spend(clocks.call_at, tenant.request_ms, max(0, BURST_MS - tenant.request_ms))
  clocks.token_at = spend(clocks.token_at, tokens * tenant.token_ms, BURST_MS)
end

-- Tokens alone, without a request. A tenant's own quota is charged in full.
local function spend_tokens(tenant, tokens)
  tenant.token_at = spend(tenant.token_at, tokens * tenant.token_ms, BURST_MS)
end

-- The rest is TokenLimit: the token limit of the upstream or a scope, which tenants share. The debt
-- of the lower priorities ends at `lower_at`. From there to `token_at` is high priority's own.

-- The tokens that high priority may spend at that time: infinite with no debt, 0 if it must wait.
local function high_allowance(limit, at)
  if limit.token_at <= at then return math.huge end
  if limit.lower_at <= at then return 0 end
  return max(0, HIGH_ALLOWANCE_MS - (limit.token_at - limit.lower_at)) / limit.token_ms
end

-- `tokens` is one call's { high =, lower = }.
local function add_tokens(tokens, priority, count)
  local field = priority == HIGH and "high" or "lower"
  tokens[field] = tokens[field] + count
end

local function costs_ms(limit, tokens)
  if not tokens then return 0, 0 end
  local high_ms = min(tokens.high * limit.token_ms, MAX_CHARGE_MS)
  return high_ms, min(tokens.lower * limit.token_ms, MAX_CHARGE_MS - high_ms)
end

-- Charges a call, in place of what it was charged `before`, if anything.
local function charge_limit(limit, burst_ms, tokens, before)
  if limit.token_ms == 0 then return end
  local high_ms, lower_ms = costs_ms(limit, tokens)
  local high_before_ms, lower_before_ms = costs_ms(limit, before)
  limit.token_at = spend(limit.token_at, high_ms - high_before_ms, burst_ms)
  limit.lower_at = min(limit.lower_at, limit.token_at)
  if lower_ms ~= lower_before_ms then
    local high_debt_ms = max(0, limit.token_at - max(limit.lower_at, now))
    limit.token_at = spend(limit.token_at, lower_ms - lower_before_ms, burst_ms)
    limit.lower_at = limit.token_at - high_debt_ms
  end
end

-- A lower limit stretches a debt, but not beyond what one call may be charged.
local function set_token_rate(limit, token_ms)
  if limit.token_ms == token_ms then return end
  local latest = max(limit.token_at, now + MAX_CHARGE_MS)
  limit.token_at = min(repriced(limit.token_at, limit.token_ms, token_ms), latest)
  limit.lower_at = min(repriced(limit.lower_at, limit.token_ms, token_ms), limit.token_at)
  limit.token_ms = token_ms
end
