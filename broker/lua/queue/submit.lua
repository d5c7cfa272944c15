-- Admits jobs as runs.
--
-- args: jobs (each a `Header`), bytes (their total size), intake? (the queue whose lock to free), receipt?,
--   detached? (see runs/files)
-- blobs: each job in arq's format
-- returns: `_Submitted` JSON
--
-- Jobs from intake are in Redis already, so they are never refused.
--include queue/enqueue
--include queue/backpressure
--include receipt

local RUN_BYTES = 1000
-- Redis searches a thread's queue to remove a run from it, so its length has a limit.
local MOST_ON_THREAD = 50000

local full = false
if args.intake then
  call('DEL', KEY.intake_lock .. args.intake)
else
  full = not take_memory(args.bytes + #args.jobs * RUN_BYTES)
end

local room, limits = {}, {}
local function refusal(job)
  local queue = job.queue
  if full then return 'memory', '' end
  if job.thread_key and call('LLEN', KEY.thread_runs .. job.thread_key) >= MOST_ON_THREAD then
    return 'thread_full', digits(MOST_ON_THREAD)
  end
  if not room[queue] then
    limits[queue] = max_backlog(queue)
    room[queue] = limits[queue] - tonumber(call('HGET', KEY.backlog, queue) or 0)
  end
  if room[queue] <= 0 then return 'backlog', digits(limits[queue]) end
end

-- Returns the id of a thread's unfinished replacement or retry. A retry that waits its turn learns of no later fork.
local function run_going_back(thread_key)
  for _, id in ipairs(call('LRANGE', KEY.thread_runs .. thread_key, 0, -1)) do
    local rewind, retry_of = unpack(call('HMGET', KEY.run .. id, 'rewind', 'retry_of'))
    if rewind or retry_of then return id end
  end
end

-- A fork or a retry is admitted only if it knows of all the other attempts, and none is at work beside it.
local function admit_attempt(job, payload)
  if call('EXISTS', KEY.run .. job.id) == 1 then return admit(job, payload) end
  local origin, last = unpack(job.last_fork)
  local has_rival = job.rival and call('HEXISTS', KEY.run .. job.rival, 'status') == 1
  if has_rival or (call('LINDEX', KEY.forks .. origin, -1) or '') ~= last then return 'forked', '' end
  if job.thread_length then
    local other = run_going_back(origin)
    if other then return 'going_back', other end
    if call('LLEN', KEY.thread_log .. origin) > job.thread_length then return 'forked', '' end
  end
  local outcome, id, is_new = admit(job, payload)
  if job.origin and outcome == 'accepted' then
    call('RPUSH', KEY.forks .. origin, id)
    call('PERSIST', KEY.forks .. origin)
  end
  return outcome, id, is_new
end

local function submit(job, payload)
  if job.stock then
    -- It may have been run and deleted since intake read it.
    if not call('ZSCORE', KEY.queue .. job.queue, job.id) then return 'accepted', job.id end
    return admit(job, payload)
  end

  local retried = job.retry_of and load_run(job.retry_of)
  if retried and retried.tenant ~= job.tenant then retried = nil end  -- it took the id of an archived run
  if retried and retried.retried_as then return 'accepted', retried.retried_as end
  local refused, detail = refusal(job)
  if refused and call('EXISTS', KEY.run .. job.id) == 0 then return refused, detail end
  local outcome, id, is_new = (job.last_fork and admit_attempt or admit)(job, payload)
  if is_new then room[job.queue] = room[job.queue] - 1 end
  if retried and outcome == 'accepted' then save(retried, 'retried_as', id) end
  return outcome, id
end

local outcomes, interrupted = {}, {}
for i, job in ipairs(args.jobs) do
  local is_repeat = job.digest and call('EXISTS', KEY.run .. job.id) == 1 or nil
  local outcome, detail = submit(job, ARGV[i + 1])
  if job.on_busy == 'steer' and outcome == 'accepted' then detail = run_of_message(job.id) end
  outcomes[i] = {outcome = outcome, detail = detail, is_repeat = is_repeat}
  if job.on_busy == 'interrupt' and call('LLEN', KEY.thread_runs .. job.thread_key) > 2 then
    interrupted[job.thread_key] = true
  end
end
return cjson.encode({outcomes = outcomes, interrupted = interrupted})
