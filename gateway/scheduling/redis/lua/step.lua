-- The end of the step script: apply a replica's operations, then cut every batch that may go.
--
-- Result: { ms until the caller should step again or -1, replicas at work or 0, header, blob, ... }
-- If the stored state makes no sense it is thrown away, and the result is { -2, 0 }. The origins
-- still have every request, and their next heartbeats find them missing.
local MOST_PASSES, MOST_CUTS, SWEEP_MS, NEVER = 16, 256, 100, 2 ^ 52

local function begin_afresh()
  call("UNLINK", unpack(KEYS))
  for i = 1, 3 do call("HSET", KEYS[i], "~", "") end
  for i = 4, #KEYS do call("ZADD", KEYS[i], i <= 5 and 0 or "inf", "~") end
  local function zeros() return { ["0"] = 0, ["1"] = 0, ["2"] = 0 } end
  return {
    call_at = 0, token_at = 0, call_ms = 0, token_ms = 0, in_flight = 0, general = 0, waiting = 0,
    floor = zeros(), passes = zeros(), ranked = zeros(),
    timer_at = NEVER, alarm_at = 0, swept_at = now, expires_at = 0,
  }
end

local function ring_timers()
  local names = call("ZRANGEBYSCORE", TIMERS, "-inf", now, "LIMIT", 0, 1000)
  bulk("ZREM", TIMERS, names)
  for _, name in ipairs(names) do
    local record = edit(name)
    if record and sub(name, 1, 1) == "g" then
      record.timer_at, changed[sub(name, 2)] = 0, true
    elseif record then
      record.blocked = false
      for priority in pairs(record.flows) do rank(priority .. sub(name, 2), true) end
    end
  end
end

local function open_priorities()
  if SLOTS > 0 and root.in_flight >= SLOTS then return 0 end
  return RESERVED > 0 and root.general >= SLOTS - RESERVED and 1 or #PRIORITIES
end

-- The first flow of this priority that has a due lane, and that lane's merge key.
local function front(priority)
  while root.ranked[priority] > 0 do
    local id = priority .. call("ZRANGE", READY[priority], 0, 0)[1]
    local flow, tenant = flow_of(id)
    assert(flow.ranked, "a flow is ranked twice")
    local head = call("ZRANGEBYLEX", HEADS, "(" .. id, "(" .. id .. "~", "LIMIT", 0, 1)[1]
    if not head then
      rank(id, false)
    elseif tenant.blocked or free_at(tenant) > now then
      tenant.blocked = true
      set_timer("t" .. sub(id, 2), free_at(tenant))
      rank(id, false)
    else
      local key = sub(head, 53)
      local group = edit("g" .. key)
      if group.open and is_due(key, group) then return { key, id } end
      call("ZREM", HEADS, head)
    end
  end
end

local function pick()
  local picked, chosen, starved
  for i = 1, open_priorities() do
    local priority = PRIORITIES[i]
    local found = front(priority)
    if found then
      local passed = root.passes[priority] >= MOST_PASSES
      if not picked or (passed and not starved) then
        picked, chosen, starved = found, priority, passed
      end
      root.passes[priority] = root.passes[priority] + 1
    end
  end
  if picked then root.passes[chosen] = 0 end
  return picked
end

-- One replica is enough to wake the queue. If that one dies, the others' heartbeats do it.
local function set_alarm()
  if root.timer_at < NEVER then
    root.timer_at = min(NEVER, tonumber(call("ZRANGE", TIMERS, 0, 0, "WITHSCORES")[2]) or NEVER)
  end
  local at = root.timer_at
  for i = 1, open_priorities() do
    if root.ranked[PRIORITIES[i]] > 0 then at = min(at, max(now, free_at(root))) end
  end
  local covered = root.alarm_by ~= ME and root.alarm_at > now and root.alarm_at <= at
  if at < NEVER and not covered then
    root.alarm_at, root.alarm_by, reply[1] = at, ME, max(1, math.ceil(at - now))
  elseif root.alarm_by == ME then
    root.alarm_at = 0
  end
end

local function step()
  root = call("EXISTS", unpack(KEYS)) == #KEYS and assert(read("root")) or begin_afresh()
  reprice(root, "call_at", root.call_ms, CALL_MS)
  reprice(root, "token_at", root.token_ms, TOKEN_MS)
  root.call_ms, root.token_ms = CALL_MS, TOKEN_MS
  call("ZADD", REPLICAS, now + REPLICA_MS, ME)
  for _, operation in ipairs(OPERATIONS) do operations[operation[1]](unpack(operation, 2, 7)) end
  store_submitted()
  if now - root.swept_at >= SWEEP_MS then sweep() end
  if root.timer_at <= now then ring_timers() end
  for key in pairs(changed) do open_if_due(key) end
  for _ = 1, MOST_CUTS do
    local picked = free_at(root) <= now and pick()
    if not picked then break end
    cut(picked[1], picked[2])
  end
  set_alarm()
  save()
end

-- A script that fails keeps its earlier writes, so nothing that it leaves can be trusted.
local ok, problem = pcall(step)
if ok then return reply end
problem = type(problem) == "table" and problem.err or problem
redis.log(redis.LOG_WARNING, "batchgate: state dropped: " .. tostring(problem))
call("UNLINK", unpack(KEYS))
return { -2, 0 }
