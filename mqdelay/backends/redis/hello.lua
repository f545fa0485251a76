-- Returns a namespace's format and identity, and gives it those in ARGV if it is new.
if redis.call('HEXISTS', KEYS[1], 'identity') == 0 then
  redis.call('HSETNX', KEYS[1], 'version', ARGV[1])
  redis.call('HSET', KEYS[1], 'identity', ARGV[2])
end
return redis.call('HMGET', KEYS[1], 'version', 'identity')
