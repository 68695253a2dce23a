-- The start of the step script: its keys, the clock, and records that are read and written once.
--
-- KEYS, all under one hash tag. Each holds a member "~", so a missing key means it was lost.
local RECORDS = KEYS[1]  -- hash: "root", or g(roup) t(enant) s(cope) l(ease) + id -> MessagePack
local ENTRIES = KEYS[2]  -- hash: entry id -> its member of QUEUE, or "@" + the grant that has it
local PAYLOADS = KEYS[3] -- hash: entry id -> sealed request body
local QUEUE = KEYS[4]    -- ordered by name: merge key, flow, arrival, entry id, sizes
local HEADS = KEYS[5]    -- ordered by name: flow, arrival, entry id, merge key
local READY = { ["0"] = KEYS[6], ["1"] = KEYS[7], ["2"] = KEYS[8] } -- tenants by weighted tokens
local TIMERS = KEYS[9]   -- groups and tenants, by when to look at them again
local KEPT = KEYS[10]    -- records, by when to ask whether they are idle
local LEASES = KEYS[11]  -- grant ids, by expiry
local REPLICAS = KEYS[12] -- replica ids, by expiry
-- ARGV: the prefix of inbox keys; MessagePack { replica, nonce, limits, operations }; payloads.
local INBOX, BLOB = ARGV[1], ARGV[3]
local ME, NONCE, LIMITS, OPERATIONS = unpack(cmsgpack.unpack(ARGV[2]))
local SLOTS, RESERVED, CALL_MS, TOKEN_MS = unpack(LIMITS)
RESERVED = math.min(RESERVED, math.max(0, SLOTS - 1))

-- A replica is given up before its leases, so what it held is not handed back to it.
local REPLICA_MS, LEASE_MS, KEY_MS, IDLE_MS = 3000, 4000, 10000, 2000
local PRIORITIES = { "0", "1", "2" }

local call, max, min, sub = redis.call, math.max, math.min, string.sub
local time = call("TIME")
local now = time[1] * 1000 + time[2] / 1000

local root
local cache, unsaved, changed, reply, operations = {}, {}, {}, { -1, 0 }, {}

-- Lua's stack holds only a few thousand arguments.
local function bulk(command, key, list)
  for first = 1, #list, 2000 do
    call(command, key, unpack(list, first, min(first + 1999, #list)))
  end
end

local function bulk_get(key, fields)
  local values = {}
  for first = 1, #fields, 2000 do
    local some = call("HMGET", key, unpack(fields, first, min(first + 1999, #fields)))
    for i = 1, #some do values[first + i - 1] = some[i] end
  end
  return values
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

local newly_kept = {}
local function create(name, record)
  newly_kept[#newly_kept + 1] = now + IDLE_MS
  newly_kept[#newly_kept + 1] = name
  return put(name, record)
end

local function save()
  local written, deleted, horizon = {}, {}, max(now, root.call_at, root.token_at)
  for name in pairs(unsaved) do
    local record = cache[name]
    if record then
      horizon = max(horizon, record.call_at or 0, record.token_at or 0)
      written[#written + 1] = name
      written[#written + 1] = cmsgpack.pack(record)
    else
      deleted[#deleted + 1] = name
    end
  end
  -- The keys outlast the latest pause or debt, and the last step.
  if horizon + KEY_MS - 1000 > root.expires_at then
    root.expires_at = math.ceil(horizon + KEY_MS)
    for i = 1, #KEYS do call("PEXPIREAT", KEYS[i], root.expires_at) end
  end
  written[#written + 1] = "root"
  written[#written + 1] = cmsgpack.pack(root)
  bulk("HSET", RECORDS, written)
  bulk("HDEL", RECORDS, deleted)
  bulk("ZADD", KEPT, newly_kept)
end

local function post(replica, header, blob)
  local inbox = INBOX .. replica
  -- Somebody's stray key there must not stop the fleet; its owner will take a new inbox.
  redis.pcall("XADD", inbox, "MAXLEN", "~", 10000, "*", "h", cmsgpack.pack(header), "b", blob)
  call("PEXPIRE", inbox, KEY_MS)
end

local function tell(replica, header, blob)
  if replica ~= ME then return post(replica, header, blob) end
  reply[#reply + 1] = cmsgpack.pack(header)
  reply[#reply + 1] = blob
end

local function origin_of(id) return sub(id, 1, 12) end
