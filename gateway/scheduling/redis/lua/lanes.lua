-- Lanes, and the lists of those that may be due. queue.py explains open and closed groups.
--
-- A member of QUEUE is: merge key (32), flow (17), arrival (13), entry id (22), then SIZES.
-- Every member of HEADS is a waiting entry, and includes the head of each lane of an open group.
local SIZES, URGENT, LEAVING, PAGE = ">I4I4B", 1, 2, 32

local function parse(member)
  local items, tokens, flags = struct.unpack(SIZES, member, 85)
  local id = sub(member, 63, 84)
  return { member = member, id = id, items = items, tokens = tokens, flags = flags }
end

local function head_of(member) return sub(member, 33, 84) .. sub(member, 1, 32) end

local function page(prefix, after, count)
  return call("ZRANGEBYLEX", QUEUE, "(" .. after, "(" .. prefix .. "~", "LIMIT", 0, count)
end

-- The group's lanes, each with its first few members. `more` says that it may have others.
local function scan(key)
  local lanes, lane, after = {}, nil, key
  repeat
    local members = page(key, after, PAGE)
    for i = 1, #members do
      local flow = sub(members[i], 33, 49)
      if not lane or lane.flow ~= flow then
        lane = { flow = flow, prefix = key .. flow }
        lanes[#lanes + 1] = lane
      end
      lane[#lane + 1] = members[i]
    end
    if #members == PAGE then lane.more, after = true, lane.prefix .. "~" end
  until #members < PAGE
  return lanes
end

-- Enough of an open group's lanes to fill a batch of `most`, without reading every tenant's.
local function leading_lanes(key, group, first, most)
  if min(group.items, root.ranked["0"] + root.ranked["1"] + root.ranked["2"]) <= 2 * most then
    return scan(key)
  end
  local lanes = {}
  for place, priority in ipairs({ first, unpack(PRIORITIES) }) do
    if place == 1 or priority ~= first then
      local tenants = call("ZRANGE", READY[priority], 0, 2 * most)
      for _, tenant in ipairs(tenants) do
        local prefix = key .. priority .. tenant
        local lane = page(prefix, prefix, 2)
        if lane[1] then
          lane.flow, lane.prefix, lane.more = priority .. tenant, prefix, #lane == 2
          lanes[#lanes + 1] = lane
          if #lanes == most then return lanes end
        end
      end
      -- A lower priority must not pass the tenants that were not looked at.
      if #tenants > 2 * most then break end
    end
  end
  return scan(key)
end

local function flow_of(id)
  local tenant = edit("t" .. sub(id, 2))
  return tenant.flows[sub(id, 1, 1)], tenant
end

local function level(id, flow)
  flow.served = max(flow.served, root.floor[sub(id, 1, 1)] + flow.pending)
end

local function rank(id, listed)
  local flow, tenant = flow_of(id)
  local priority = sub(id, 1, 1)
  if listed and flow.waiting > 0 and not tenant.blocked then
    if not flow.ranked then
      level(id, flow)
      flow.ranked, root.ranked[priority] = true, root.ranked[priority] + 1
    end
    call("ZADD", READY[priority], flow.served, sub(id, 2))
  elseif flow.ranked then
    flow.ranked, root.ranked[priority] = false, root.ranked[priority] - 1
    call("ZREM", READY[priority], sub(id, 2))
  end
end

local function set_timer(name, at)
  call("ZADD", TIMERS, at, name)
  root.timer_at = min(root.timer_at, at)
end

-- If it is not due, it is closed until it may be.
local function is_due(key, group)
  local at, scope = due_at(group), group.rules[SCOPE] ~= "" and read("s" .. group.rules[SCOPE])
  if scope then at = max(at, scope.call_at, min(scope.token_at, now + RECHECK_MS)) end
  if at <= now then return true end
  group.open = false
  if group.timer_at ~= at then set_timer("g" .. key, at) end
  group.timer_at = at
  return false
end

local function open_if_due(key)
  local group = edit("g" .. key)
  if not group or group.items == 0 or group.open or not is_due(key, group) then return end
  group.open = true
  local heads = {}
  for i, lane in ipairs(scan(key)) do
    heads[2 * i - 1], heads[2 * i] = 0, head_of(lane[1])
    rank(lane.flow, true)
  end
  bulk("ZADD", HEADS, heads)
end

-- Removes entries of one group from the queue, and returns their flows as a set.
local function take(key, group, entries)
  local members, heads, flows = {}, {}, {}
  for i, entry in ipairs(entries) do
    local id = sub(entry.member, 33, 49)
    local flow = flows[id] or flow_of(id)
    flows[id], entry.flow, members[i], heads[i] = flow, id, entry.member, head_of(entry.member)
    flow.waiting = flow.waiting - 1
    group.items, group.tokens = group.items - entry.items, group.tokens - entry.tokens
    group.urgent = group.urgent - entry.flags % 2
  end
  bulk("ZREM", QUEUE, members)
  bulk("ZREM", HEADS, heads)
  root.waiting, group.touched = root.waiting - #entries, now
  if group.items == 0 then
    if group.timer_at > 0 then call("ZREM", TIMERS, "g" .. key) end
    group.open, group.owes_turn, group.timer_at = false, false, 0
  end
  return flows
end

-- After `take`: lists the new heads of these flows' lanes.
local function relist(key, group, flows)
  for id, flow in pairs(flows) do
    local head = group.open and flow.waiting > 0 and page(key .. id, key .. id, 1)[1]
    if head then call("ZADD", HEADS, 0, head_of(head)) end
    edit("t" .. sub(id, 2)).touched = now
    rank(id, head or flow.ranked)
  end
end
