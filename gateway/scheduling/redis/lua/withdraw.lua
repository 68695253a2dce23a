-- What an origin can do about its own entries. Each operation takes { entry id, ... }.
-- A second run changes nothing more.
--
-- From store.lua: ENTRIES, GROUP, LEASE, ME, QUEUE, bulk_get, call, changed, edit, max, now,
--   operations, read, send, sub.
-- From layout.lua: has_flag, member_arrival, member_flow, member_key, new_member, parse.
-- From gcra.lua: free_at.
-- From flows.lua: flow_of.
-- From caps.lua: is_at_cap.
-- From heads.lua: relist, take.
-- From lease.lua: LEASED, forget_entries.

-- Calls `waiting(entry id, member)` or `leased(entry id, permit id)` for each that Redis knows.
local function each_entry(ids, waiting, leased)
  for i, place in ipairs(bulk_get(ENTRIES, ids)) do
    if place and sub(place, 1, #LEASED) ~= LEASED then
      waiting(ids[i], place)
    elseif place and leased then
      leased(ids[i], sub(place, #LEASED + 1))
    end
  end
end

local function remove(id, member)
  local key = member_key(member)
  local group = edit(GROUP .. key)
  relist(key, group, take(key, group, { parse(member, member_flow(member)) }))
  forget_entries({ id })
end

-- withdraw: their callers have left. A leader that has one gets { "left", permit id, entry id }.
operations.withdraw = function(ids)
  each_entry(ids, remove, function(id, permit_id)
    local lease = read(LEASE .. permit_id)
    if lease then send(lease.leader, { "left", permit_id, id }, "") end
  end)
end

-- A tenant that is still capped or blocked was held until this very moment.
local function quota_wait(tenant)
  local quota, wait_ms = tenant.call_at >= tenant.token_at and "rpm" or "tpm", free_at(tenant) - now
  if (tenant.capped or is_at_cap(tenant)) and wait_ms < CAP_WAIT_MS then
    quota, wait_ms = "max_in_flight", CAP_WAIT_MS
  elseif not tenant.blocked and wait_ms <= 0 then
    return nil
  end
  return { [QUOTA_WAIT.quota] = quota, [QUOTA_WAIT.wait_ms] = max(0, wait_ms) }
end

-- expire: removes those that are still waiting. The caller gets { "expired", entry id } for each,
-- with a QuotaWait if the tenant's own quota was holding it.
operations.expire = function(ids)
  each_entry(ids, function(id, member)
    remove(id, member)
    local _, tenant = flow_of(member_flow(member))
    send(ME, { "expired", id, quota_wait(tenant) }, "")
  end)
end

-- drain: their origin is shutting down, so they no longer wait for their batches to fill.
operations.drain = function(ids)
  each_entry(ids, function(id, member)
    local key, entry = member_key(member), parse(member, member_flow(member))
    local group, arrival, flags = edit(GROUP .. key), member_arrival(member), URGENT + DRAINING
    local flagged = new_member(key .. entry.flow, arrival, id, entry.items, entry.tokens, flags)
    if not has_flag(entry.flags, URGENT) then group.urgent = group.urgent + 1 end
    changed[key] = true
    call("ZREM", QUEUE, member)
    call("ZADD", QUEUE, 0, flagged)
    call("HSET", ENTRIES, id, flagged)
  end)
end
