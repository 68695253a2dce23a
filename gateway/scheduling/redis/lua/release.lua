-- The end of a call, and of its lease. A second run of either operation does nothing.
--
-- From store.lua: GROUP, LEASE, SCOPE, TENANT, bulk, call, changed, edit, now, operations, put,
--   read, root, sub.
-- From layout.lua: tenant_of.
-- From gcra.lua: free_at, spend_tokens.
-- From rules.lua: scope_learn.
-- From flows.lua: activate, flow_of, rank, set_timer.

-- Charges a flow and its tenant for `extra` more tokens, or refunds them if it is negative.
local function settle(id, extra, weight)
  local flow, tenant = flow_of(id)
  flow.virtual_time, tenant.touched = flow.virtual_time + extra / weight, now
  spend_tokens(tenant, extra, BURST_MS)
  if tenant.blocked then set_timer(TENANT .. tenant_of(id), free_at(tenant)) end
  if flow.ranked then rank(id, true) end
end

-- release(permit id, Feedback): frees the slot, and replaces the estimates with the tokens used.
operations.release = function(id, feedback)
  local lease = edit(LEASE .. id)
  if not lease or not lease.slot then return end
  lease.slot, root.in_flight = false, root.in_flight - 1
  if not lease.high then root.unreserved = root.unreserved - 1 end
  local used, excess = feedback[FEEDBACK.used] or {}, 0
  for _, charge in ipairs(lease.charges) do
    local flow, extra = flow_of(charge.flow), (used[charge.flow] or charge.tokens) - charge.tokens
    flow.in_flight, excess = flow.in_flight - 1, excess + extra
    flow.unsettled = flow.in_flight > 0 and flow.unsettled - charge.tokens / charge.weight or 0
    settle(charge.flow, extra, charge.weight)
  end
  for _, debit in ipairs(feedback[FEEDBACK.debits] or {}) do
    local policy = debit[DEBIT.flow]
    local _, tenant = activate(policy)
    settle(policy[FLOW.id], debit[DEBIT.tokens], tenant.weight)
  end
  spend_tokens(root, excess, BURST_MS)
  if lease.scope ~= "" then
    local scope, pace = edit(SCOPE .. lease.scope), feedback[FEEDBACK.pace]
    scope.in_flight = scope.in_flight - 1
    spend_tokens(scope, excess, LEARNED_BURST_MS)
    if pace then scope_learn(scope, pace) end
  end
  if lease.group then
    local group, answered = edit(GROUP .. lease.group), feedback[FEEDBACK.answered] or 0
    group.in_flight, group.touched = group.in_flight - 1, now
    group.tuning = feedback[FEEDBACK.tuning] or group.tuning
    group.expected = (now < group.return_until and group.expected or 0) + answered
    group.return_until, changed[lease.group] = now + group.tuning[TUNING.return_wait_ms], true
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
