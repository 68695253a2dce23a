-- flush(batch key, lead flow id, lone entry?): takes one batch off the queue, charges its estimated
-- tokens to every limit, and grants it to a leader. A second run flushes the next batch.
--
-- From store.lua: GROUP, SCOPE, TENANT, create, edit, limits, max, min, now, root.
-- From layout.lua: member_arrival, origin_of, parse, priority_of, tenant_of.
-- From gcra.lua: add_tokens, charge_limit, has_quota, high_allowance, spend, spend_quota,
--   spend_tokens.
-- From rules.lua: scope_count_call, scope_spacing.
-- From flush_rule.lua: batch_tokens, begin_call, flush_reason, is_full, mean_active_tokens,
--   progress_ms.
-- From flows.lua: edit_live, flow_of.
-- From caps.lua: capped_owner.
-- From lanes.lua: lane_head, leading_lanes, scan.
-- From heads.lua: relist, take.
-- From fill.lua: choose.
-- From lease.lua: forget_entries, grant, is_alive.

-- Returns each flow's estimate, with the weight at which it was charged, and the call's tokens.
local function charge_flows(lead, members, base_tokens)
  local charges = { { flow = lead, tokens = base_tokens } }
  local by_flow, tokens = { [lead] = unpack(charges) }, { high = 0, lower = 0 }
  local id, tenant
  for _, entry in ipairs(members) do
    if entry.flow ~= id then id, tenant = entry.flow, edit(TENANT .. tenant_of(entry.flow)) end
    if not by_flow[id] then
      by_flow[id] = { flow = id, tokens = 0 }
      charges[#charges + 1] = by_flow[id]
    end
    by_flow[id].tokens = by_flow[id].tokens + entry.tokens
    if has_quota(tenant) then spend_quota(tenant, tenant, entry.tokens) end
  end
  spend_tokens(edit(TENANT .. tenant_of(lead)), base_tokens)
  for _, charge in ipairs(charges) do
    local flow, owner = flow_of(charge.flow)
    local weighted = charge.tokens / owner.weight
    flow.virtual_time, flow.unsettled = flow.virtual_time + weighted, flow.unsettled + weighted
    flow.in_flight, charge.weight = flow.in_flight + 1, owner.weight
    add_tokens(tokens, priority_of(charge.flow), charge.tokens)
  end
  return charges, tokens
end

local function scope_for(group)
  local id = group.rules[RULES.scope]
  return id ~= "" and (edit_live(SCOPE, SCOPE .. id) or create(SCOPE .. id, {
    call_at = 0, token_at = 0, lower_at = 0, call_ms = 0, token_ms = 0, learned_at = 0,
    recent_calls = 0, recent_since = 0, flushed_at = 0, in_flight = 0,
  }))
end

-- The entries of the next batch, and the reason that it goes now.
local function next_batch(key, group, scope, lead, call_ms, lone)
  local rules, priority = group.rules, priority_of(lead)
  local reason = flush_reason(group, priority)
  if rules[RULES.flush] == FLUSH_WHEN_PACED then
    if root.waiting * call_ms <= PACED_BACKLOG_MS then
      local head = lone or parse(assert(lane_head(key .. lead), "a listed lane is gone"), lead)
      return { head }, "long"
    end
    reason = "paced"
  end
  if lone then return { lone }, reason end
  local allowance = high_allowance(root, now)
  if scope then allowance = min(allowance, high_allowance(scope, now)) end
  local max_tokens = min(rules[RULES.max_tokens], allowance - rules[RULES.base_tokens])
  max_tokens = min(max_tokens, batch_tokens(group))
  -- Lower priorities would slow a call that has a reserved slot in order to be quick.
  local only_high = (limits[LIMITS.reserved] > 0 and priority == HIGH) or allowance < math.huge
  local window = rules[RULES.max_items] * (rules[RULES.by_length] and 2 or 1)
  local lanes = leading_lanes(key, group, priority, window)
  return choose(group, lanes, lead, only_high, max_tokens), reason
end

-- Entries whose origin has died have no caller any more.
local function without_orphans(entries)
  local members, orphans = {}, {}
  for _, entry in ipairs(entries) do
    entry.origin = origin_of(entry.id)
    if is_alive(entry.origin) then
      members[#members + 1] = entry
    else
      orphans[#orphans + 1] = entry.id
    end
  end
  forget_entries(orphans)
  return members
end

local function flush(key, lead, lone)
  local group, priority, lead_flow = edit(GROUP .. key), priority_of(lead), flow_of(lead)
  local rules, scope, clock = group.rules, scope_for(group), root.virtual_clock
  local learned_ms = scope and scope_spacing(scope) or 0
  local call_ms = max(root.call_ms, learned_ms)
  local entries, reason = next_batch(key, group, scope, lead, call_ms, lone)
  clock[priority] = max(clock[priority], lead_flow.virtual_time - lead_flow.unsettled)

  local flows, members = take(key, group, entries), without_orphans(entries)
  if #members > 0 then
    local charges, tokens = charge_flows(lead, members, rules[RULES.base_tokens])
    root.call_at = spend(root.call_at, root.call_ms, CALL_SLACK_MS)
    charge_limit(root, BURST_MS, tokens)
    if scope then
      scope_count_call(scope)
      charge_limit(scope, LEARNED_BURST_MS, tokens)
    end
    local lease = {
      slot = true, high = priority == HIGH, group = key, scope = rules[RULES.scope],
      charges = charges, owner = capped_owner(members),
      tokens = tokens.high + tokens.lower - rules[RULES.base_tokens],
    }
    local facts = {
      [FACTS.reason] = reason,
      [FACTS.high] = lease.high,
      [FACTS.overlap] = scope and scope.in_flight - 1 or group.in_flight,
      [FACTS.backlog] = group.items,
      [FACTS.overlap_tokens] = mean_active_tokens(group),
      [FACTS.progress_ms] = progress_ms(group),
      [FACTS.call_ms] = call_ms,
      [FACTS.learned_ms] = learned_ms,
      [FACTS.recent_calls] = scope and scope.recent_calls or 0,
      [FACTS.recent_ms] = scope and now - scope.recent_since or 0,
    }
    begin_call(group, #members, lease.tokens)
    lease.generation = group.generation
    grant(lease, members, facts)
  end
  relist(key, group, flows)
  -- A full batch waits for nobody, so its age can be left out of date.
  if group.items > 0 and not is_full(group) then
    group.oldest = now
    for _, lane in ipairs(scan(key)) do
      group.oldest = min(group.oldest, member_arrival(lane.head))
    end
  end
end
