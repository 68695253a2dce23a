-- Reading a group's lanes from QUEUE, a page at a time. Nothing here writes.
--
-- From store.lua: QUEUE, READY, TENANT, call, min, now, read, root.
-- From layout.lua: member_flow.
-- From gcra.lua: free_at, has_quota.
-- From caps.lua: is_at_cap.

local PAGE = 32

-- Up to `count` members of QUEUE that start with `prefix` and sort after `after`.
local function page(prefix, after, count)
  return call("ZRANGEBYLEX", QUEUE, "(" .. after, "(" .. prefix .. "~", "LIMIT", 0, count)
end

local function lane_head(lane) return (unpack(page(lane, lane, 1))) end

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
  local lanes, counted, certain = {}, {}, 0
  for place, priority in ipairs({ lead_priority, unpack(PRIORITIES) }) do
    if place == 1 or priority ~= lead_priority then
      local tenants = call("ZRANGE", READY[priority], 0, 2 * size)
      for _, tenant in ipairs(tenants) do
        local prefix = key .. priority .. tenant
        local lane = page(prefix, prefix, 2)
        if #lane > 0 then
          lane.flow, lane.prefix, lane.more = priority .. tenant, prefix, #lane == 2
          lanes[#lanes + 1] = lane
          -- A quota may stop all but a tenant's first lane, or that one too. A cap puts it last.
          local record = read(TENANT .. tenant)
          local may_go = free_at(record) <= now and not is_at_cap(record)
          if may_go and not (counted[tenant] and has_quota(record)) then
            counted[tenant], certain = true, certain + 1
            if certain == size then return lanes end
          end
        end
      end
      -- A lower priority must not overtake the tenants that were not read.
      if #tenants > 2 * size then break end
    end
  end
  return scan(key)
end
