-- Handing a batch to its leader: the origin of one of its members, which will make the call.
--
-- The lease is Redis's record of the permit. It holds a slot until it is released, and expires
-- unless its leader renews it. grant(lease, members, Facts) sends the leader
-- { "permit", id, Facts, { entry id, flow id, payload bytes, ... } } and the payloads of the
-- members that are not its own. A second `grant` or `hold` would take a second slot.
--
-- From store.lua: ENTRIES, LEASE, LEASES, ME, NONCE, PAYLOADS, REPLICAS, alive, bulk, bulk_get,
--   call, granted, now, push_pair, put, root, send.
-- From layout.lua: has_flag.
-- From caps.lua: hold_cap.

-- A replica expires before its leases, so that what it held is not handed back to it.
local REPLICA_MS, LEASE_MS = 3000, 4000
-- In ENTRIES, it marks an entry that has left the queue.
local LEASED = "@"

local function is_alive(replica)
  if alive[replica] == nil then
    alive[replica] = (tonumber(call("ZSCORE", REPLICAS, replica)) or 0) > now
  end
  return alive[replica]
end

local function forget_entries(ids)
  bulk("HDEL", ENTRIES, ids)
  bulk("HDEL", PAYLOADS, ids)
end

-- The calling replica gets a permit soonest. A replica that is shutting down comes last.
local function choose_leader(members)
  local staying, draining
  for _, entry in ipairs(members) do
    if has_flag(entry.flags, DRAINING) then
      draining = draining or entry.origin
    elseif entry.origin == ME then
      return ME
    else
      staying = staying or entry.origin
    end
  end
  return staying or draining
end

local function hold(id, lease)
  root.in_flight = root.in_flight + 1
  if not lease.high then root.unreserved = root.unreserved + 1 end
  if lease.owner then hold_cap(lease.owner) end
  call("ZADD", LEASES, now + LEASE_MS, id)
  put(LEASE .. id, lease)
end

local function grant(lease, members, facts)
  granted = granted + 1
  local id, leader = NONCE .. string.format("%03x", granted), choose_leader(members)
  local ids, remote_ids, marks, mark = {}, {}, {}, LEASED .. id
  for i, entry in ipairs(members) do
    ids[i] = entry.id
    push_pair(marks, entry.id, mark)
    if entry.origin ~= leader then remote_ids[#remote_ids + 1] = entry.id end
  end
  local payloads, remote, rows = bulk_get(PAYLOADS, remote_ids), 0, {}
  for _, entry in ipairs(members) do
    local payload_bytes = 0
    if entry.origin ~= leader then
      remote = remote + 1
      payloads[remote] = payloads[remote] or ""
      payload_bytes = #payloads[remote]
    end
    push_pair(rows, entry.id, entry.flow)
    rows[#rows + 1] = payload_bytes
  end
  bulk("HSET", ENTRIES, marks)
  bulk("HDEL", PAYLOADS, ids)
  lease.leader, lease.ids = leader, table.concat(ids)
  hold(id, lease)
  send(leader, { "permit", id, facts, rows }, table.concat(payloads))
end
