-- Runs every script. A replica would answer one that only reads from stale data, so a write that changes
-- nothing finds it out. That comes last, because a full server refuses a script only at its first write.
local reply = script()
local probe = redis.pcall('HDEL', KEYS[1], '')
if type(probe) == 'table' and string.find(probe.err, 'READONLY') then
  return redis.error_reply('READONLY this server is a replica, and mqdelay needs the primary')
end
return reply
