--include queue/tenants
--include runs/requests
--include runs/threads
--include runs/archive
--include runs/files
--include runs/steering
--include runs/thread_index
-- A job becomes a run. `job` is a `Header` from enqueue.py.

local THREAD_BUSY = {status = 'failed', error = 'Its thread had an active run, and on_busy is "reject".'}
local OTHER_AGENT = {status = 'failed', error = "Its thread was waiting for the answer to another agent's question."}
local ALIAS_TTL = 86400000

local function active_run(thread_key)
  local id = thread_key and call('LINDEX', KEY.thread_runs .. thread_key, 0)
  return id and load_run(id)
end

-- The run is due. It becomes ready, unless it has to wait for its thread.
local function arrive(run)
  set_timer(run, run.expires)
  if not run.thread_key then return enqueue(run) end
  local active = active_run(run.thread_key)
  if active and run.on_busy == 'reject' then return force_ending(run, THREAD_BUSY) end
  call('RPUSH', KEY.thread_runs .. run.thread_key, run.id)
  index_thread(run, stamp())
  if not active then
    share_thread_files(run)
    call('PERSIST', KEY.thread_log .. run.thread_key)
    call('PERSIST', KEY.thread_base .. run.thread_key)
    enqueue(run)
  elseif run.on_busy == 'interrupt' then
    force_ending(active, INTERRUPTED)
    interrupt_waiting(run)
  end
end

-- Makes the job the answer to a question that its thread's active run has open.
-- Returns 'answered'; 'other_agent' if the job is not for the agent that asked; or nil if there is no question.
local function answer_instead(job, payload, active)
  local asker, request = open_question(active.id)
  if not asker or asker.verdict or active.verdict then return nil end
  local asked_by = cjson.decode(call('HGET', KEY.inbox .. asker.id, 'ask:' .. request)).agent
  if job.agent ~= active.agent and job.agent ~= asked_by then return 'other_agent' end
  if job.has_context then
    call('HSET', KEY.inbox .. active.id, 'job', payload)
    call('HSET', KEY.run .. active.id, 'answered_by', job.id)
  end
  if job.secrets then add_secrets(asker, job.secrets) end
  if job.files then add_files(asker, job.files) end
  decide_request(asker, request, job.answer)
  index_thread(active, stamp())
  call('HSET', KEY.run .. job.id, 'alias', active.id, 'answered', request, 'digest', job.digest or '')
  if job.on_busy == 'steer' then keep_ticket(active, job.id) else call('PEXPIRE', KEY.run .. job.id, ALIAS_TTL) end
  if job.stock then
    call('ZADD', KEY.queue .. job.queue, NEVER, job.id)
    call('DEL', KEY.arq_job .. job.id)
    append_word(load_run(active.id), 'aliases', job.queue .. ':' .. job.id)
  end
  return 'answered'
end

local COPIED = {
  'queue', 'agent', 'tenant', 'thread', 'thread_key', 'on_busy', 'preview', 'digest', 'parent', 'lineage', 'doubts',
  'context_of', 'retry_of', 'secrets', 'origin', 'rewind',
}

local function create(job, payload)
  -- A version 1 worker would let the run expire, and take an archived thread for a new one.
  local run = {id = job.id, v = math.max(job.v or 1, has_archive() and 2 or 1), status = 'queued', created = stamp()}
  local fields = {'v', run.v, 'status', run.status, 'created', run.created}
  local function set(name, value)
    run[name] = value
    fields[#fields + 1] = name
    fields[#fields + 1] = value
  end
  for _, name in ipairs(COPIED) do
    if job[name] then set(name, job[name]) end
  end
  if job.stock then set('stock', 1) end
  if job.thread_key and not job.delay then set('indexed', 1) end
  if job.delay then set('due', now + job.delay) end
  if job.expires then set('expires', (run.due or now) + job.expires) end
  if job.prefix then set('seq', #job.prefix) end
  call('HSET', KEY.run .. run.id, unpack(fields))
  if job.files then add_files(run, job.files) end

  for seq, event in ipairs(job.prefix or {}) do call('XADD', KEY.events .. run.id, seq .. '-0', 'data', event) end
  for _, index in ipairs(indexes_of(run.status, run.agent, run.tenant)) do
    call('ZADD', KEY.index .. index, run.created, run.id)
  end
  if payload ~= '' then call('SET', KEY.arq_job .. run.id, payload) else call('DEL', KEY.arq_job .. run.id) end
  return run
end

-- Returns an outcome, the id of the run that stands for the job, and whether it is new. Admitting twice changes nothing.
local function admit(job, payload)
  local known = call('HMGET', KEY.run .. job.id, 'status', 'alias', 'digest')
  if known[1] or known[2] then
    if job.digest and known[3] ~= job.digest then return 'mismatch', job.id end
    return 'accepted', known[2] or job.id
  end

  local active = not job.delay and active_run(job.thread_key)
  if active then
    local answer = job.answer and answer_instead(job, payload, active)
    if answer == 'answered' then return 'accepted', active.id end
    if answer and not job.stock then return answer, active.id end
    if answer then job.forced_ending = OTHER_AGENT end
    if job.on_busy == 'reject' and not job.stock then return 'busy', active.id end
  end

  local cap = job.tenant and not (job.stock or job.parent) and refusing_cap(job.tenant)
  if cap then return 'over_budget', cap end

  local run = create(job, payload)
  run.place = job.place
  local aborted = job.stock and call('ZREM', KEY.arq_abort, job.id) == 1
  if job.forced_ending or aborted then
    set_timer(run, nil)
    force_ending(run, job.forced_ending or CANCELLED)
  elseif run.due then
    set_timer(run, run.due)
  else
    arrive(run)
    if active and job.on_busy == 'steer' then offer_message(run, active) end
  end
  return 'accepted', job.id, true
end
