-- Tenants' `max_in_flight`, as in local/caps.py. A CAP record counts the calls that hold only one
-- owner's requests, and lists the tenants that wait for one to end. It exists while there are any.
-- `hold_cap` and `free_cap` are called once for each such call.
--
-- From store.lua: CAP, TENANT, edit, now, put, read.
-- From layout.lua: tenant_of.
-- From flows.lua: set_timer.

local function is_at_cap(tenant)
  local cap = tenant.max_in_flight and read(CAP .. tenant.owner)
  return cap and cap.in_flight >= tenant.max_in_flight
end

-- The tenant that has a `max_in_flight` and owns every one of these entries, if there is one.
local function capped_owner(entries)
  local owner
  for _, entry in ipairs(entries) do
    local tenant = read(TENANT .. tenant_of(entry.flow))
    if not tenant.max_in_flight or (owner and owner ~= tenant.owner) then return nil end
    owner = tenant.owner
  end
  return owner
end

local function hold_cap(owner)
  local cap = edit(CAP .. owner) or put(CAP .. owner, { in_flight = 0, waiting = {} })
  cap.in_flight = cap.in_flight + 1
end

local function free_cap(owner)
  local cap = edit(CAP .. owner)
  for name in pairs(cap.waiting) do
    local tenant = read(TENANT .. name)
    if tenant and tenant.capped then set_timer(TENANT .. name, now) end
  end
  cap.in_flight, cap.waiting = cap.in_flight - 1, {}
  if cap.in_flight == 0 then put(CAP .. owner, false) end
end
