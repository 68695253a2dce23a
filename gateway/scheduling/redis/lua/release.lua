-- The end of a call, and of its lease. A second run of either does nothing.

local function settle(id, estimate, weight, extra)
  local flow, tenant = flow_of(id)
  flow.in_flight, flow.served = flow.in_flight - 1, flow.served + extra / weight
  tenant.touched = now
  flow.pending = flow.in_flight > 0 and flow.pending - estimate / weight or 0
  spend_tokens(tenant, extra, BURST_MS)
  if tenant.blocked then set_timer("t" .. sub(id, 2), free_at(tenant)) end
  if flow.ranked then rank(id, true) end
end

-- release(grant id, tokens used by flow, requests answered, tuning, pace): frees the slot.
operations.release = function(id, used, answered, tuning, pace)
  local lease = edit("l" .. id)
  if not lease or not lease.slot then return end
  lease.slot = false
  root.in_flight, root.general = root.in_flight - 1, root.general - (lease.high and 0 or 1)
  local excess = 0
  for flow, charged in pairs(lease.charges) do
    local extra = (used and used[flow] or charged[1]) - charged[1]
    excess = excess + extra
    settle(flow, charged[1], charged[2], extra)
  end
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
