-- Renewing leases, and cleaning up after dead replicas and idle records. All of it is safe to
-- repeat.
--
-- From store.lua: ENTRIES, IDLE_CHECKS, LEASE, LEASES, ME, QUEUE, REPLICAS, alive, bulk, bulk_get,
--   call, idle_checks, now, operations, push_pair, put, read, result, root, send_to_inbox.
-- From layout.lua: origin_of, split_name.
-- From rules.lua: is_idle.
-- From lease.lua: LEASE_MS, REPLICA_MS, hold, is_alive.

-- renew({ { permit id, holds a slot?, high?, capped owner or "" }, ... }): extends this replica's
-- leases. A call that Redis does not know, because it began before a restart or during an outage,
-- counts from now on.
operations.renew = function(rows)
  for _, row in ipairs(rows) do
    local id, slot, high, owner = unpack(row)
    local renewed = call("ZADD", LEASES, "XX", "CH", now + LEASE_MS, id) == 1
    if not slot then
      -- It may have been released during an outage, without Redis's knowledge.
      operations.release(id, {})
    elseif not renewed and not read(LEASE .. id) then
      hold(id, {
        leader = ME, slot = true, high = high, scope = "", charges = {}, ids = "",
        owner = owner ~= "" and owner or nil,
      })
    end
  end
  -- Damage of these kinds raises no error elsewhere: it strands a request, or a slot.
  assert(call("ZCARD", QUEUE) == root.waiting + 1, "the queue does not match its count")
  assert(call("ZCARD", LEASES) > root.in_flight, "a slot is held without a lease")
  result.replicas = call("ZCOUNT", REPLICAS, now, now + 2 * REPLICA_MS)
end

-- check({ entry id, ... }): the caller gets { "lost", ids } for those that Redis does not know.
-- That goes through its inbox, behind any response that is already on its way.
operations.check = function(ids)
  local lost = {}
  for i, place in ipairs(bulk_get(ENTRIES, ids)) do
    if not place then lost[#lost + 1] = ids[i] end
  end
  if #lost > 0 then send_to_inbox(ME, { "lost", lost }, "") end
end

-- retire(replica id): it leads nothing more, and its waiting entries are dropped when flushed.
operations.retire = function(replica)
  call("ZREM", REPLICAS, replica)
  alive[replica] = false
end

-- Closes an expired lease, and reports its members to their origins as lost.
local function reap(id)
  local by_origin = {}
  for _, entry_id in ipairs(operations.close(id)) do
    local lost = by_origin[origin_of(entry_id)] or {}
    by_origin[origin_of(entry_id)], lost[#lost + 1] = lost, entry_id
  end
  for origin, lost in pairs(by_origin) do
    if is_alive(origin) then send_to_inbox(origin, { "lost", lost }, "") end
  end
end

-- The LIMITs keep one step short. The next sweep takes what is left.
local function sweep()
  root.swept_at = now
  call("ZREMRANGEBYSCORE", REPLICAS, "-inf", now)
  for _, id in ipairs(call("ZRANGEBYSCORE", LEASES, "-inf", now, "LIMIT", 0, 500)) do reap(id) end
  local forgotten = {}
  for _, name in ipairs(call("ZRANGEBYSCORE", IDLE_CHECKS, "-inf", now, "LIMIT", 0, 2000)) do
    local record, kind = read(name), split_name(name)
    if record and not is_idle(kind, record) then
      push_pair(idle_checks, now + IDLE_MS, name)
    else
      put(name, false)
      forgotten[#forgotten + 1] = name
    end
  end
  bulk("ZREM", IDLE_CHECKS, forgotten)
end
