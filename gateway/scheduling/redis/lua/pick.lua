-- Which flow leads the next batch, and when to look again. The order is strict priority, with a
-- minimum share for the lower ones, and then lowest virtual time, as in local/queue.py.
--
-- pick() returns a batch key and a flow id, or nothing. Each run counts the priorities that it
-- skips, so its result must be flushed.
--
-- From store.lua: CAP, GROUP, HEADS, ME, READY, TENANT, TIMERS, call, edit, limits, max, min, now,
--   result, root.
-- From layout.lua: head_key, priority_of, tenant_of.
-- From gcra.lua: free_at, high_allowance.
-- From flows.lua: flow_of, rank, set_timer.
-- From caps.lua: is_at_cap.
-- From heads.lua: is_open, review.

local NEVER = 2 ^ 52

-- When the upstream's limits let this priority make a call, as in local/capacity.py.
local function capacity_at(priority)
  local slots, reserved = limits[LIMITS.slots], limits[LIMITS.reserved]
  if slots > 0 and root.in_flight >= slots then return NEVER end
  if priority ~= HIGH and reserved > 0 and root.unreserved >= slots - reserved then return NEVER end
  local at = max(now, root.call_at)
  if priority == HIGH and high_allowance(root, at) > 0 then return at end
  return max(at, root.token_at)
end

-- The batch key and id of the first flow of this priority that has a due lane.
local function front(priority)
  while root.ranked[priority] > 0 do
    local id = priority .. unpack(call("ZRANGE", READY[priority], 0, 0))
    local flow, tenant = flow_of(id)
    assert(flow.ranked, "a flow is ranked twice")
    if tenant.blocked or free_at(tenant) > now then
      tenant.blocked = true
      set_timer(TENANT .. tenant_of(id), free_at(tenant))
      rank(id)
    elseif is_at_cap(tenant) then
      tenant.capped, edit(CAP .. tenant.owner).waiting[tenant_of(id)] = true, true
      rank(id)
    else
      local head = unpack(call("ZRANGEBYLEX", HEADS, "(" .. id, "(" .. id .. "~", "LIMIT", 0, 1))
      local key = head_key(head)
      local group = edit(GROUP .. key)
      assert(is_open(group, id), "a closed group is listed")
      review(key, group)
      if is_open(group, id) then return key, id end
      assert(not call("ZSCORE", HEADS, head), "a listed lane is gone")
    end
  end
end

-- The front of the highest priority, unless another has been skipped too often.
local function pick()
  local key, lead, starved
  for _, priority in ipairs(PRIORITIES) do
    local front_key, front_id
    if root.ranked[priority] > 0 and capacity_at(priority) <= now then
      front_key, front_id = front(priority)
    end
    if front_key then
      local overdue = root.skips[priority] >= MAX_SKIPS
      if not key or (overdue and not starved) then
        key, lead, starved = front_key, front_id, overdue
      end
      root.skips[priority] = root.skips[priority] + 1
    end
  end
  if key then root.skips[priority_of(lead)] = 0 end
  return key, lead
end

-- One replica is enough to wake the queue. If that one dies, the others' heartbeats do it.
local function schedule_wake()
  if root.timer_at < NEVER then
    local _, score = unpack(call("ZRANGE", TIMERS, 0, 0, "WITHSCORES"))
    root.timer_at = min(NEVER, tonumber(score) or NEVER)
  end
  local at = root.timer_at
  for _, priority in ipairs(PRIORITIES) do
    if root.ranked[priority] > 0 then at = min(at, capacity_at(priority)) end
  end
  local covered = root.wake_by ~= ME and root.wake_at > now and root.wake_at <= at
  if at < NEVER and not covered then
    root.wake_at, root.wake_by, result.wake_ms = at, ME, max(1, math.ceil(at - now))
  elseif root.wake_by == ME then
    root.wake_at = 0
  end
end
