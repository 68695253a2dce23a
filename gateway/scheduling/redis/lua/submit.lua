-- submit(batch key, Rules, Flow, { Submitted, ... }): queues entries of one lane. Their payloads
-- come next in BLOB.
--
-- A second run would count them twice, so it is never sent twice: after any doubt, a replica starts
-- again under a new id.
--
-- From store.lua: BLOB, GROUP, TENANT, bulk, call, changed, create, edit, max, min, now,
--   operations, push_pair, root, sub.
-- From layout.lua: has_flag, head_of, new_member, tenant_of.
-- From gcra.lua: free_at, repriced.
-- From flows.lua: activate, rank, set_timer.

local blob_at = 1
-- Arguments for one write to each key, after the step's last submit.
local writes = { queue = {}, entries = {}, payloads = {} }

local function set_policy(tenant, policy)
  local request_ms, token_ms = policy[FLOW.request_ms], policy[FLOW.token_ms]
  if tenant.request_ms ~= request_ms or tenant.token_ms ~= token_ms then
    tenant.call_at = repriced(tenant.call_at, tenant.request_ms, request_ms)
    tenant.token_at = repriced(tenant.token_at, tenant.token_ms, token_ms)
    if tenant.blocked then set_timer(TENANT .. tenant_of(policy[FLOW.id]), free_at(tenant)) end
  end
  tenant.weight, tenant.request_ms, tenant.token_ms = policy[FLOW.weight], request_ms, token_ms
end

operations.submit = function(key, rules, policy, rows)
  local group = edit(GROUP .. key) or create(GROUP .. key, {
    tuning = rules[RULES.tuning], items = 0, tokens = 0, urgent = 0, in_flight = 0,
    flushed_at = 0, expected = 0, return_until = 0, timer_at = 0, touched = now,
  })
  local id, flow, tenant = policy[FLOW.id], activate(policy)
  set_policy(tenant, policy)
  group.rules = rules
  if group.items == 0 then group.oldest = now end

  local lane, first, first_arrival = key .. id, nil, math.huge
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
    if arrival < first_arrival then first, first_arrival = member, arrival end
  end
  group.oldest, group.expected = min(group.oldest, first_arrival), max(0, group.expected - #rows)
  if group.open then
    call("ZADD", HEADS, 0, head_of(first))
  else
    changed[key] = true
  end
  flow.waiting, root.waiting = flow.waiting + #rows, root.waiting + #rows
  if group.open then rank(id, true) end
end

-- Submits come last among a step's operations, so no other operation misses these entries.
local function store_submitted()
  bulk("ZADD", QUEUE, writes.queue)
  bulk("HSET", ENTRIES, writes.entries)
  bulk("HSET", PAYLOADS, writes.payloads)
end
