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
-- number from constants.py, or the position of a named tuple's field, as in RULES.scope.
--
-- As a Redis function, these files run once and serve every step after. So whatever belongs to one
-- step is declared here and reset by `begin`, and no other file has a variable at its top level.
local call, max, min, sub = redis.call, math.max, math.min, string.sub
-- The kinds of record.
local GROUP, TENANT, SCOPE, LEASE, CAP = "g", "t", "s", "l", "c"
local operations, READY = {}, {}

local RECORDS, ENTRIES, PAYLOADS, QUEUE, HEADS, TIMERS, IDLE_CHECKS, LEASES, REPLICAS
local keys, BLOB, ME, NONCE, limits, requested, now, result
-- The upstream's own record, which step.lua loads, and the cache of the others.
local root, cache, unsaved, idle_checks
-- The batch keys of the groups that the operations may have made due.
local changed
-- For lease.lua: which replicas are alive, and how many permits have been granted.
local alive, granted
-- For submit.lua: the next payload's place in BLOB, and the arguments for one write to each key.
local blob_at, writes

local function begin(step_keys, arguments)
  keys, BLOB = step_keys, arguments[2]
  RECORDS, ENTRIES, PAYLOADS, QUEUE, HEADS, READY["0"], READY["1"], READY["2"],
    TIMERS, IDLE_CHECKS, LEASES, REPLICAS = unpack(keys)
  ME, NONCE, limits, requested, now = unpack(cmsgpack.unpack(arguments[1]))
  if not now then
    local seconds, microseconds = unpack(call("TIME"))
    now = seconds * 1000 + microseconds / 1000
  end
  result = { wake_ms = 0, replicas = 0, messages = {}, forwards = {} }
  root, cache, unsaved, idle_checks, changed = nil, {}, {}, {}, {}
  alive, granted = { [ME] = true }, 0
  blob_at, writes = 1, { queue = {}, entries = {}, payloads = {} }
end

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

-- Records that earlier steps saved, by their packed form, since unpacking costs more than reading.
-- Each is handed out once, so a change that was never saved cannot come back.
local MAX_UNPACKED = 256
local unpacked, unpacked_count = {}, 0

local function pack_record(record)
  if unpacked_count >= MAX_UNPACKED then unpacked, unpacked_count = {}, 0 end
  local packed = cmsgpack.pack(record)
  unpacked[packed], unpacked_count = record, unpacked_count + 1
  return packed
end

local function unpack_record(packed)
  local record = unpacked[packed] or cmsgpack.unpack(packed)
  unpacked[packed] = nil
  return record
end

local function read(name)
  local record = cache[name]
  if record == nil then
    local packed = call("HGET", RECORDS, name)
    record = packed and unpack_record(packed)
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
      push_pair(written, name, pack_record(record))
    else
      deleted[#deleted + 1] = name
    end
  end
  -- The keys outlast the last step, pause or debt. They are renewed at most once a second.
  if horizon + KEY_TTL_MS - 1000 > root.expires_at then
    root.expires_at = math.ceil(horizon + KEY_TTL_MS)
    for i = 1, #keys do call("PEXPIREAT", keys[i], root.expires_at) end
  end
  push_pair(written, "root", pack_record(root))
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
