-- `KeyStore.add_prefix`. A prefix's score is its number, which is about the time in milliseconds.
local now_ms = redis.call('TIME')[1] * 1000
local latest = tonumber(redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2] or 0)
redis.call('ZADD', KEYS[2], string.format('%.0f', math.max(now_ms, latest + 1)), ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', string.format('%.0f', now_ms - ARGV[2]))
return redis.call('PEXPIRE', KEYS[2], ARGV[2])
