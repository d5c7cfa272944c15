-- Reads how one run stands.
--
-- args: id, tenant or any_tenant
-- returns: `_Described` JSON, or nil if there is no such run
--include runs/info

local alias, answered = unpack(call('HMGET', KEY.run .. args.id, 'alias', 'answered'))
local run = visible_run(alias or args.id)
if not run then return nil end
local open_requests = call('ZCOUNT', KEY.pending .. 'run:' .. run.id, '(' .. digits(now), '+inf')
local info = describe(run)
info.answered = answered or nil
return cjson.encode({run = info, open_requests = open_requests})
