-- A group's pauses and leads, in the hash KEYS[2]. A field is "KIND TOPIC", and its value "END_MS HOLDER".
local hash, call = KEYS[2], ARGV[1]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function read(value)
  local end_ms, holder = string.match(value or '0 ', '^(%d+) (.*)$')
  return tonumber(end_ms), holder
end

local function write(field, end_ms, holder)
  -- A full server refuses a script only at its first write, and it needs its workers most of all.
  redis.call('HDEL', hash, field)
  if end_ms > now then
    redis.call('HSET', hash, field, string.format('%.0f %s', end_ms, holder))
  end
end

if call == 'lead' then
  local field, holder, term = 'lead ' .. ARGV[2], ARGV[3], tonumber(ARGV[4])
  local end_ms, current = read(redis.call('HGET', hash, field))
  if end_ms > now and current ~= holder then
    return 0
  end
  write(field, now + term, holder)
  return 1
end

local channel, notice, forever = ARGV[2], ARGV[3], tonumber(ARGV[4])
if call == 'put' then
  local field = ARGV[5] .. ' ' .. ARGV[6]
  local end_ms = math.min(now + tonumber(ARGV[7]), forever)
  if ARGV[5] == 'pause' or end_ms > read(redis.call('HGET', hash, field)) then
    write(field, end_ms, '')
  end
end

local rows, stored = {}, redis.call('HGETALL', hash)
for i = 1, #stored, 2 do
  local kind, topic = string.match(stored[i], '^(%a+) (.*)$')
  local end_ms = read(stored[i + 1])
  local is_resumed = call == 'resume' and kind ~= 'lead' and (ARGV[5] == '' or ARGV[5] == topic)
  if end_ms <= now or is_resumed then
    redis.call('HDEL', hash, stored[i])
  else
    rows[#rows + 1] = {kind, topic, end_ms < forever and end_ms - now or -1}
  end
end
if call ~= 'rows' then
  redis.pcall('PUBLISH', channel, notice)
end
return rows
