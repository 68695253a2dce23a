-- The layout of ids and of sorted-set members. Pure functions: nothing here touches Redis.
--
--   flow id          priority digit, tenant id
--   entry id         id of the origin replica, serial number
--   member of QUEUE  batch key, flow id, arrival in ms, entry id, then items, tokens and flags
--   member of HEADS  flow id, arrival in ms, entry id, batch key
--
-- Every field has a fixed width, so members sort by their fields in order. The members of QUEUE
-- with one batch key and flow id are a lane: that flow's requests in that group, oldest first.
--
-- From store.lua: GROUP, sub.

local ARRIVAL_FORMAT, SIZES_FORMAT = "%013d", ">I4I4B"
local FLOW_AT = 1 + BATCH_KEY_LENGTH
local ARRIVAL_AT = FLOW_AT + #HIGH + TENANT_ID_LENGTH
local ID_AT = ARRIVAL_AT + #ARRIVAL_FORMAT:format(0)
local SIZES_AT = ID_AT + ENTRY_ID_LENGTH

local function priority_of(flow_id) return sub(flow_id, 1, #HIGH) end

local function tenant_of(flow_id) return sub(flow_id, #HIGH + 1) end

local function origin_of(entry_id) return sub(entry_id, 1, REPLICA_ID_LENGTH) end

-- A record's kind and id.
local function split_name(name) return sub(name, 1, #GROUP), sub(name, #GROUP + 1) end

local function new_member(lane, arrival, entry_id, items, tokens, flags)
  return lane .. ARRIVAL_FORMAT:format(arrival) .. entry_id
    .. struct.pack(SIZES_FORMAT, items, tokens, flags)
end

local function member_key(member) return sub(member, 1, FLOW_AT - 1) end

local function member_flow(member) return sub(member, FLOW_AT, ARRIVAL_AT - 1) end

local function member_arrival(member) return tonumber(sub(member, ARRIVAL_AT, ID_AT - 1)) end

-- Lua 5.1 has no bit operators.
local function has_flag(flags, flag) return flags % (2 * flag) >= flag end

-- `behind`: it is known not to be the head of its lane. step.lua sets `unstored` on an entry that
-- is not in QUEUE at all.
local function parse(member, flow_id, behind)
  local items, tokens, flags = struct.unpack(SIZES_FORMAT, member, SIZES_AT)
  return {
    member = member, id = sub(member, ID_AT, SIZES_AT - 1), flow = flow_id, behind = behind,
    items = items, tokens = tokens, flags = flags,
  }
end

-- The member of HEADS for this member of QUEUE.
local function head_of(member)
  return sub(member, FLOW_AT, SIZES_AT - 1) .. sub(member, 1, FLOW_AT - 1)
end

local function head_key(head) return sub(head, -BATCH_KEY_LENGTH) end
