-- The end of a call, and of its lease. A second run of either operation does nothing.
--
-- From store.lua: ENTRIES, GROUP, LEASE, LEASES, SCOPE, TENANT, bulk, call, changed, edit, now,
--   operations, put, read, root, sub.
-- From layout.lua: priority_of, tenant_of.
-- From gcra.lua: add_tokens, charge_limit, free_at, spend_tokens.
-- From rules.lua: scope_learn.
-- From flush_rule.lua: end_call, expect, retune.
-- From flows.lua: activate, flow_of, rank, set_timer.
-- From caps.lua: free_cap.

-- Charges a flow and its tenant for `extra` more tokens, or refunds them if it is negative.
local function settle(id, extra, weight)
  local flow, tenant = flow_of(id)
  flow.virtual_time, tenant.touched = flow.virtual_time + extra / weight, now
  spend_tokens(tenant, extra)
  if tenant.blocked then set_timer(TENANT .. tenant_of(id), free_at(tenant)) end
  if flow.ranked then rank(id) end
end

-- release(permit id, Feedback): frees the slot, and replaces the estimates with the tokens used.
operations.release = function(id, feedback)
  local lease = edit(LEASE .. id)
  if not lease or not lease.slot then return end
  lease.slot, root.in_flight = false, root.in_flight - 1
  if not lease.high then root.unreserved = root.unreserved - 1 end
  local reported = feedback[FEEDBACK.used] or {}
  local estimated, used = { high = 0, lower = 0 }, { high = 0, lower = 0 }
  for _, charge in ipairs(lease.charges) do
    local flow, tokens = flow_of(charge.flow), reported[charge.flow] or charge.tokens
    add_tokens(estimated, priority_of(charge.flow), charge.tokens)
    add_tokens(used, priority_of(charge.flow), tokens)
    flow.in_flight = flow.in_flight - 1
    flow.unsettled = flow.in_flight > 0 and flow.unsettled - charge.tokens / charge.weight or 0
    settle(charge.flow, tokens - charge.tokens, charge.weight)
  end
  for _, debit in ipairs(feedback[FEEDBACK.debits] or {}) do
    local policy = debit[DEBIT.flow]
    local _, tenant = activate(policy)
    settle(policy[FLOW.id], debit[DEBIT.tokens], tenant.weight)
  end
  if lease.owner then free_cap(lease.owner) end
  charge_limit(root, BURST_MS, used, estimated)
  if lease.scope ~= "" then
    local scope, pace = edit(SCOPE .. lease.scope), feedback[FEEDBACK.pace]
    scope.in_flight = scope.in_flight - 1
    charge_limit(scope, LEARNED_BURST_MS, used, estimated)
    if pace then scope_learn(scope, pace) end
  end
  if lease.group then
    local group, tuning = edit(GROUP .. lease.group), feedback[FEEDBACK.tuning]
    end_call(group, lease.tokens, lease.generation)
    if tuning then retune(group, tuning) end
    expect(group, feedback[FEEDBACK.answered] or 0)
    group.touched, changed[lease.group] = now, true
  end
end

-- close(permit id): releases the lease, and forgets it and its members. Returns their ids.
operations.close = function(id)
  operations.release(id, {})
  local lease, ids = read(LEASE .. id), {}
  if lease then
    for at = 1, #lease.ids, ENTRY_ID_LENGTH do
      ids[#ids + 1] = sub(lease.ids, at, at + ENTRY_ID_LENGTH - 1)
    end
    bulk("HDEL", ENTRIES, ids)
    put(LEASE .. id, false)
  end
  call("ZREM", LEASES, id)
  return ids
end
