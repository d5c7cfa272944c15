-- The run hash.
--   v queue agent tenant thread thread_key on_busy preview digest    what was submitted
--   status created ready started finished                   where it stands; times in microseconds
--   due expires       when a delayed run may start, and by when a run must; milliseconds
--   lane              the lane that it is ready in, as agent:kind:tenant
--   owner             the token of the claim that may write; `<holder>/<random>`
--   salt              signs its callback ids; the random part of its first owner, since Lua has no secret of its own
--   seq               its last event
--   mail              counts what reached its inbox: decisions, children's results, callbacks, a forced ending
--   kept_by           the owner that last parked it, if that worker kept it in memory
--   offered           the `seq` at which it was offered to that worker
--   news              for such a run, the first ids that have reached its inbox since it was last claimed
--   verdict           its forced ending, as JSON, for its next holder to carry out; with `public_error`, `blocked`
--   hooks             the kinds of middleware hook that guard it
--   crashes takeover  holders that died since it last made progress; whether the latest did
--   declined_by declined_seq declined_at declined_until     builds that could not go on from that event; milliseconds
--   parent lineage doubts tokens_left cost_left             for sub-agents
--   context_of        the ancestor whose job holds this sub-agent's context, where that is too large to copy
--   answered_by       the job that last answered it with a context, which is then the family's; see `job` in its inbox
--   secrets           JSON, on a family's first run, until it ends
--   files             the ids of the files that have been put in its inbox
--   asked keys        whether it has asked for a person or a callback; the business keys that it has taken
--   indexed           set if its thread joined the index as it was submitted. If not, that is made sure of as it ends
--   stock             set if a stock arq client enqueued it, and so may ask arq for its result
--   aliases           stock jobs that became answers to its questions, and so share its result
--   alias             on such a job's own hash: the run that it answered
--                     An archived run whose id can be sent again leaves such a hash too, naming itself
--   answered          beside `alias`: the id of the question
--   steers steered    it is a steering message; one has waited behind it
--   tickets           the steering messages that it has taken, whose hashes have become aliases too
--   retry_of          the run that it retries
--   origin            names the list of forks that it is in
--   rewind            JSON: the message that it replaces, or what its parent has gone back before
--   result kept_until under an archive: its entry in the results stream; when it would have expired without one
--   replicated        has no meaning: server/prove.lua writes to it, so that a WAIT has a write to wait for
--   note reason tokens cost retried_as tool_failed          for listings

-- A score that is never due. A stock client needs an unfinished job to stay in its queue.
local NEVER = 99999999999999

local function load_run(id)
  local run = to_table(call('HGETALL', KEY.run .. id))
  if not run.status then return nil end
  run.id = id
  return run
end

-- Takes names and values in turn. The empty string clears a field.
local function save(run, ...)
  local changes = {...}
  for i = 1, #changes, 2 do
    run[changes[i]] = changes[i + 1] ~= '' and changes[i + 1] or nil
  end
  call('HSET', KEY.run .. run.id, ...)
end

-- Has workers of version 1 leave the run alone.
local function require_version_2(run)
  if tonumber(run.v) < 2 then save(run, 'v', 2) end
end

local function append_word(run, field, word)
  save(run, field, (run[field] or '') .. word .. '\n')
end

local function words(list)
  return string.gmatch(list or '', '[^\n]+')
end

local function set_status(run, status, ...)
  if run.status ~= status then
    call('ZREM', KEY.index .. 'status:' .. run.status, run.id)
    call('ZADD', KEY.index .. 'status:' .. status, run.created, run.id)
  end
  save(run, 'status', status, ...)
end

local function set_timer(run, due)
  call('ZADD', KEY.queue .. run.queue, due or NEVER, run.id)
end

-- Whether the run can go on, and waits only for the worker that keeps it to take it.
local function is_offered(run)
  return run.status == 'waiting' and run.offered ~= nil and tonumber(run.offered) == tonumber(run.seq)
end

local function holder_of(owner)
  return string.match(owner, '^(.*)/')
end

local function indexes_of(status, agent, tenant)
  local names = {'all', 'status:' .. status, 'agent:' .. (agent or '')}
  if tenant then names[4] = 'tenant:' .. tenant end
  return names
end

-- The run, if the tenant in `args` may see it.
local function visible_run(id)
  local run = load_run(id)
  if run and (args.any_tenant or run.tenant == args.tenant) then return run end
end
