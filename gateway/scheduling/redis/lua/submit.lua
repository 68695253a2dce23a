-- submit(batch key, Rules, Flow, { Submitted, ... }): queues entries of one lane. Their payloads
-- come next in BLOB.
--
-- A second run would count them twice, so it is never sent twice: after any doubt, a replica starts
-- again under a new id.
--
-- From store.lua: BLOB, ENTRIES, GROUP, HEADS, PAYLOADS, QUEUE, TENANT, blob_at, bulk, call,
--   changed, create, max, now, operations, push_pair, root, sub, writes.
-- From layout.lua: has_flag, head_of, new_member, tenant_of.
-- From gcra.lua: free_at, repriced.
-- From flows.lua: activate, edit_live, rank, set_timer, store_policy.
-- From lanes.lua: lane_head.
-- From heads.lua: is_open.

local function set_policy(tenant, policy)
  local request_ms, token_ms = policy[FLOW.request_ms], policy[FLOW.token_ms]
  local recapped = tenant.capped and (tenant.max_in_flight or 0) ~= policy[FLOW.max_in_flight]
  if tenant.request_ms ~= request_ms or tenant.token_ms ~= token_ms or recapped then
    tenant.call_at = repriced(tenant.call_at, tenant.request_ms, request_ms)
    tenant.token_at = repriced(tenant.token_at, tenant.token_ms, token_ms)
    if tenant.blocked or recapped then
      set_timer(TENANT .. tenant_of(policy[FLOW.id]), tenant.blocked and free_at(tenant) or now)
    end
  end
  store_policy(tenant, policy)
end

-- Lists the oldest of the new members of a lane, unless the lane has an older head.
local function list_head(lane, id, flow, member)
  local current = flow.waiting > 0 and lane_head(lane)
  if current and head_of(current) < head_of(member) then return end
  call("ZADD", HEADS, 0, head_of(member))
  if current then
    call("ZREM", HEADS, head_of(current))
  else
    flow.listed = flow.listed + 1
    rank(id)
  end
end

operations.submit = function(key, rules, policy, rows)
  local group = edit_live(GROUP, GROUP .. key) or create(GROUP .. key, {
    tuning = rules[RULES.tuning], items = 0, tokens = 0, urgent = 0, open = 0, in_flight = 0,
    active = 0, active_tokens = 0, generation = 0, stalls = 0, flushed_at = 0, ended_at = 0,
    expected = 0, return_until = 0, probe = rules[RULES.tuning][TUNING.probe], timer_at = 0,
    touched = now,
  })
  local id, flow, tenant = policy[FLOW.id], activate(policy)
  set_policy(tenant, policy)
  group.rules = rules
  if group.items == 0 then group.oldest = now end

  local lane, first, first_ms = key .. id, nil, math.huge
  for _, row in ipairs(rows) do
    local entry_id, arrival = row[SUBMITTED.id], now - row[SUBMITTED.age_ms]
    local items, tokens, flags = row[SUBMITTED.items], row[SUBMITTED.tokens], row[SUBMITTED.flags]
    local member = new_member(lane, arrival, entry_id, items, tokens, flags)
    push_pair(writes.queue, "0", member)
    push_pair(writes.entries, entry_id, member)
    local payload_end = blob_at + row[SUBMITTED.payload_bytes]
    if payload_end > blob_at then
      push_pair(writes.payloads, entry_id, sub(BLOB, blob_at, payload_end - 1))
      blob_at = payload_end
    end
    group.items, group.tokens = group.items + items, group.tokens + tokens
    if has_flag(flags, URGENT) then group.urgent = group.urgent + 1 end
    -- Members sort by whole milliseconds, and then in the order of these rows.
    if arrival - arrival % 1 < first_ms then first, first_ms = member, arrival - arrival % 1 end
    if arrival < group.oldest then group.oldest = arrival end
  end
  if is_open(group, id) then list_head(lane, id, flow, first) end
  if group.open < #PRIORITIES then changed[key] = true end
  group.expected = max(0, group.expected - #rows)
  flow.waiting, root.waiting = flow.waiting + #rows, root.waiting + #rows
end

-- Submits come last among a step's operations, so no other operation misses these entries.
local function store_submitted()
  bulk("ZADD", QUEUE, writes.queue)
  bulk("HSET", ENTRIES, writes.entries)
  bulk("HSET", PAYLOADS, writes.payloads)
end
