-- Comes before every script. All times are Redis's own.
local call = redis.call
local args = cjson.decode(ARGV[1])
local clock = call('TIME')
local now_us = tonumber(clock[1]) * 1000000 + tonumber(clock[2])
local now = math.floor(now_us / 1000)

-- Rises with every use, so that things done in one script keep their order.
local function stamp()
  now_us = now_us + 1
  return now_us
end

-- Lua's own conversion keeps only 14 digits.
local function digits(number)
  return string.format('%.0f', number)
end

-- A full Redis refuses a script's first write only, and never a delete. Work under way must go on,
-- since finishing is what lets memory be freed.
local function go_on_when_full()
  call('DEL', KEY.scratch)
end

-- Reads a reply of alternating names and values. An empty value counts as absent.
local function to_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do
    if flat[i + 1] ~= '' then fields[flat[i]] = flat[i + 1] end
  end
  return fields
end
