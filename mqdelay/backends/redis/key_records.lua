-- Takes one step on each record in KEYS after the first. ARGV is the horizon, then a verb and a version for each step.
local time = redis.call('TIME')
local now_us = time[1] * 1000000 + time[2]
local records = {}

for index, key in ipairs({ unpack(KEYS, 2) }) do
  local verb, version = ARGV[2 * index], tonumber(ARGV[2 * index + 1])
  local record = redis.call('GET', key)
  if verb == 'begin' or (record and verb ~= 'read') then
    local first, last, lowest = now_us, 0, 0
    if record then
      first, last, lowest = string.match(record, '(%d+) (%d+) (%d+)')
    end
    if verb == 'begin' then
      last = math.max(last + 1, now_us)
    elseif verb == 'commit' then
      lowest = math.max(lowest, version)
    else
      lowest = last + 1
    end
    record = string.format('%.0f %.0f %.0f', first, last, lowest)
    if verb == 'begin' then
      redis.call('SET', key, record, 'PX', ARGV[1])
    else
      redis.call('SET', key, record, 'KEEPTTL')
    end
  end
  records[index] = record or ''
end
return table.concat(records, ',')
