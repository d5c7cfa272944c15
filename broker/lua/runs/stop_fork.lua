-- Cancels an origin's unfinished fork, if it has one. Only the last in its list can be unfinished.
--
-- args: origin, error
--include queue/lanes

local id = call('LINDEX', KEY.forks .. args.origin, -1)
local run = id and load_run(id)
if run and not run.thread_key then  -- a retry in the thread waits its turn there
  go_on_when_full()
  force_ending(run, {status = 'cancelled', error = args.error})
end
