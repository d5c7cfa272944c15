-- Cancels a run, which stops its sub-agents too. One with no holder is given to the caller to end, so that no worker
-- is needed, unless a live worker can screen its input first.
--
-- args: id, tenant, owner, lease, error?, in_turn? (see `Run.cancel`), receipt?
-- returns: {`_Cancelled` in commands.py, and what `take` returns if the run is the caller's to end}
--include queue/leases
--include queue/workers
--include receipt

local run = visible_run(args.id)
if not run then return {cjson.encode({outcome = 'missing'})} end
if run.finished then return {cjson.encode({outcome = 'ended'})} end
go_on_when_full()

if run.owner == args.owner then  -- asked again, after a lost reply
  drop_claim(run)
  run.owner = nil
end

local ending = {status = 'cancelled', error = args.error}
if args.in_turn and run.thread_key and (call('LPOS', KEY.thread_runs .. run.thread_key, run.id) or 0) > 0 then
  call('HSETNX', KEY.run .. run.id, 'verdict', cjson.encode(ending))
  return {cjson.encode({outcome = 'told'})}
end
local is_for_worker = not run.owner and awaits_screening(run) and is_served(run.queue, run.agent)
if is_for_worker then require_version_2(run) end  -- a version 1 worker would store the input
if run.owner or is_for_worker or tonumber(run.v) > FORMAT then
  if run.verdict and not (run.owner or run.lane) then enqueue(run) end  -- it was to end in its turn
  force_ending(run, ending)
  return {cjson.encode({outcome = 'told'})}
end
if not run.verdict then save(run, 'verdict', cjson.encode(ending), 'mail', tonumber(run.mail or 0) + 1) end
dequeue(run)
call('ZADD', KEY.leases, now + args.lease, holder_of(args.owner))
return {cjson.encode({outcome = 'yours'}), take(run, args.owner)}
