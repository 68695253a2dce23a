-- Stores encrypted results, and evicts the expired and the oldest until the rest fit.
--
-- KEYS: the values (a hash, with their total size under "bytes"); their order (by expiry).
-- ARGV: time to live in ms, the size limit in bytes, then name, value, name, value, ...
-- Result: 0. A second run only renews the entries.
local VALUES, ORDER = KEYS[1], KEYS[2]
local ttl_ms, max_bytes = tonumber(ARGV[1]), tonumber(ARGV[2])
-- What Redis spends on an entry beyond its value.
local OVERHEAD = 200

local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local bytes = tonumber(redis.pcall("HGET", VALUES, "bytes"))
if not bytes or redis.call("TYPE", ORDER).ok ~= "zset" then
  redis.call("UNLINK", VALUES, ORDER)
  bytes = 0
end

local function remove(name)
  if redis.call("ZREM", ORDER, name) == 1 then
    bytes = bytes - redis.call("HSTRLEN", VALUES, name) - OVERHEAD
  end
  redis.call("HDEL", VALUES, name)
end

for i = 3, #ARGV, 2 do
  remove(ARGV[i])
  redis.call("HSET", VALUES, ARGV[i], ARGV[i + 1])
  redis.call("ZADD", ORDER, now + ttl_ms, ARGV[i])
  bytes = bytes + #ARGV[i + 1] + OVERHEAD
end

local expired_left = 1000
while true do
  local oldest = redis.call("ZRANGE", ORDER, 0, 0, "WITHSCORES")
  if not oldest[1] then
    bytes = 0
    break
  end
  expired_left = expired_left - 1
  if bytes <= max_bytes and (tonumber(oldest[2]) > now or expired_left < 0) then break end
  remove(oldest[1])
end
redis.call("HSET", VALUES, "bytes", bytes)
redis.call("PEXPIRE", VALUES, ttl_ms)
redis.call("PEXPIRE", ORDER, ttl_ms)
return 0
