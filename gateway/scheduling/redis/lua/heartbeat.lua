-- Staying alive, and clearing up after those who did not. All of it is safe to repeat.

-- renew({ grant id, holds a slot, high, ... }): extends this replica's leases. A call that Redis
-- does not know, because it began before a restart or during an outage, is counted from now on.
operations.renew = function(rows)
  for i = 1, #rows, 3 do
    local id, slot, high = rows[i], rows[i + 1], rows[i + 2]
    local renewed = call("ZADD", LEASES, "XX", "CH", now + LEASE_MS, id) == 1
    if not slot then
      -- It may have been released during an outage, of which Redis has heard nothing.
      operations.release(id, false, 0)
    elseif not renewed and not read("l" .. id) then
      hold(id, { leader = ME, slot = true, high = high, scope = "", charges = {}, ids = "" })
    end
  end
  -- Damage of these kinds raises no error elsewhere: it strands a request, or a slot.
  assert(call("ZCARD", QUEUE) == root.waiting + 1, "the queue does not match its count")
  assert(call("ZCARD", LEASES) > root.in_flight, "a slot is held without a lease")
  reply[2] = call("ZCOUNT", REPLICAS, now, now + 2 * REPLICA_MS)
end

-- ask({ entry id, ... }): which of these does Redis not know? The answer goes through the inbox,
-- behind any result that is already on its way.
operations.ask = function(ids)
  local lost = {}
  for i, place in ipairs(bulk_get(ENTRIES, ids)) do
    if not place then lost[#lost + 1] = ids[i] end
  end
  if #lost > 0 then post(ME, { "lost", lost }, "") end
end

-- retire(replica id): it will lead nothing more, and its waiting requests are dropped at the cut.
operations.retire = function(replica)
  call("ZREM", REPLICAS, replica)
  call("DEL", INBOX .. replica)
  alive[replica] = false
end

local function reap(id)
  local by_origin = {}
  for _, entry in ipairs(operations.close(id)) do
    local lost = by_origin[origin_of(entry)] or {}
    by_origin[origin_of(entry)], lost[#lost + 1] = lost, entry
  end
  for origin, lost in pairs(by_origin) do
    if is_alive(origin) then post(origin, { "lost", lost }, "") end
  end
end

local function sweep()
  root.swept_at = now
  call("ZREMRANGEBYSCORE", REPLICAS, "-inf", now)
  for _, id in ipairs(call("ZRANGEBYSCORE", LEASES, "-inf", now, "LIMIT", 0, 500)) do reap(id) end
  local names, forgotten = call("ZRANGEBYSCORE", KEPT, "-inf", now, "LIMIT", 0, 2000), {}
  for _, name in ipairs(names) do
    local record = read(name)
    if record and not is_idle(name, record) then
      newly_kept[#newly_kept + 1] = now + IDLE_MS
      newly_kept[#newly_kept + 1] = name
    else
      put(name, false)
      forgotten[#forgotten + 1] = name
    end
  end
  bulk("ZREM", KEPT, forgotten)
end
