-- The end of the step script: apply a replica's operations, each { name, arguments... }, and then
-- flush every batch that may go. store.lua lists the keys and arguments.
--
-- Result: { ms until the caller should step again or 0, live replicas or 0, { header, blob, ... },
-- { { replica, header, blob }, ... } }: the caller's own messages, then those for it to forward.
-- Corrupt state is deleted, and the result starts with STATE_DROPPED. The origins still have every
-- request, and their next heartbeats find them missing. A step with a submit must not run twice.
--
-- From store.lua: ENTRIES, GROUP, HEADS, IDLE_CHECKS, LEASES, ME, PAYLOADS, QUEUE, READY, RECORDS,
--   REPLICAS, TIMERS, begin, bulk, call, changed, edit, keys, limits, max, min, now, operations,
--   read, requested, result, root, save, writes.
-- From layout.lua: member_flow, member_key, parse, priority_of, split_name.
-- From gcra.lua: free_at, repriced, set_token_rate.
-- From flows.lua: catch_up, flow_of, rank.
-- From caps.lua: is_at_cap.
-- From heads.lua: opens_at, review.
-- From lease.lua: REPLICA_MS.
-- From flush.lua: flush.
-- From submit.lua: store_submitted.
-- From heartbeat.lua: sweep.
-- From pick.lua: NEVER, capacity_at, pick, schedule_wake.

local MAX_FLUSHES, SWEEP_MS = 256, 100

local function new_root()
  call("UNLINK", unpack(keys))
  for _, key in ipairs({ RECORDS, ENTRIES, PAYLOADS }) do call("HSET", key, "~", "") end
  for _, key in ipairs({ QUEUE, HEADS }) do call("ZADD", key, 0, "~") end
  for _, key in ipairs({ TIMERS, IDLE_CHECKS, LEASES, REPLICAS }) do
    call("ZADD", key, "inf", "~")
  end
  for _, key in pairs(READY) do call("ZADD", key, "inf", "~") end
  local function zeros() return { ["0"] = 0, ["1"] = 0, ["2"] = 0 } end
  return {
    call_at = 0, token_at = 0, lower_at = 0, call_ms = 0, token_ms = 0, in_flight = 0,
    unreserved = 0, waiting = 0, virtual_clock = zeros(), skips = zeros(), ranked = zeros(),
    timer_at = NEVER, wake_at = 0, swept_at = now, expires_at = 0,
  }
end

local function fire_timers()
  local names = call("ZRANGEBYSCORE", TIMERS, "-inf", now, "LIMIT", 0, 1000)
  bulk("ZREM", TIMERS, names)
  for _, name in ipairs(names) do
    local record, kind, id = edit(name), split_name(name)
    if record and kind == GROUP then
      record.timer_at, changed[id] = 0, true
    elseif record then
      record.blocked, record.capped = nil, nil
      for priority in pairs(record.flows) do rank(priority .. id) end
    end
  end
end

-- The short path of a quiet upstream. If the only entry was just submitted and `pick` would choose
-- it now, it goes without being stored, listed and ranked first. Returns whether it went.
local function flush_lone()
  local _, member = unpack(writes.queue, 1, 2)
  if root.waiting ~= 1 or not member then return false end
  local key, id = member_key(member), member_flow(member)
  local flow, tenant = flow_of(id)
  if tenant.blocked or tenant.capped or is_at_cap(tenant) then return false end
  local at = max(free_at(tenant), capacity_at(priority_of(id)), (opens_at(read(GROUP .. key))))
  if at > now then return false end
  local entry = parse(member, id)
  entry.unstored, root.skips[priority_of(id)] = true, 0
  catch_up(id, flow)
  flush(key, id, entry)
  return true
end

local function flush_due()
  for key in pairs(changed) do
    local group = edit(GROUP .. key)
    if group and group.items > 0 and group.open < #PRIORITIES then review(key, group) end
  end
  for _ = 1, MAX_FLUSHES do
    local key, lead = pick()
    if not key then break end
    flush(key, lead)
  end
end

local function step()
  root = call("EXISTS", unpack(keys)) == #keys and assert(read("root")) or new_root()
  -- One slot is always open to every priority.
  limits[LIMITS.reserved] = min(limits[LIMITS.reserved], max(0, limits[LIMITS.slots] - 1))
  root.call_at = repriced(root.call_at, root.call_ms, limits[LIMITS.call_ms])
  root.call_ms = limits[LIMITS.call_ms]
  set_token_rate(root, limits[LIMITS.token_ms])
  call("ZADD", REPLICAS, now + REPLICA_MS, ME)
  for _, operation in ipairs(requested) do
    local name = table.remove(operation, 1)
    operations[name](unpack(operation))
  end
  if now - root.swept_at >= SWEEP_MS then sweep() end
  if root.timer_at <= now then fire_timers() end
  if not flush_lone() then
    store_submitted()
    flush_due()
  end
  schedule_wake()
  save()
end

return function(step_keys, arguments)
  begin(step_keys, arguments)
  -- A script that fails keeps its earlier writes, so nothing that it leaves can be relied on.
  local ok, problem = pcall(step)
  if ok then return { result.wake_ms, result.replicas, result.messages, result.forwards } end
  problem = type(problem) == "table" and problem.err or problem
  redis.log(redis.LOG_WARNING, "batchgate: state dropped: " .. tostring(problem))
  call("UNLINK", unpack(keys))
  return { STATE_DROPPED, 0, {}, {} }
end
