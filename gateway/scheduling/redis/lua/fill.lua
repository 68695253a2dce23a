-- Choosing a batch's members from the lanes of one group, as local/fill.py does.
--
-- choose(group, lanes, lead flow id, only high?, max tokens) returns parsed entries. It leaves them
-- in the queue, and changes nothing but `group.reordered`.
--
-- From store.lua: TENANT, max, min, now, read.
-- From layout.lua: has_flag, parse, priority_of, tenant_of.
-- From gcra.lua: free_at, has_quota, spend_quota.
-- From flush_rule.lua: max_padding.
-- From caps.lua: is_at_cap.
-- From lanes.lua: page.

local function next_member(lane)
  local at = lane.at + 1
  if at > #lane and lane.more then
    local members = page(lane.prefix, lane[#lane], 2 * #lane)
    lane.more = #members == 2 * #lane
    for i = 1, #members do lane[at + i - 1] = members[i] end
  end
  lane.at = at
  return lane[at]
end

-- Lanes are sorted with the next to be served last.
local function goes_after(a, b)
  if a.rank ~= b.rank then return a.rank > b.rank end
  if a.virtual_time ~= b.virtual_time then return a.virtual_time > b.virtual_time end
  return a.flow > b.flow
end

local function insert(lanes, lane)
  local low, high = 1, #lanes + 1
  while low < high do
    local middle = math.floor((low + high) / 2)
    if goes_after(lanes[middle], lane) then low = middle + 1 else high = middle end
  end
  table.insert(lanes, low, lane)
end

-- A batch that is being filled, and the most that it may hold. With no group, padding is free.
local function new_batch(items, tokens, group)
  return {
    items = 0, tokens = 0, longest = 0, max_items = items, max_tokens = tokens, group = group,
  }
end

-- Adds the entry if it fits or is the first. Once one has not fitted, the batch is finished.
local function add(batch, entry)
  local items, tokens = batch.items + entry.items, batch.tokens + entry.tokens
  local longest = max(batch.longest, entry.tokens / entry.items)
  local padding = items * longest - tokens
  local is_over = items > batch.max_items or tokens > batch.max_tokens
    or (padding > 0 and batch.group and padding > max_padding(batch.group, #batch))
  if is_over and #batch > 0 then return false end
  batch[#batch + 1], batch.items, batch.tokens, batch.longest = entry, items, tokens, longest
  return true
end

-- The lead's oldest request, then the others by priority and virtual time, within their quotas.
local function fair_order(all_lanes, lead, only_high, batch)
  local lanes, lane, clocks = {}, nil, {}
  for _, other in ipairs(all_lanes) do
    local priority, tenant = priority_of(other.flow), read(TENANT .. tenant_of(other.flow))
    other.at, other.tenant, other.virtual_time = 0, tenant, tenant.flows[priority].virtual_time
    -- The lead's priority comes first: that is how a starved priority gets its share.
    other.rank = priority == priority_of(lead) and -1 or tonumber(priority)
    -- Tenants at their `max_in_flight` count as a priority below all others.
    if is_at_cap(tenant) then other.rank = other.rank + #PRIORITIES + 1 end
    if other.flow == lead then
      lane = other
    elseif not only_high or (priority == HIGH and not is_at_cap(tenant)) then
      lanes[#lanes + 1] = other
    end
  end
  table.sort(lanes, goes_after)
  assert(lane, "a listed lane is gone")
  while lane do
    local tenant, member = lane.tenant, next_member(lane)
    local entry = member and parse(member, lane.flow, lane.at > 1)
    if entry and has_quota(tenant) then
      clocks[tenant] = clocks[tenant] or { call_at = tenant.call_at, token_at = tenant.token_at }
      if free_at(clocks[tenant]) > now then
        entry = nil
      else
        spend_quota(tenant, clocks[tenant], entry.tokens)
      end
    end
    if entry then
      if not add(batch, entry) then break end
      lane.virtual_time = lane.virtual_time + entry.tokens / tenant.weight
      if #lanes > 0 then
        insert(lanes, lane)
        lane = table.remove(lanes)
      end
    else
      lane = table.remove(lanes)
    end
  end
  return batch
end

-- As many as fit, from `first` on, and at least one.
local function fitting(entries, first, batch)
  for i = first, #entries do
    if not add(batch, entries[i]) then break end
  end
  return batch
end

-- Of the next two batches, the short or the long requests: whichever include the first.
-- Nil if that gains nothing, or would delay anyone by more than one batch.
local function by_length(window, priority, items, tokens, group)
  local ordered, shortest, longest = {}, math.huge, 0
  for i, entry in ipairs(window) do
    if has_flag(entry.flags, URGENT) or priority_of(entry.flow) ~= priority then return nil end
    ordered[i], entry.place, entry.length = entry, i, entry.tokens / entry.items
    shortest, longest = min(shortest, entry.length), max(longest, entry.length)
  end
  if longest < LENGTH_SPREAD * shortest then return nil end
  table.sort(ordered, function(a, b)
    return a.length < b.length or (a.length == b.length and a.place < b.place)
  end)
  local short = fitting(ordered, 1, new_batch(items, tokens, group))
  local long = fitting(ordered, #short + 1, new_batch(items, tokens, group))
  if #long == 0 or #short + #long < #ordered then return nil end
  for _, entry in ipairs(short) do
    if entry.place == 1 then return short end
  end
  return long
end

local function choose(group, lanes, lead, only_high, tokens)
  local items, in_order = group.rules[RULES.max_items], group.reordered
  local has_backlog = group.items > items or group.tokens > tokens
  group.reordered = false
  if not group.rules[RULES.by_length] or in_order or not has_backlog then
    return fair_order(lanes, lead, only_high, new_batch(items, tokens, group))
  end
  local window = fair_order(lanes, lead, only_high, new_batch(2 * items, 2 * tokens))
  local similar = by_length(window, priority_of(lead), items, tokens, group)
  group.reordered = similar ~= nil
  return similar or fitting(window, 1, new_batch(items, tokens, group))
end
