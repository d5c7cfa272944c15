-- Finds the newest threads whose name has a prefix, by merging the indexes by time that can have any.
--
-- args: tenant? (by default all), prefix, at and key (the place to begin after), limit
-- returns: the time and member of each, newest first
--include runs/thread_index

local function indexes()
  if not args.tenant then return {KEY.threads} end
  if args.prefix == '' then return {KEY.tenant_threads .. args.tenant} end
  return ranges_with_prefix(args.tenant, args.prefix)
end

-- Returns the first number from `low` up to `high` for which `holds` is true, as it must then be for the rest.
local function bisect(low, high, holds)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if holds(middle) then high = middle else low = middle + 1 end
  end
  return low
end

-- Any number of threads can have the same time, and then their keys give the order.
local function first_rank(index)
  return bisect(call('ZCOUNT', index, '(' .. args.at, '+inf'), call('ZCOUNT', index, args.at, '+inf'), function(rank)
    return read_index_member(call('ZREVRANGE', index, rank, rank)[1]) < args.key
  end)
end

-- Returns a function that gives an index's next thread with the prefix. Most indexes are asked for only one, so it
-- reads more at a time only as it goes on.
local function reader_of(index)
  local rank, members, taken = first_rank(index), {}, 0
  return function()
    repeat
      if taken == #members then
        members, taken = call('ZREVRANGE', index, rank, rank + 2 * #members), 0
        if #members == 0 then return nil end
        rank = rank + #members
      end
      taken = taken + 1
    until string.sub(members[taken], KEY_LENGTH + 1, KEY_LENGTH + #args.prefix) == args.prefix
    return members[taken], call('ZSCORE', index, members[taken])
  end
end

local heads = {}  -- the next thread of each index, the newest last

local function advance(read)
  local member, score = read()
  if not member then return end
  local at = tonumber(score)
  local place = bisect(1, #heads + 1, function(i)
    return heads[i].at > at or heads[i].at == at and heads[i].member > member
  end)
  table.insert(heads, place, {at = at, score = score, member = member, read = read})
end

for _, index in ipairs(indexes()) do advance(reader_of(index)) end
local reply = {}
while #heads > 0 and #reply < 2 * args.limit do
  local head = table.remove(heads)
  reply[#reply + 1] = head.score
  reply[#reply + 1] = head.member
  advance(head.read)
end
return reply
