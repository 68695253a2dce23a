-- Listing the lanes that are due, and taking entries out of lanes.
--
-- A group is open for the priorities for which it is due: `open` counts them, from the top. HEADS
-- holds exactly the head of each lane of those priorities. local/queue.py has the same structure.
-- `review` is safe to repeat. `take` and then `relist` are called once for each removal.
--
-- From store.lua: GROUP, HEADS, QUEUE, SCOPE, TENANT, TIMERS, bulk, call, edit, max, min, now,
--   push_pair, read, root.
-- From layout.lua: has_flag, head_of, priority_of, tenant_of.
-- From gcra.lua: high_allowance.
-- From flush_rule.lua: due_at.
-- From flows.lua: flow_of, rank, set_timer.
-- From lanes.lua: lane_head, scan.

local function is_open(group, flow_id) return tonumber(priority_of(flow_id)) < group.open end

local function set_open(key, group, opened)
  local before, listed, unlisted = group.open, {}, {}
  group.open = opened
  for _, lane in ipairs(scan(key)) do
    local was_open = tonumber(priority_of(lane.flow)) < before
    if was_open ~= is_open(group, lane.flow) then
      local flow, head = flow_of(lane.flow), head_of(lane.head)
      if was_open then unlisted[#unlisted + 1] = head else push_pair(listed, 0, head) end
      flow.listed = flow.listed + (was_open and -1 or 1)
      rank(lane.flow)
    end
  end
  bulk("ZADD", HEADS, listed)
  bulk("ZREM", HEADS, unlisted)
end

-- When its flush rule and its scope let a batch go: for every priority, and for high priority.
local function opens_at(group)
  local scope_id, at = group.rules[RULES.scope], due_at(group)
  local scope = scope_id ~= "" and read(SCOPE .. scope_id)
  if not scope then return at, at end
  local high_at = max(at, scope.call_at)
  at = max(high_at, min(scope.token_at, now + RECHECK_MS))
  return at, high_allowance(scope, now) == 0 and at or high_at
end

-- Opens it for the priorities for which it is due, and sets a timer for the others.
local function review(key, group)
  local opened, at, high_at = #PRIORITIES, opens_at(group)
  if at > now then
    if high_at <= now then opened = 1 else opened, at = 0, high_at end
    if group.timer_at ~= at then set_timer(GROUP .. key, at) end
    group.timer_at = at
  end
  if opened ~= group.open then set_open(key, group, opened) end
end

-- Removes entries of one group from the queue. Returns their flows by id, for `relist`.
local function take(key, group, entries)
  local members, heads, flows = {}, {}, {}
  for _, entry in ipairs(entries) do
    local flow = flows[entry.flow] or flow_of(entry.flow)
    flows[entry.flow] = flow
    if not entry.unstored then
      members[#members + 1] = entry.member
      if not entry.behind then heads[#heads + 1] = head_of(entry.member) end
    end
    flow.waiting = flow.waiting - 1
    group.items, group.tokens = group.items - entry.items, group.tokens - entry.tokens
    if group.urgent > 0 and has_flag(entry.flags, URGENT) then group.urgent = group.urgent - 1 end
  end
  bulk("ZREM", QUEUE, members)
  bulk("ZREM", HEADS, heads)
  root.waiting, group.touched = root.waiting - #entries, now
  return flows
end

-- After `take`: lists the new heads of these flows' lanes.
local function relist(key, group, flows)
  for id, flow in pairs(flows) do
    if is_open(group, id) then
      local head = group.items > 0 and flow.waiting > 0 and lane_head(key .. id)
      if head then call("ZADD", HEADS, 0, head_of(head)) else flow.listed = flow.listed - 1 end
    end
    edit(TENANT .. tenant_of(id)).touched = now
    rank(id)
  end
  if group.items == 0 then
    if group.timer_at > 0 then call("ZREM", TIMERS, GROUP .. key) end
    group.open, group.reordered, group.timer_at = 0, false, 0
  end
end
