-- What an origin can do about its own requests. A second run of any of them does nothing more.

local function is_waiting(place) return place and sub(place, 1, 1) ~= "@" end

local function remove(member)
  local key, entry = sub(member, 1, 32), parse(member)
  local group = edit("g" .. key)
  relist(key, group, take(key, group, { entry }))
  forget_entries({ entry.id })
end

-- withdraw({ entry id, ... }): their callers have left. A leader that has one is told.
operations.withdraw = function(ids)
  for i, place in ipairs(bulk_get(ENTRIES, ids)) do
    if is_waiting(place) then
      remove(place)
    elseif place then
      local lease = read("l" .. sub(place, 2))
      if lease then tell(lease.leader, { "left", sub(place, 2), ids[i] }, "") end
    end
  end
end

-- expire({ entry id, ... }): gives up those that are still waiting, and tells which they were.
operations.expire = function(ids)
  for i, place in ipairs(bulk_get(ENTRIES, ids)) do
    if is_waiting(place) then
      remove(place)
      tell(ME, { "expired", ids[i], quota_wait(read("t" .. sub(place, 34, 49))) }, "")
    end
  end
end

-- hurry({ entry id, ... }): their origin is shutting down.
operations.hurry = function(ids)
  for i, place in ipairs(bulk_get(ENTRIES, ids)) do
    if is_waiting(place) then
      local key, member = sub(place, 1, 32), sub(place, 1, -2) .. string.char(URGENT + LEAVING)
      local group = edit("g" .. key)
      group.urgent, changed[key] = group.urgent + 1 - parse(place).flags % 2, true
      call("ZREM", QUEUE, place)
      call("ZADD", QUEUE, 0, member)
      call("HSET", ENTRIES, ids[i], member)
    end
  end
end
