-- What operators allow each tenant.

local function spend_key()
  return KEY.tenant_spend .. math.floor(now / 86400000)
end

local function caps_of(tenant)
  local own, default = unpack(call('HMGET', KEY.tenant_caps, tenant, ''))
  return cjson.decode(own or default or '{}')
end

-- How many more runs the tenant may have running, and whether it has spent its day's money.
local function allowance(tenant)
  if not tenant or tenant == '' then return math.huge, false end
  local caps, slots = caps_of(tenant), math.huge
  if caps.concurrency then slots = caps.concurrency - tonumber(call('HGET', KEY.tenant_running, tenant) or 0) end
  return slots, caps.daily_spend ~= nil and tonumber(call('HGET', spend_key(), tenant) or 0) >= caps.daily_spend
end
