--include queue/lanes
--include runs/requests
--include runs/delete
--include runs/files
-- A steering message is an ordinary run that waits on its thread, until the run ahead of it takes it in. If that never
-- happens, its turn comes like any other's. So no way of ending a run, in any release, can lose it.

-- Offers a run that has just joined its thread's line to the run ahead of it.
local function offer_message(message, active)
  if message.rewind or message.agent ~= active.agent or message.queue ~= active.queue then return end
  save(message, 'steers', 1)
  local ahead = KEY.run .. call('LINDEX', KEY.thread_runs .. message.thread_key, -2)
  if call('EXISTS', ahead) == 1 then call('HSET', ahead, 'steered', 1) end
  save(active, 'steered', 1)
  if active.owner then call('RPUSH', KEY.wakeups .. holder_of(active.owner), CONST.WAKEUP_STEERED .. active.id) end
end

-- Returns the id of the run that has a message, or else of the active run that it waits behind.
local function run_of_message(id)
  local run = to_table(call('HGETALL', KEY.run .. id))
  return run.alias or run.steers and not run.finished and call('LINDEX', KEY.thread_runs .. run.thread_key, 0) or id
end

-- Returns the message that is next behind a thread's active run, unless it has been cancelled.
local function next_message(run)
  local line = call('LRANGE', KEY.thread_runs .. run.thread_key, 0, 1)
  local message = line[1] == run.id and line[2] and load_run(line[2])
  if message and message.steers and not (message.owner or message.verdict) then return message end
end

-- Has a ticket last as long as the run that took its message. A version 1 worker would see to neither of them.
local function keep_ticket(run, ticket)
  append_word(run, 'tickets', ticket)
  require_version_2(run)
end

-- Leaves nothing of the message but its id, as an alias of the run, so that it cannot be submitted twice.
local function take_message(run, message)
  dequeue(message)
  call('LREM', KEY.thread_runs .. run.thread_key, 1, message.id)
  remove_run(message)
  call('DEL', KEY.arq_job .. message.id)
  call('HSET', KEY.run .. message.id, 'alias', run.id, 'digest', message.digest or '')
  keep_ticket(run, message.id)
  if message.stock then
    set_timer(message, nil)
    append_word(run, 'aliases', message.queue .. ':' .. message.id)
  else
    call('ZREM', KEY.queue .. message.queue, message.id)
  end
  if message.secrets then add_secrets(run, message.secrets) end
  run.secrets = run.secrets or message.secrets
  for _, channel in ipairs({KEY.exited .. message.id, KEY.events .. message.id, KEY.exited .. run.id}) do
    call('PUBLISH', channel, '')
  end
end
