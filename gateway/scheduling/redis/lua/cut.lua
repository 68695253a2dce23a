-- Cutting one batch: take its members, spend their quota, lease it to a leader.
--
-- Tells the leader { "grant", id, facts, { entry id, flow, payload length, ... } } and the
-- payloads of the members that are not its own.
local PACED_BACKLOG_MS = 1000

local alive, cuts = { [ME] = true }, 0
local function is_alive(replica)
  if alive[replica] == nil then
    alive[replica] = (tonumber(call("ZSCORE", REPLICAS, replica)) or 0) > now
  end
  return alive[replica]
end

local function forget_entries(ids)
  bulk("HDEL", ENTRIES, ids)
  bulk("HDEL", PAYLOADS, ids)
end

-- The caller hears of a grant soonest. A replica that is shutting down comes last.
local function choose_leader(members)
  local leader
  for _, entry in ipairs(members) do
    if entry.flags < LEAVING then
      if entry.origin == ME then return ME end
      leader = leader or entry.origin
    end
  end
  return leader or members[1].origin
end

local function charge(lease, lead, members, base_tokens)
  local estimates, total = { [lead] = base_tokens }, 0
  spend_tokens(select(2, flow_of(lead)), base_tokens, BURST_MS)
  local id, tenant
  for _, entry in ipairs(members) do
    if entry.flow ~= id then id, tenant = entry.flow, select(2, flow_of(entry.flow)) end
    estimates[id] = (estimates[id] or 0) + entry.tokens
    if tenant.request_ms > 0 or tenant.token_ms > 0 then
      spend_quota(tenant, tenant, entry.tokens)
    end
  end
  for flow_id, estimate in pairs(estimates) do
    local flow, owner = flow_of(flow_id)
    local weighted = estimate / owner.weight
    flow.served, flow.pending = flow.served + weighted, flow.pending + weighted
    flow.in_flight, total = flow.in_flight + 1, total + estimate
    lease.charges[flow_id] = { estimate, owner.weight }
  end
  root.call_at = spend(root.call_at, CALL_MS, CALL_SLACK_MS)
  root.token_at = spend(root.token_at, total * TOKEN_MS, BURST_MS)
  return total
end

local function hold(id, lease)
  root.in_flight, root.general = root.in_flight + 1, root.general + (lease.high and 0 or 1)
  call("ZADD", LEASES, now + LEASE_MS, id)
  put("l" .. id, lease)
end

local function hand_over(lease, members, facts)
  cuts = cuts + 1
  local id = NONCE .. string.format("%03x", cuts)
  local taken, guests, rows, marks, mark = {}, {}, {}, {}, "@" .. id
  for i, entry in ipairs(members) do
    taken[i], marks[2 * i - 1], marks[2 * i] = entry.id, entry.id, mark
    if entry.origin ~= lease.leader then guests[#guests + 1] = entry.id end
  end
  local payloads, guest = bulk_get(PAYLOADS, guests), 0
  for i, entry in ipairs(members) do
    rows[3 * i - 2], rows[3 * i - 1], rows[3 * i] = entry.id, entry.flow, 0
    if entry.origin ~= lease.leader then
      guest = guest + 1
      payloads[guest] = payloads[guest] or ""
      rows[3 * i] = #payloads[guest]
    end
  end
  bulk("HSET", ENTRIES, marks)
  bulk("HDEL", PAYLOADS, taken)
  lease.ids = table.concat(taken)
  hold(id, lease)
  tell(lease.leader, { "grant", id, facts, rows }, table.concat(payloads))
end

local function cut(key, lead)
  local group, priority = edit("g" .. key), sub(lead, 1, 1)
  local rules, reason = group.rules, flush_reason(group, priority)
  local scope = rules[SCOPE] ~= "" and (edit("s" .. rules[SCOPE]) or create("s" .. rules[SCOPE], {
    call_at = 0, token_at = 0, call_ms = 0, token_ms = 0, learned_at = 0,
    recent_calls = 0, recent_since = 0, cut_at = 0, in_flight = 0,
  }))
  local learned_ms = scope and scope_spacing(scope) or 0
  local call_ms = max(CALL_MS, learned_ms)
  if rules[FLUSH] == RELUCTANT then
    reason = root.waiting * call_ms > PACED_BACKLOG_MS and "paced" or "long"
  end
  local most = reason == "long" and 1 or group_size(group) * (rules[BY_LENGTH] and 2 or 1)
  local lanes = leading_lanes(key, group, priority, most)
  local chosen = reason == "long" and fair_order(lanes, lead, false, 1, 0)
    or choose(group, lanes, lead)
  local lead_flow = flow_of(lead)
  root.floor[priority] = max(root.floor[priority], lead_flow.served - lead_flow.pending)

  local flows, members, orphans = take(key, group, chosen), {}, {}
  for _, entry in ipairs(chosen) do
    entry.origin = origin_of(entry.id)
    if is_alive(entry.origin) then
      members[#members + 1] = entry
    else
      orphans[#orphans + 1] = entry.id
    end
  end
  forget_entries(orphans)
  if #members > 0 then
    local lease = { leader = choose_leader(members), slot = true, high = priority == "0",
                    group = key, scope = rules[SCOPE], charges = {} }
    local tokens = charge(lease, lead, members, rules[BASE_TOKENS])
    if scope then scope_charge(scope, tokens) end
    hand_over(lease, members, {
      reason, lease.high, scope and scope.in_flight - 1 or group.in_flight, group.items,
      call_ms, learned_ms, scope and scope.recent_calls or 0, scope and now - scope.recent_since or 0,
    })
    group.in_flight, group.cut_at = group.in_flight + 1, now
  end
  relist(key, group, flows)
  -- A full batch waits for nobody, so its age can be left out of date.
  if group.items > 0 and not is_full(group) then
    group.oldest = now
    for _, lane in ipairs(scan(key)) do
      group.oldest = min(group.oldest, tonumber(sub(lane[1], 50, 62)))
    end
  end
end
