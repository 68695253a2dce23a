-- submit(merge key, rules, flow, { entry id, age, items, tokens, flags, payload length, ... })
-- Queues requests of one lane. Their payloads are next in ARGV[3].
-- Never sent twice: after any doubt a replica starts afresh under a new id.
local blob_at = 1
local queued, recorded, carried = {}, {}, {}

operations.submit = function(key, rules, terms, rows)
  local group = edit("g" .. key) or create("g" .. key, {
    tuning = rules[TUNING], items = 0, tokens = 0, urgent = 0, in_flight = 0,
    cut_at = 0, expected = 0, regroup_until = 0, timer_at = 0, touched = now,
  })
  local id = terms[1]
  local name, priority = "t" .. sub(id, 2), sub(id, 1, 1)
  local tenant = edit(name)
    or create(name, { flows = {}, call_at = 0, token_at = 0, touched = now })
  local flow = tenant.flows[priority] or { served = 0, pending = 0, waiting = 0, in_flight = 0 }
  group.rules, tenant.flows[priority] = rules, flow
  if tenant.weight and (tenant.request_ms ~= terms[3] or tenant.token_ms ~= terms[4]) then
    reprice(tenant, "call_at", tenant.request_ms, terms[3])
    reprice(tenant, "token_at", tenant.token_ms, terms[4])
    if tenant.blocked then set_timer(name, free_at(tenant)) end
  end
  tenant.weight, tenant.request_ms, tenant.token_ms = terms[2], terms[3], terms[4]
  if flow.waiting == 0 then level(id, flow) end
  if group.items == 0 then group.oldest = now end

  local lane, count, first, eldest = key .. id, #rows / 6, nil, nil
  for i = 1, #rows, 6 do
    local entry, arrival = rows[i], now - rows[i + 1]
    local items, tokens, flags = rows[i + 2], rows[i + 3], rows[i + 4]
    local member = lane .. string.format("%013d", arrival) .. entry
      .. struct.pack(SIZES, items, tokens, flags)
    local n = #queued
    queued[n + 1], queued[n + 2], recorded[n + 1], recorded[n + 2] = "0", member, entry, member
    if rows[i + 5] > 0 then
      n = #carried
      carried[n + 1], carried[n + 2] = entry, sub(BLOB, blob_at, blob_at + rows[i + 5] - 1)
      blob_at = blob_at + rows[i + 5]
    end
    group.items, group.tokens = group.items + items, group.tokens + tokens
    group.urgent = group.urgent + flags % 2
    if arrival < group.oldest then group.oldest = arrival end
    if not first or rows[i + 1] > eldest then first, eldest = member, rows[i + 1] end
  end
  flow.waiting, root.waiting = flow.waiting + count, root.waiting + count
  group.expected = max(0, group.expected - count)
  if group.open then
    call("ZADD", HEADS, 0, head_of(first))
    rank(id, true)
  else
    changed[key] = true
  end
end

-- Submits come last in a step, so nothing reads the queue before this.
local function store_submitted()
  bulk("ZADD", QUEUE, queued)
  bulk("HSET", ENTRIES, recorded)
  bulk("HSET", PAYLOADS, carried)
end
