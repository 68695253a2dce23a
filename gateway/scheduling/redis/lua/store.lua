-- The start of the step script: its keys, arguments and clock, a write-back cache of records, and
-- messages to replicas. A step applies one replica's operations and then flushes: see step.lua.
--
-- KEYS share one hash tag. Each holds a member "~", so a missing key means that it was lost.
--   RECORDS      hash: "root", or a kind + an id -> a MessagePack record
--   ENTRIES      hash: entry id -> its member of QUEUE, or "@" + the permit that has it
--   PAYLOADS     hash: entry id -> encrypted request body
--   QUEUE        the waiting entries, sorted by name: see layout.lua
--   HEADS        the first entries of the lanes that are due, sorted by name: see layout.lua
--   READY0..2    for each priority, the tenants that have such a lane, by virtual time
--   TIMERS       groups and tenants, by when to look at them again
--   IDLE_CHECKS  records, by when to check whether they are idle
--   LEASES       permit ids, by expiry
--   REPLICAS     replica ids, by expiry
-- The script touches no other key, since some services refuse one that is not declared.
-- ARGV: MessagePack { replica, nonce, Limits, operations, time }; payloads.
-- The time, in ms, is nil except in tests.
--
-- In every file, an upper-case name that is not defined or listed there comes from scripts.py: a
-- key, a number from constants.py, or the position of a named tuple's field, as in RULES.scope.
local BLOB = ARGV[2]
local ME, NONCE, limits, requested, now = unpack(cmsgpack.unpack(ARGV[1]))
local READY = { ["0"] = READY0, ["1"] = READY1, ["2"] = READY2 }
-- The kinds of record.
local GROUP, TENANT, SCOPE, LEASE, CAP = "g", "t", "s", "l", "c"

local call, max, min, sub = redis.call, math.max, math.min, string.sub
if not now then
  local seconds, microseconds = unpack(call("TIME"))
  now = seconds * 1000 + microseconds / 1000
end

-- The upstream's own record, which step.lua loads.
local root
local cache, unsaved, idle_checks = {}, {}, {}
-- The operations by name, and the batch keys of the groups that they may have made due.
local operations, changed = {}, {}
local result = { wake_ms = 0, replicas = 0, messages = {}, forwards = {} }

-- Lua's stack holds only a few thousand arguments.
local MAX_ARGUMENTS = 2000

local function bulk(command, key, list)
  for first = 1, #list, MAX_ARGUMENTS do
    call(command, key, unpack(list, first, min(first + MAX_ARGUMENTS - 1, #list)))
  end
end

local function bulk_get(key, fields)
  local values = {}
  for first = 1, #fields, MAX_ARGUMENTS do
    local some = call("HMGET", key, unpack(fields, first, min(first + MAX_ARGUMENTS - 1, #fields)))
    for i = 1, #some do values[first + i - 1] = some[i] end
  end
  return values
end

local function push_pair(list, first, second)
  local length = #list
  list[length + 1], list[length + 2] = first, second
end

local function read(name)
  local record = cache[name]
  if record == nil then
    local packed = call("HGET", RECORDS, name)
    record = packed and cmsgpack.unpack(packed)
    cache[name] = record
  end
  return record
end

local function edit(name)
  unsaved[name] = true
  return read(name)
end

-- Pass false to delete it.
local function put(name, record)
  cache[name], unsaved[name] = record, true
  return record
end

-- Like `put`, for a record that is deleted once it is idle.
local function create(name, record)
  push_pair(idle_checks, now + IDLE_MS, name)
  return put(name, record)
end

local function save()
  local written, deleted, horizon = {}, {}, max(now, root.call_at, root.token_at)
  for name in pairs(unsaved) do
    local record = cache[name]
    if record then
      horizon = max(horizon, record.call_at or 0, record.token_at or 0)
      push_pair(written, name, cmsgpack.pack(record))
    else
      deleted[#deleted + 1] = name
    end
  end
  -- The keys outlast the last step, pause or debt. They are renewed at most once a second.
  if horizon + KEY_TTL_MS - 1000 > root.expires_at then
    root.expires_at = math.ceil(horizon + KEY_TTL_MS)
    for i = 1, #KEYS do call("PEXPIREAT", KEYS[i], root.expires_at) end
  end
  push_pair(written, "root", cmsgpack.pack(root))
  bulk("HSET", RECORDS, written)
  bulk("HDEL", RECORDS, deleted)
  bulk("ZADD", IDLE_CHECKS, idle_checks)
end

-- The calling replica writes it there. If it dies first, a lease expires or a `check` asks again.
local function send_to_inbox(replica, header, blob)
  result.forwards[#result.forwards + 1] = { replica, cmsgpack.pack(header), blob }
end

-- The calling replica gets its messages in the result. messages.py defines the headers.
local function send(replica, header, blob)
  if replica ~= ME then return send_to_inbox(replica, header, blob) end
  push_pair(result.messages, cmsgpack.pack(header), blob)
end
