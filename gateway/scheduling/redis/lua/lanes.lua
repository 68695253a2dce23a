-- Reading lanes, listing those that are due, and taking entries out of them.
--
-- A group that is due is open, and the head of each of its lanes is listed in HEADS. A group that
-- is not due is closed, with a timer. local/queue.py describes the same structure.
-- Functions for later files only. `take` must not be repeated; the others may be.
--
-- From store.lua: GROUP, READY, SCOPE, TENANT, bulk, call, edit, max, min, now, push_pair, read,
--   root.
-- From layout.lua: head_of, member_flow, tenant_of.
-- From rules.lua: due_at.
-- From flows.lua: flow_of, rank, set_timer.

local PAGE = 32

-- Up to `count` members of QUEUE that start with `prefix` and sort after `after`.
local function page(prefix, after, count)
  return call("ZRANGEBYLEX", QUEUE, "(" .. after, "(" .. prefix .. "~", "LIMIT", 0, count)
end

-- The group's lanes, each a list of its first few members. `more` says that it may have others.
local function scan(key)
  local lanes, lane, after = {}, nil, key
  repeat
    local members = page(key, after, PAGE)
    for i = 1, #members do
      local flow = member_flow(members[i])
      if not lane or lane.flow ~= flow then
        lane = { flow = flow, prefix = key .. flow, head = members[i] }
        lanes[#lanes + 1] = lane
      end
      lane[#lane + 1] = members[i]
    end
    if #members == PAGE then lane.more, after = true, lane.prefix .. "~" end
  until #members < PAGE
  return lanes
end

-- Enough of an open group's lanes to fill a batch of `size`, without reading every tenant's.
local function leading_lanes(key, group, lead_priority, size)
  local ranked = 0
  for _, count in pairs(root.ranked) do ranked = ranked + count end
  if min(group.items, ranked) <= 2 * size then return scan(key) end
  local lanes = {}
  for place, priority in ipairs({ lead_priority, unpack(PRIORITIES) }) do
    if place == 1 or priority ~= lead_priority then
      local tenants = call("ZRANGE", READY[priority], 0, 2 * size)
      for _, tenant in ipairs(tenants) do
        local prefix = key .. priority .. tenant
        local lane = page(prefix, prefix, 2)
        if #lane > 0 then
          lane.flow, lane.prefix, lane.more = priority .. tenant, prefix, #lane == 2
          lanes[#lanes + 1] = lane
          if #lanes == size then return lanes end
        end
      end
      -- A lower priority must not overtake the tenants that were not read.
      if #tenants > 2 * size then break end
    end
  end
  return scan(key)
end

-- If it is not due, it is closed until it may be.
local function is_due(key, group)
  local scope_id = group.rules[RULES.scope]
  local at, scope = due_at(group), scope_id ~= "" and read(SCOPE .. scope_id)
  if scope then at = max(at, scope.call_at, min(scope.token_at, now + RECHECK_MS)) end
  if at <= now then return true end
  group.open = false
  if group.timer_at ~= at then set_timer(GROUP .. key, at) end
  group.timer_at = at
  return false
end

local function open_if_due(key)
  local group = edit(GROUP .. key)
  if not group or group.items == 0 or group.open or not is_due(key, group) then return end
  group.open = true
  local heads = {}
  for _, lane in ipairs(scan(key)) do
    push_pair(heads, 0, head_of(lane.head))
    rank(lane.flow, true)
  end
  bulk("ZADD", HEADS, heads)
end

-- Removes entries of one group from the queue. Returns their flows by id, for `relist`.
local function take(key, group, entries)
  local members, heads, flows = {}, {}, {}
  for i, entry in ipairs(entries) do
    local flow = flows[entry.flow] or flow_of(entry.flow)
    flows[entry.flow], members[i], heads[i] = flow, entry.member, head_of(entry.member)
    flow.waiting = flow.waiting - 1
    group.items, group.tokens = group.items - entry.items, group.tokens - entry.tokens
    if entry.urgent then group.urgent = group.urgent - 1 end
  end
  bulk("ZREM", QUEUE, members)
  bulk("ZREM", HEADS, heads)
  root.waiting, group.touched = root.waiting - #entries, now
  if group.items == 0 then
    if group.timer_at > 0 then call("ZREM", TIMERS, GROUP .. key) end
    group.open, group.reordered, group.timer_at = false, false, 0
  end
  return flows
end

-- After `take`: lists the new heads of these flows' lanes.
local function relist(key, group, flows)
  for id, flow in pairs(flows) do
    local head = group.open and flow.waiting > 0 and unpack(page(key .. id, key .. id, 1))
    if head then call("ZADD", HEADS, 0, head_of(head)) end
    edit(TENANT .. tenant_of(id)).touched = now
    rank(id, head or flow.ranked)
  end
end
