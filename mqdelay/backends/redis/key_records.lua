-- `KeyStore.exchange`. Each item of ARGV[2] has three keys: its hash, and the two that format 1 kept beside it.
--
-- The hash has the key's state, and its member of BY_DUE: '<topic> <due> <key>'. Format 1 had a string in its
-- place, so a process of that format gets an error from a key that has been written here, and misreads nothing.
local BY_DUE, PREFIXES, HORIZON_MS = KEYS[2], KEYS[3], ARGV[3]
-- Whether a message is due is for the client's clock to say, so BY_DUE keeps it for a day longer.
local long_past_ms = redis.call('TIME')[1] * 1000 - 86400000

local function place(name, topic, due_ms)
  return string.format('%s %014.0f', topic, due_ms) .. string.sub(name, #topic + 1)
end

local function load(hash, entry, holds)
  local found = redis.pcall('HMGET', hash, 'state', 'place')
  if not found.err then
    return found[1] or '', found[2]
  end
  local number, due, id = string.match(redis.call('GET', entry) or '0 0 ', '^(%d+) (%d+) (.*)$')
  local held = string.gsub(table.concat(redis.call('ZRANGE', holds, 0, -1), ','), ' ', ':')
  return table.concat({ '1:' .. redis.call('GET', hash), 0, number, due, held, '', id }, ' '), nil, tonumber(due)
end

local answers, topics = {}, {}
for index, item in ipairs(cjson.decode(ARGV[2])) do
  local name, topic, old, new, due_ms, life_ms = unpack(item)
  local hash, entry, holds = unpack(KEYS, 3 * index + 1, 3 * index + 3)
  local state, old_place, old_due_ms = load(hash, entry, holds)
  answers[index] = state
  if state == old then
    local new_place = due_ms > 0 and place(name, topic, due_ms) or ''
    -- A full server refuses a script only at its first write, and only if that may take memory.
    if old_due_ms then
      old_place = place(name, topic, old_due_ms)
      redis.call('SET', entry, '')
      redis.call('DEL', hash, entry, holds)
    end
    redis.call('HSET', hash, 'state', new, 'place', new_place)
    redis.call('PEXPIRE', hash, life_ms)
    if old_place and old_place ~= '' and old_place ~= new_place then
      redis.call('ZREM', BY_DUE, old_place)
    end
    if new_place ~= '' then
      redis.call('ZADD', BY_DUE, 0, new_place)
      topics[topic] = (topics[topic] or 10) + 1
    end
    answers[index] = true
  end
end

for topic, most in pairs(topics) do
  local from, to = '[' .. topic .. ' ', '(' .. string.format('%s %014.0f', topic, long_past_ms)
  local past = redis.call('ZRANGEBYLEX', BY_DUE, from, to, 'LIMIT', 0, most)
  if #past > 0 then
    redis.call('ZREM', BY_DUE, unpack(past))
  end
  redis.call('PEXPIRE', BY_DUE, HORIZON_MS)
end

local prefixes = redis.call('ZRANGEBYSCORE', PREFIXES, '(' .. ARGV[1], '+inf', 'WITHSCORES')
for index = 4, #ARGV do
  for _, field in ipairs(redis.call('ZRANGEBYSCORE', PREFIXES, ARGV[index], ARGV[index], 'WITHSCORES')) do
    table.insert(prefixes, field)
  end
end
return cjson.encode({ answers, prefixes })
