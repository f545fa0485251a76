-- The store. ARGV is a verb, its request in JSON, and then any records.
--
-- One sorted set holds every copy, ordered by name: '<line> <time> <id>'. A line is '<topic>/' until the
-- message is copied to its inboxes, then '<topic>/<group>', with '/held' or '/dead' after it while it is
-- that. So the keys are few and known in advance, as a cluster requires.
--
-- A full server refuses a script only if its first write adds data. Publishing therefore begins by adding,
-- and all else by removing, which lets workers drain it.
local META, INBOXES, SCHEDULE, COPIES, RECORDS, KEYED = unpack(KEYS)
local ALARMS_AFTER, RECORDS_AFTER = 6, 2
local RECORDS_AT_ONCE, LARGE_RECORD = 16, 16384
local SCANS_AT_ONCE = 10
local sub = string.sub
local request = cjson.decode(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function call_with(command, key, arguments)
  return #arguments > 0 and redis.call(command, key, unpack(arguments)) or {}
end

local function push(list, first, second)
  list[#list + 1] = first
  list[#list + 1] = second
end

-- Lua would write large numbers with an exponent, and JSON would round them.
local function digits(number)
  return string.format('%.0f', number)
end

-- Formatting a number is slow, and a batch has few different ones.
local function remembering(convert)
  return setmetatable({}, {
    __index = function(known, value)
      known[value] = convert(value)
      return known[value]
    end,
  })
end

local TIME_TEXT = remembering(function(at) return string.format(' %014.0f', at) end)
local COUNT_TEXT = remembering(function(amount) return string.format(' %d ', amount) end)

local function position(line, at)
  return line .. TIME_TEXT[at]
end

local function through(line, at)
  return '(' .. position(line, at + 1)
end

local function count(line, from, to)
  return redis.call('ZLEXCOUNT', SCHEDULE, '[' .. position(line, from), through(line, to))
end

local NEVER = 9e13

local function next_time(line)
  local first = redis.call('ZRANGEBYLEX', SCHEDULE, '[' .. line .. ' ', through(line, NEVER), 'LIMIT', 0, 1)[1]
  return first and tonumber(string.sub(first, #line + 2, #line + 15)) or NEVER
end

-- Copies ------------------------------------------------------------------------------------------------

-- A copy's state is '<line> <time> <token> <handouts> <topic and key>'. Token 0 is no lease; key '-' is withdrawn.
-- Copies with no key that were claimed together have the same one.
local PARSED = remembering(function(state)
  local place, line, at, token, handouts, key = string.match(state, '^((%S+) (%d+) )(%d+) (%d+) (.*)$')
  return { place = place, line = line, at = tonumber(at), token = token, handouts = tonumber(handouts), key = key }
end)

local function load(ids)
  local copies, found, states = {}, 0, call_with('HMGET', COPIES, ids)
  for index = 1, #states do
    local state, id = states[index], ids[index]
    if state then
      local read = PARSED[state]
      found = found + 1
      copies[found] = {
        id = id, index = index, entry = read.place .. id,
        line = read.line, at = read.at, token = read.token, handouts = read.handouts, key = read.key,
      }
    end
  end
  return copies
end

local function load_range(from, to, limit)
  local entries, ids = redis.call('ZRANGEBYLEX', SCHEDULE, from, to, 'LIMIT', 0, limit), {}
  for index = 1, #entries do
    ids[index] = sub(entries[index], -16)
  end
  local copies = load(ids)
  if #copies < #entries then -- The rest were evicted, and their entries would block the line for ever.
    call_with('ZREM', SCHEDULE, entries)
    for _, copy in ipairs(copies) do
      redis.call('ZADD', SCHEDULE, 0, copy.entry)
    end
  end
  return copies
end

local function load_due(line, limit)
  return load_range('[' .. line .. ' ', through(line, now), limit)
end

local function load_leased(leases)
  local copies = {}
  for _, copy in ipairs(load(leases.ids)) do
    if copy.token == leases.tokens[copy.index] then
      copies[#copies + 1] = copy
    end
  end
  return copies
end

-- Cuts the copies down to one batch's bytes. Records are read several at a time, or singly once one is large.
local function with_records(copies)
  local batch, records, size, step, first = {}, {}, 0, 1, 1
  for index = 1, #copies do
    if size >= request.batch_bytes then
      break
    end
    if index >= first + #records then
      local ids = {}
      for ahead = index, math.min(#copies, index + step - 1) do
        ids[ahead - index + 1] = copies[ahead].id
      end
      records, first, step = call_with('HMGET', RECORDS, ids), index, RECORDS_AT_ONCE
    end
    local record = records[index - first + 1] or ''
    copies[index].record = record
    batch[index], size = copies[index], size + #record
    if #record > LARGE_RECORD then
      step = 1
    end
  end
  return batch
end

local function save(copies)
  local old, new, states = {}, {}, {}
  for index = 1, #copies do
    local copy, pair = copies[index], 2 * index
    local line, time = copy.line, TIME_TEXT[copy.at]
    old[index] = copy.entry -- New copies have none.
    new[pair - 1], states[pair - 1] = '0', copy.id
    new[pair] = line .. time .. ' ' .. copy.id
    states[pair] = line .. time .. ' ' .. copy.token .. COUNT_TEXT[copy.handouts] .. copy.key
  end
  call_with('ZREM', SCHEDULE, old)
  call_with('ZADD', SCHEDULE, new)
  call_with('HSET', COPIES, states)
end

-- Ids follow the clock, so that none is used again after the server has lost its last writes.
local function reserve_ids(amount)
  local first = math.max((redis.call('HGET', META, 'last_id') or 0) + 1, now * 1000)
  redis.call('HSET', META, 'last_id', digits(first + amount - 1))
  return first
end

local function add(copies, first_id)
  local records = {}
  for index, copy in ipairs(copies) do
    copy.id, copy.token, copy.handouts = string.format('%016.0f', first_id + index - 1), '0', 0
    push(records, copy.id, copy.record)
    if copy.key ~= '' then
      redis.call('HSET', KEYED, copy.key, (redis.call('HGET', KEYED, copy.key) or '') .. copy.id .. ' ')
    end
  end
  call_with('HSET', RECORDS, records)
  save(copies)
end

local function delete(copies)
  local entries, ids = {}, {}
  for index, copy in ipairs(copies) do
    entries[index], ids[index] = copy.entry, copy.id
  end
  call_with('ZREM', SCHEDULE, entries)
  call_with('HDEL', COPIES, ids)
  call_with('HDEL', RECORDS, ids)
  for _, copy in ipairs(copies) do
    local siblings = copy.key ~= '' and redis.call('HGET', KEYED, copy.key)
    if siblings == copy.id .. ' ' then
      redis.call('HDEL', KEYED, copy.key)
    elseif siblings then
      redis.call('HSET', KEYED, copy.key, (string.gsub(siblings, copy.id .. ' ', '')))
    end
  end
end

local function is_dead(copy)
  return string.find(copy.line, '/.*/dead$') ~= nil
end

local function ids_under(key)
  local ids = {}
  for id in string.gmatch(redis.call('HGET', KEYED, key) or '', '%d+') do
    ids[#ids + 1] = id
  end
  return ids
end

local function withdraw(key)
  local ids = ids_under(key)
  redis.call('HDEL', KEYED, key)
  -- Publishes that replace nothing can leave more copies than one command takes arguments.
  for from = 1, #ids, request.batch_size do
    local live, dead = {}, {}
    for _, copy in ipairs(load({ unpack(ids, from, math.min(#ids, from + request.batch_size - 1)) })) do
      copy.key = '-'
      table.insert(is_dead(copy) and dead or live, copy)
    end
    delete(live)
    save(dead)
  end
end

-- Only the last of a key's messages can be waiting. Copies for inboxes may have been added after it.
local function waiting_under(topic, key)
  local ids = ids_under(key)
  for index = #ids, 1, -1 do
    local copy = load({ ids[index] })[1]
    if copy and copy.line == topic .. '/' then
      copy.record = copy.at > now and redis.call('HGET', RECORDS, copy.id)
      return copy.record and copy or nil
    end
  end
end

-- Inboxes -----------------------------------------------------------------------------------------------

-- Each group of a topic, as the keys of a table.
local function groups_of(topic)
  return cjson.decode(redis.call('HGET', INBOXES, topic) or '{}')
end

local function has_several(groups)
  return next(groups, (next(groups))) ~= nil
end

local function fan_out(topic, groups, limit)
  local due = load_due(topic .. '/', limit)
  if has_several(groups) then
    due = with_records(due)
  end
  local extras = {}
  for _, message in ipairs(due) do
    local copies = {}
    for group in pairs(groups) do
      copies[#copies + 1] = topic .. '/' .. group
    end
    message.line = table.remove(copies)
    for _, line in ipairs(copies) do
      extras[line] = extras[line] or {}
      table.insert(extras[line], { line = line, at = message.at, key = message.key, record = message.record })
    end
  end
  save(due)
  for _, copies in pairs(extras) do
    add(copies, reserve_ids(#copies))
  end
end

-- Waking workers ----------------------------------------------------------------------------------------

local function set_alarm(index, wait)
  local alarm = KEYS[ALARMS_AFTER + index]
  if alarm and wait > 0 then
    local left = redis.call('PTTL', alarm)
    if left < 0 or left > wait then
      redis.pcall('SET', alarm, '', 'PX', digits(wait))
    end
  end
end

-- Neither kind of wake-up may fail a write that has been made.
local function announce()
  for index, notice in ipairs(request.soonest) do
    local topic, wait = unpack(notice)
    if wait < request.notice_ms then
      redis.pcall('PUBLISH', request.channel, topic .. ' ' .. wait)
    end
    set_alarm(index, wait)
  end
end

-- Verbs. Each returns its answer, and then any copies whose records go with it. ---------------------------

local verbs = {}

local function add_inbox(group, topic)
  local groups = groups_of(topic)
  if not groups[group] then
    groups[group] = 0
    redis.call('HSET', INBOXES, topic, cjson.encode(groups))
  end
end

local function delete_inbox(group, topic)
  local groups = groups_of(topic)
  groups[group] = nil
  redis.call('HDEL', INBOXES, topic)
  if next(groups) then
    redis.call('HSET', INBOXES, topic, cjson.encode(groups))
  end
end

function verbs.declare_some()
  for _, inbox in ipairs(request.inboxes) do
    local group, topic = unpack(inbox)
    local groups = groups_of(topic)
    if next(groups) and not groups[group] then
      fan_out(topic, groups, request.batch_size)
      if next_time(topic .. '/') <= now then
        return false
      end
    end
    add_inbox(group, topic)
  end
  announce()
  return true
end

function verbs.restore()
  for _, inbox in ipairs(request.inboxes) do
    add_inbox(unpack(inbox))
  end
  return true
end

function verbs.write()
  local first_id = #request.messages > 0 and reserve_ids(#request.messages)
  for _, key in ipairs(request.withdrawals) do
    withdraw(key)
  end
  local messages, offers, plain = {}, {}, #request.messages - request.offers
  for index, message in ipairs(request.messages) do
    local topic, key, wait = unpack(message)
    local list = index <= plain and messages or offers
    list[#list + 1] = { line = topic .. '/', at = now + wait, key = key, record = ARGV[RECORDS_AFTER + index] }
  end
  add(messages, first_id)
  local refused, found = {}, {}
  for index, offer in ipairs(offers) do
    local first = waiting_under(request.messages[plain + index][1], offer.key)
    if first then
      table.insert(refused, index)
      table.insert(found, first)
    else
      add({ offer }, first_id + plain + index - 1)
    end
  end
  announce()
  return refused, found
end

local function with_places(copies)
  local places = {}
  for index, copy in ipairs(copies) do
    places[index] = { copy.at, copy.id }
  end
  return places, copies
end

function verbs.find()
  return with_places({ (waiting_under(request.topic, request.key)) })
end

-- A hash has no order, so this looks at every key of the namespace, a few at a time.
function verbs.keys_starting()
  local pattern = string.gsub(request.start, '[\\*?[%]]', '\\%0') .. '*'
  local cursor, keys = request.cursor, {}
  for _ = 1, SCANS_AT_ONCE do
    local page = redis.call('HSCAN', KEYED, cursor, 'MATCH', pattern, 'COUNT', request.limit)
    cursor = page[1]
    for index = 1, #page[2], 2 do
      keys[#keys + 1] = page[2][index]
    end
    if cursor == '0' or #keys >= request.limit then
      break
    end
  end
  return { keys, cursor }
end

function verbs.reschedule()
  local copy = waiting_under(request.topic, request.key)
  if not copy or copy.id ~= request.id then
    return false
  end
  copy.at = now + request.wait
  save({ copy })
  redis.call('HSET', RECORDS, copy.id, ARGV[RECORDS_AFTER + 1])
  announce()
  return true
end

function verbs.waiting()
  local line = request.topic .. '/' .. request.group
  local after = '(' .. position(line, request.after_ms) .. ' ' .. request.after_id
  return with_places(with_records(load_range(after, through(line, request.until_ms), request.limit)))
end

local function topic_after(entry)
  local found = redis.call('ZRANGEBYLEX', SCHEDULE, '(' .. entry, '+', 'LIMIT', 0, 1)[1]
  return found and string.match(found, '^[^/]+')
end

function verbs.topics()
  local topics, topic = {}, topic_after('')
  while topic do
    table.insert(topics, topic)
    topic = topic_after(topic .. '/~')
  end
  return topics
end

local function replace(line)
  local replaced, withdrawn, records = {}, {}, {}
  for _, copy in ipairs(load_leased(request.successors)) do
    local wait, dead = unpack(request.fates[copy.index])
    if copy.key == '-' and not dead then
      table.insert(withdrawn, copy)
    else
      -- A dead letter keeps its last lease, as the handle to drop or replay it by.
      copy.line, copy.token = dead and line .. '/dead' or line, dead and copy.token or '0'
      copy.at, copy.handouts = now + wait, 0
      table.insert(replaced, copy)
      push(records, copy.id, ARGV[RECORDS_AFTER + copy.index])
    end
  end
  delete(withdrawn)
  save(replaced)
  call_with('HSET', RECORDS, records)
end

local function renew()
  local renewed, indexes = {}, {}
  for _, copy in ipairs(load_leased(request.renewals)) do
    if not is_dead(copy) then
      copy.at = now + request.lease_ms
      table.insert(renewed, copy)
      table.insert(indexes, copy.index)
    end
  end
  save(renewed)
  return indexes
end

-- The earliest that are due for an inbox. A topic's only group needs no copy, and takes the message itself.
local function load_ready(topic, groups, line, limit)
  if has_several(groups) then
    fan_out(topic, groups, request.claims)
    return load_due(line, limit)
  end
  local ready, own = load_due(topic .. '/', limit), load_due(line, limit)
  if #own == 0 then
    return ready
  end
  local merged, next_ready, next_own = {}, 1, 1
  for index = 1, math.min(limit, #ready + #own) do
    if not own[next_own] or ready[next_ready] and ready[next_ready].at < own[next_own].at then
      merged[index], next_ready = ready[next_ready], next_ready + 1
    else
      merged[index], next_own = own[next_own], next_own + 1
    end
  end
  return merged
end

function verbs.exchange()
  local topic, line = request.topic, request.topic .. '/' .. request.group
  delete(load_leased(request.acks))
  replace(line)
  local groups = groups_of(topic)
  local answer = { renewed = renew(), claimed = {}, groups = groups }
  announce()
  if request.claims == 0 or not groups[request.group] then
    return answer
  end

  local held = line .. '/held'
  local due = load_due(held, request.claims)
  for _, copy in ipairs(load_ready(topic, groups, line, request.claims - #due)) do
    due[#due + 1] = copy
  end
  local claimed = with_records(due)
  for index, copy in ipairs(claimed) do
    answer.claimed[2 * index - 1], answer.claimed[2 * index] = copy.id, COUNT_TEXT[copy.handouts]
    copy.line, copy.at = held, now + request.lease_ms
    copy.token, copy.handouts = request.token, copy.handouts + 1
  end
  save(claimed)
  local soonest = math.min(next_time(topic .. '/'), next_time(line), next_time(held))
  if soonest < NEVER then
    answer.wait = soonest - now
    set_alarm(1, answer.wait)
  end
  return answer, claimed
end

function verbs.undo_claim()
  local line = request.topic .. '/' .. request.group
  local held = line .. '/held'
  local after = through(held, now)
  repeat
    local page, undone = load_range(after, through(held, NEVER), request.batch_size), {}
    for _, copy in ipairs(page) do
      after = '(' .. copy.entry
      if copy.token == request.token then
        copy.line, copy.at, copy.token, copy.handouts = line, now, '0', copy.handouts - 1
        table.insert(undone, copy)
      end
    end
    save(undone)
  until #page == 0
  return true
end

function verbs.leased_copy()
  local copy, line = load({ request.id })[1], request.topic .. '/' .. request.group
  if copy and (copy.line == line .. '/held' or copy.line == line .. '/dead') then
    return copy.token, with_records({ copy })
  end
  return false
end

function verbs.holds()
  local indexes = {}
  for _, copy in ipairs(load_leased(request.leases)) do
    if copy.key ~= '-' then
      table.insert(indexes, copy.index)
    end
  end
  return indexes
end

function verbs.inboxes()
  local inboxes = {}
  for _, topic in ipairs(redis.call('HKEYS', INBOXES)) do
    for group in pairs(groups_of(topic)) do
      table.insert(inboxes, { group, topic })
    end
  end
  return inboxes
end

-- Counts the first topic after `request.after` that has messages.
function verbs.count_topic()
  local topic = topic_after(request.after)
  if not topic then
    return false
  end
  local uncopied, groups = topic .. '/', groups_of(topic)
  local answer = { topic = topic, waiting = {}, groups = {}, parked = next(groups) and 0 or count(uncopied, 0, now) }
  local from = now + 1
  for band, bound in ipairs(request.bounds) do
    local to = band < #request.bounds and now + bound or NEVER
    local waiting = count(uncopied, from, to)
    for group in pairs(groups) do
      waiting = waiting + count(uncopied .. group, from, to)
    end
    answer.waiting[band], from = waiting, to + 1
  end
  for group in pairs(groups) do
    local line = uncopied .. group
    local function ready_by(time)
      return count(uncopied, 0, time) + count(line, 0, time) + count(line .. '/held', 0, time)
    end
    local unattended = ready_by(now - request.unattended_ms) > 0 and count(line .. '/held', now + 1, NEVER) == 0
    answer.groups[group] = { ready_by(now), count(line .. '/dead', 0, NEVER), unattended }
  end
  return answer
end

function verbs.dead_letters()
  local line = request.topic .. '/' .. request.group .. '/dead'
  local after = '(' .. position(line, request.after_ms) .. ' ' .. request.after_id
  local letters, answer = with_records(load_range(after, through(line, request.until_ms), request.batch_size)), {}
  for index, letter in ipairs(letters) do
    answer[index] = { letter.at, letter.id, letter.token }
  end
  return answer, letters
end

function verbs.remove_some()
  local topic, line = request.topic, request.topic .. '/' .. request.group
  local groups = groups_of(topic)
  if not groups[request.group] then
    return true
  end
  fan_out(topic, groups, request.batch_size)
  local unfinished = next_time(topic .. '/') <= now
  for _, part in ipairs({ line, line .. '/held', line .. '/dead' }) do
    delete(load_range('[' .. part .. ' ', through(part, NEVER), request.batch_size))
    unfinished = unfinished or next_time(part) < NEVER
  end
  if unfinished then
    return false
  end
  delete_inbox(request.group, topic)
  announce()
  return true
end

function verbs.move_some()
  local topic = request.topic
  if not groups_of(topic)[request.group] then
    return true
  end
  local unfinished = false
  for _, state in ipairs({ '', '/held', '/dead' }) do
    local line = topic .. '/' .. request.group .. state
    local copies = load_range('[' .. line .. ' ', through(line, NEVER), request.batch_size)
    for _, copy in ipairs(copies) do
      copy.line = topic .. '/' .. request.to .. state
      if state == '/held' then -- End the lease: its worker would store a retry under the old name.
        copy.token = '0'
      end
    end
    save(copies)
    unfinished = unfinished or next_time(line) < NEVER
  end
  if not unfinished then
    delete_inbox(request.group, topic)
    add_inbox(request.to, topic)
  end
  announce()
  return not unfinished
end

local answer, copies = verbs[ARGV[1]]()
local reply = { cjson.encode(answer) }
for index, copy in ipairs(copies or {}) do
  reply[index + 1] = copy.record
end
return reply
