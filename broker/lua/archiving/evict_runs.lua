-- Removes a batch of the runs that the archive has, and that have stayed long enough.
--
-- args: keep_hot, keep_archive?
-- returns: `Progress` JSON
--include runs/delete
--include runs/eviction
--include groups

go_on_when_full()
local BATCH = 100
local groups = groups_of(KEY.results)

-- Tracing finds runs by their results. One that it has yet to reach is filed now, to be traced from the archive.
local traced_up_to = call('GET', KEY.untraced_cursor)
local function file_for_tracing(run)
  local untraced = KEY.untraced .. run.queue .. ':' .. (run.agent or '')
  local entry = run.result or digits(run.finished / 1000) .. '-0'
  if is_after(entry, traced_up_to) and call('EXISTS', untraced) == 1 then call('ZADD', untraced, now, run.id) end
end

-- A list of forks is kept for as long as the archive keeps the last of them.
local function expire_forks(run)
  local list = KEY.forks .. run.origin
  if call('LINDEX', list, -1) == run.id then call('PEXPIRE', list, args.keep_archive) end
end

local due = call('ZRANGEBYSCORE', KEY.hot, '-inf', eviction_cutoff(args.keep_hot), 'LIMIT', 0, BATCH)
for _, id in ipairs(due) do
  local run = load_run(id)
  if run and run.kept_until and not call('ZSCORE', KEY.unarchived, id) then
    if traced_up_to then file_for_tracing(run) end
    if run.result and #owed_to(KEY.results, groups, run.result) == 0 then call('XDEL', KEY.results, run.result) end
    if run.origin and args.keep_archive then expire_forks(run) end
    remove_run(run)
    leave_marker(run)
  end
  call('ZREM', KEY.hot, id)
end
return cjson.encode({more = #due == BATCH})
