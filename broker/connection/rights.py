"""The commands, keys and channels that runlane uses. A test holds the list to the code, and the manual to the list."""

from collections.abc import Iterator

from runlane.broker.connection.client import Broker
from runlane.broker.connection.scripts import Script
from runlane.broker.keys import Keys

_CHECK = Script("server/check_rights")

# Redis checks a command only with well-formed arguments, so they are grouped by those. `k` is a key, `c` a channel.
_COMMANDS_BY_ARGUMENTS = {
    "": "DBSIZE EXEC MULTI PING TIME UNSUBSCRIBE UNWATCH",
    "0": "SCAN",
    "0 0": "EVAL EVALSHA",
    "c": "SUBSCRIBE",
    "c 0": "PUBLISH",
    "k": "DEL EXISTS GET HGETALL HKEYS HLEN HRANDFIELD HVALS INCR LLEN LPOP MGET PERSIST PTTL SCARD SPOP SRANDMEMBER "
    "STRLEN TYPE UNLINK WATCH XINFO|GROUPS XINFO|STREAM ZCARD ZRANDMEMBER",
    "k k": "COPY RENAME",
    "k 0": "EXPIRE HDEL HEXISTS HGET HMGET HSCAN INCRBY LINDEX LPOS PEXPIRE RPUSH SADD SET SISMEMBER SMISMEMBER SREM "
    "XDEL XINFO|CONSUMERS XPENDING ZMSCORE ZRANK ZREM ZSCAN ZSCORE",
    "k 0 0": "HINCRBY HINCRBYFLOAT HSET HSETNX LRANGE LREM LSET LTRIM PSETEX XACK XGROUP|CREATE XGROUP|DELCONSUMER "
    "XRANGE XREVRANGE XTRIM ZADD ZCOUNT ZINCRBY ZRANGE ZRANGEBYSCORE ZREMRANGEBYRANK ZREMRANGEBYSCORE "
    "ZREVRANGE ZREVRANGEBYSCORE",
    "k 0 0 0": "XADD",
    "k 0 0 0 0": "XAUTOCLAIM",
    "1 k LEFT": "LMPOP",
    "0 1 k LEFT": "BLMPOP",
    "STREAMS k 0": "XREAD",
    "GROUP 0 0 STREAMS k 0": "XREADGROUP",
}
COMMANDS = {name: arguments.split() for arguments, names in _COMMANDS_BY_ARGUMENTS.items() for name in names.split()}
"""Those that every server must allow."""
ON_A_CLUSTER = {"CLUSTER|SLOTS": [], "SPUBLISH": ["c", "0"], "SSUBSCRIBE": ["c"], "SUNSUBSCRIBE": []}
SOMETIMES = ("INFO", "SELECT", "WAIT")
"""Those that only some servers or URLs call for, and that are checked by using them."""


async def missing_rights(broker: Broker) -> str | None:
    """Say what this user may not do that runlane needs, and how to mend it."""
    keys = await broker.keyspace()
    probes = list(_probes(keys))
    verdicts = await _CHECK(broker, commands=[command for _, command in probes])
    failed = [(rule, verdict) for (rule, _), verdict in zip(probes, verdicts, strict=False) if verdict != b"ok"]
    if unknown := [rule[1:].upper() for rule, verdict in failed if verdict == b"unknown" and rule[0] == "+"]:
        return f"This Redis lacks commands that runlane needs: {', '.join(unknown)}. Undo any rename-command."
    if not failed:
        return None
    mend = " ".join(dict.fromkeys(rule for rule, _ in failed))
    return f"This Redis user lacks rights that runlane needs. Grant them with: ACL SETUSER <user> {mend}"


async def can_check_rights(broker: Broker) -> bool:
    """False on a server that only imitates Redis 7, where `missing_rights` finds nothing."""
    return bool(await _CHECK(broker, commands=[["PING"]]))


def _probes(keys: Keys) -> Iterator[tuple[str, list[str]]]:
    """Yield each ACL rule, with a command that needs it. A rule for keys or channels has one for each name."""
    channels = (keys.PULSE, keys.EVENTS, keys.EXITED, keys.TRACES, keys.RESULTS, keys.REQUESTS)
    for channel in channels:
        yield f"&{keys.prefix}runlane:*", ["SUBSCRIBE", channel]
    for key in (getattr(keys, name) for name in vars(Keys) if name.isupper() and name not in ("PULSE", "EXITED")):
        yield f"~{keys.prefix}{key.removeprefix(keys.prefix).partition(':')[0]}:*", ["INCR", key]
    samples = {"k": keys.SCRATCH, "c": keys.PULSE}
    for name, arguments in (COMMANDS | ON_A_CLUSTER if keys.clustered else COMMANDS).items():
        yield f"+{name.lower()}", [*name.split("|"), *(samples.get(word, word) for word in arguments)]
