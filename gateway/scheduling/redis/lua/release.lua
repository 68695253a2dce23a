-- The end of a call, and of its lease. A second run of either does nothing.

local function settle(id, weight, extra)
  local flow, tenant = flow_of(id)
  flow.served = flow.served + extra / weight
  tenant.touched = now
  spend_tokens(tenant, extra, BURST_MS)
  if tenant.blocked then set_timer("t" .. sub(id, 2), free_at(tenant)) end
  if flow.ranked then rank(id, true) end
end

local function debit(terms, tokens)
  local id, weight, request_ms, token_ms = unpack(terms)
  local name, priority = "t" .. sub(id, 2), sub(id, 1, 1)
  local tenant = edit(name) or create(name, {
    flows = {}, call_at = 0, token_at = 0, weight = weight, request_ms = request_ms, token_ms = token_ms,
  })
  local flow = tenant.flows[priority] or { served = 0, pending = 0, waiting = 0, in_flight = 0 }
  tenant.flows[priority] = flow
  if flow.waiting == 0 then level(id, flow) end
  settle(id, tenant.weight, tokens)
end

-- release(grant id, tokens used by flow, requests answered, tuning, pace, debits): frees the slot.
operations.release = function(id, used, answered, tuning, pace, debits)
  local lease = edit("l" .. id)
  if not lease or not lease.slot then return end
  lease.slot = false
  root.in_flight, root.general = root.in_flight - 1, root.general - (lease.high and 0 or 1)
  local excess = 0
  for flow, charged in pairs(lease.charges) do
    local extra = (used and used[flow] or charged[1]) - charged[1]
    excess = excess + extra
    local state = flow_of(flow)
    state.in_flight = state.in_flight - 1
    state.pending = state.in_flight > 0 and state.pending - charged[1] / charged[2] or 0
    settle(flow, charged[2], extra)
  end
  for _, row in ipairs(debits or {}) do debit(unpack(row)) end
  root.token_at = spend(root.token_at, excess * TOKEN_MS, BURST_MS)
  if lease.scope ~= "" then
    local scope = edit("s" .. lease.scope)
    scope.in_flight = scope.in_flight - 1
    spend_tokens(scope, excess, LEARNED_BURST_MS)
    if pace then scope_learn(scope, unpack(pace)) end
  end
  if lease.group then
    local group = edit("g" .. lease.group)
    group.in_flight, group.tuning, group.touched = group.in_flight - 1, tuning or group.tuning, now
    group.expected = (now < group.regroup_until and group.expected or 0) + answered
    group.regroup_until, changed[lease.group] = now + group.tuning[REGROUP_MS], true
  end
end

-- close(grant id): forgets the lease and its members. Returns their ids.
operations.close = function(id)
  operations.release(id, false, 0)
  local lease, ids = read("l" .. id), {}
  if lease then
    for at = 1, #lease.ids, 22 do ids[#ids + 1] = sub(lease.ids, at, at + 21) end
    bulk("HDEL", ENTRIES, ids)
    put("l" .. id, false)
  end
  call("ZREM", LEASES, id)
  return ids
end
