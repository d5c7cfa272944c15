--include runs/archive
-- The threads that Redis has, by when each was last sent a message, and by name.
--
-- A thread's key is a digest, so each member spells out the rest. By time it is `<key><name> TAB <tenant>`, which
-- orders equal times by key, as the archive does. By name it is `<name> TAB <key>`. No tenant is the empty one.
--
-- A tenant's names are also cut into ranges of a few hundred, each with an index by time of its own. The threads that
-- have a prefix fill neighbouring ranges, so the newest are found without reading the others, however old they all are.

local KEY_LENGTH = 32

local function index_member(key, name, tenant)
  return key .. name .. '\t' .. (tenant or '')
end

-- Returns the key, name and tenant.
local function read_index_member(member)
  local name, tenant = string.match(string.sub(member, KEY_LENGTH + 1), '^(.*)\t(.*)$')
  return string.sub(member, 1, KEY_LENGTH), name, tenant ~= '' and tenant or nil
end

-- Returns a range's index by time. `start` is its first member by name, or nil for the tenant's first range.
local function range_index(tenant, start)
  return KEY.thread_range .. tenant .. '\t' .. string.sub(start or '', -KEY_LENGTH)
end

-- Returns the index by time, and the start, of the range that a member by name or a prefix falls in.
local function range_of(tenant, named)
  local start = call('ZRANGE', KEY.thread_range_starts .. tenant, '[' .. named, '-', 'BYLEX', 'REV', 'LIMIT', 0, 1)[1]
  return range_index(tenant, start), start
end

local function ranges_with_prefix(tenant, prefix)
  local ranges = {(range_of(tenant, prefix))}
  local starts = call('ZRANGE', KEY.thread_range_starts .. tenant, '(' .. prefix, '(' .. prefix .. '\255', 'BYLEX')
  for i, start in ipairs(starts) do ranges[i + 1] = range_index(tenant, start) end
  return ranges
end

-- Makes a new range of the later half of a full one's names.
local function split_range(tenant, start)
  local half, members, scored = CONST.THREADS_IN_A_RANGE / 2, {}, {}
  local names = call('ZRANGE', KEY.threads_by_name .. tenant, '[' .. (start or ''), '+', 'BYLEX', 'LIMIT', half, half)
  for i, named in ipairs(names) do
    members[i] = index_member(string.sub(named, -KEY_LENGTH), string.sub(named, 1, -KEY_LENGTH - 2), tenant)
  end
  for i, score in ipairs(call('ZMSCORE', KEY.threads, unpack(members))) do
    scored[2 * i - 1], scored[2 * i] = score, members[i]
  end
  call('ZADD', range_index(tenant, names[1]), unpack(scored))
  call('ZREM', range_index(tenant, start), unpack(members))
  call('ZADD', KEY.thread_range_starts .. tenant, 0, names[1])
end

-- Moves a thread forward to the time `at`, in microseconds. `run` has its `thread_key`, `thread` and `tenant`.
local function index_thread(run, at)
  local member, tenant = index_member(run.thread_key, run.thread, run.tenant), run.tenant or ''
  local score, named = digits(at), run.thread .. '\t' .. run.thread_key
  local range, start = range_of(tenant, named)
  call('ZADD', KEY.threads, 'GT', score, member)
  call('ZADD', KEY.tenant_threads .. tenant, 'GT', score, member)
  if call('ZADD', range, 'GT', score, member) == 0 then return end
  call('ZADD', KEY.threads_by_name .. tenant, 0, named)
  if call('ZCARD', range) == CONST.THREADS_IN_A_RANGE then split_range(tenant, start) end
end

-- A range that began with the thread begins with its next one, so that no name outlasts an erasure.
local function unindex_thread(key, name, tenant)
  tenant = tenant or ''
  local member, named = index_member(key, name, tenant), name .. '\t' .. key
  if call('ZREM', KEY.threads, member) == 0 then return end
  local range, start = range_of(tenant, named)
  call('ZREM', range, member)
  call('ZREM', KEY.tenant_threads .. tenant, member)
  call('ZREM', KEY.threads_by_name .. tenant, named)
  if start ~= named then return end
  call('ZREM', KEY.thread_range_starts .. tenant, named)
  if call('EXISTS', range) == 0 then return end
  start = call('ZRANGE', KEY.threads_by_name .. tenant, '(' .. named, '+', 'BYLEX', 'LIMIT', 0, 1)[1]
  call('ZADD', KEY.thread_range_starts .. tenant, 0, start)
  call('RENAME', range, range_index(tenant, start))
end

local function is_in_redis(key)
  return call('EXISTS', KEY.thread_log .. key, KEY.thread_runs .. key) > 0
end

-- A thread has no more runs. It is left for the archive or, with none, to expire in `keep` milliseconds.
local function rest_thread(run, keep)
  if has_archive() then return list_idle_thread(run.thread_key, run) end
  for _, prefix in ipairs({KEY.thread_log, KEY.thread_base, KEY.thread_files}) do
    call('PEXPIRE', prefix .. run.thread_key, keep)
  end
end
