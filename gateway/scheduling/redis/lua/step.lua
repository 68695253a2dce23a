-- The end of the step script: apply a replica's operations, each { name, arguments... }, and then
-- flush every batch that may go. store.lua lists the keys and arguments.
--
-- Result: { ms until the caller should step again or 0, live replicas or 0, { header, blob, ... },
-- { { replica, header, blob }, ... } }: the caller's own messages, then those for it to forward.
-- Corrupt state is deleted, and the result starts with STATE_DROPPED. The origins still have every
-- request, and their next heartbeats find them missing. A step with a submit must not run twice.
--
-- From store.lua: GROUP, ME, bulk, call, changed, edit, limits, max, min, now, operations, read,
--   requested, result, root, save.
-- From layout.lua: split_name.
-- From gcra.lua: repriced, set_token_rate.
-- From flows.lua: rank.
-- From heads.lua: review.
-- From lease.lua: REPLICA_MS.
-- From flush.lua: flush.
-- From submit.lua: store_submitted.
-- From heartbeat.lua: sweep.
-- From pick.lua: NEVER, pick, schedule_wake.

local MAX_FLUSHES, SWEEP_MS = 256, 100

local function new_root()
  call("UNLINK", unpack(KEYS))
  for _, key in ipairs({ RECORDS, ENTRIES, PAYLOADS }) do call("HSET", key, "~", "") end
  for _, key in ipairs({ QUEUE, HEADS }) do call("ZADD", key, 0, "~") end
  for _, key in ipairs({ READY0, READY1, READY2, TIMERS, IDLE_CHECKS, LEASES, REPLICAS }) do
    call("ZADD", key, "inf", "~")
  end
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

local function step()
  root = call("EXISTS", unpack(KEYS)) == #KEYS and assert(read("root")) or new_root()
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
  store_submitted()
  if now - root.swept_at >= SWEEP_MS then sweep() end
  if root.timer_at <= now then fire_timers() end
  for key in pairs(changed) do
    local group = edit(GROUP .. key)
    if group and group.items > 0 and group.open < #PRIORITIES then review(key, group) end
  end
  for _ = 1, MAX_FLUSHES do
    local key, lead = pick()
    if not key then break end
    flush(key, lead)
  end
  schedule_wake()
  save()
end

-- A script that fails keeps its earlier writes, so nothing that it leaves can be relied on.
local ok, problem = pcall(step)
if ok then return { result.wake_ms, result.replicas, result.messages, result.forwards } end
problem = type(problem) == "table" and problem.err or problem
redis.log(redis.LOG_WARNING, "batchgate: state dropped: " .. tostring(problem))
call("UNLINK", unpack(KEYS))
return { STATE_DROPPED, 0, {}, {} }
