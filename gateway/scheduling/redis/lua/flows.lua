-- Tenants, their flows, and virtual-time fair queueing among the flows of one priority.
--
-- A flow is one tenant's requests of one priority, and is stored inside its tenant's record. Its
-- virtual time advances by the tokens that it is served, divided by its weight. A flow is ranked in
-- READY while it has `listed` lanes in HEADS and its tenant is neither blocked by its quota nor
-- capped by its `max_in_flight`. Functions for later files only. Each is safe to repeat.
--
-- From store.lua: READY, TENANT, TIMERS, call, create, edit, max, min, now, root.
-- From layout.lua: priority_of, tenant_of.
-- From rules.lua: is_idle.

local function set_timer(name, at)
  call("ZADD", TIMERS, at, name)
  root.timer_at = min(root.timer_at, at)
end

-- Like `edit`, but an idle record counts as gone, so the time of the last sweep changes nothing.
local function edit_live(kind, name)
  local record = edit(name)
  return record and not is_idle(kind, record) and record
end

-- The flow and its tenant, for writing.
local function flow_of(id)
  local tenant = edit(TENANT .. tenant_of(id))
  return tenant.flows[priority_of(id)], tenant
end

-- A returning flow starts at its priority's virtual time, so that idling earns nothing.
local function catch_up(id, flow)
  flow.virtual_time = max(flow.virtual_time, root.virtual_clock[priority_of(id)] + flow.unsettled)
end

-- A tenant with no cap stores neither of the last two fields.
local function store_policy(tenant, policy)
  local cap, from = policy[FLOW.max_in_flight], policy[FLOW.derived_from]
  tenant.weight = policy[FLOW.weight]
  tenant.request_ms, tenant.token_ms = policy[FLOW.request_ms], policy[FLOW.token_ms]
  tenant.max_in_flight = cap > 0 and cap or nil
  tenant.owner = cap > 0 and (from ~= "" and from or tenant_of(policy[FLOW.id])) or nil
  return tenant
end

-- Like `flow_of`, but from a Flow array, and it creates what is missing.
local function activate(policy)
  local id = policy[FLOW.id]
  local name, priority = TENANT .. tenant_of(id), priority_of(id)
  local tenant = edit_live(TENANT, name)
    or create(name, store_policy({ flows = {}, call_at = 0, token_at = 0, touched = now }, policy))
  local flow = tenant.flows[priority]
    or { virtual_time = 0, unsettled = 0, waiting = 0, listed = 0, in_flight = 0 }
  tenant.flows[priority] = flow
  if flow.waiting == 0 then catch_up(id, flow) end
  return flow, tenant
end

local function rank(id)
  local flow, tenant = flow_of(id)
  local priority = priority_of(id)
  if flow.listed > 0 and not (tenant.blocked or tenant.capped) then
    if not flow.ranked then
      catch_up(id, flow)
      flow.ranked, root.ranked[priority] = true, root.ranked[priority] + 1
    end
    call("ZADD", READY[priority], flow.virtual_time, tenant_of(id))
  elseif flow.ranked then
    flow.ranked, root.ranked[priority] = false, root.ranked[priority] - 1
    call("ZREM", READY[priority], tenant_of(id))
  end
end
