"""What the guarantees need of Redis itself."""

from typing import Any

from redis import ResponseError

from runlane.broker.journal import Journal, LostRunError
from runlane.broker.link import Link
from runlane.broker.scripts import Script
from runlane.schemas.errors import DefinitionError

_MARK_REPLICATED = Script("mark_replicated")
_REPLICA_WAIT_MS = 1000


async def server_info(link: Link) -> dict[str, Any]:
    """Empty for the embedded Redis, which has no INFO."""
    try:
        return dict(await link.info())
    except ResponseError:
        return {}


def unfit(info: dict[str, Any]) -> str | None:
    """Say why runs would not be safe on this Redis, if so."""
    if info.get("maxmemory") and info["maxmemory_policy"] != "noeviction":
        return (
            f"This Redis can evict keys (maxmemory-policy is {info['maxmemory_policy']}), which would lose runs "
            "and repeat side effects. Set maxmemory-policy to noeviction."
        )
    if int(str(info.get("redis_version", "7")).partition(".")[0]) < 7:
        return f"This is Redis {info['redis_version']}. runlane needs Redis 7 or later, or Valkey."
    if info.get("cluster_enabled"):
        return "This Redis is a cluster. runlane needs a single primary, with or without Sentinel."
    return None


async def require_fit(link: Link) -> None:
    if problem := unfit(await server_info(link)):
        raise DefinitionError(problem)


async def is_replicated(journal: Journal, seq: int, replicas: int) -> bool:
    """Wait a moment for `replicas` replicas to have the run's events up to `seq`."""
    claim = journal.claim
    async with journal.link.pipeline(transaction=False) as pipeline:
        pipeline.execute_command(*_MARK_REPLICATED.command(id=claim.id, owner=claim.owner, seq=seq))
        pipeline.execute_command("WAIT", replicas, _REPLICA_WAIT_MS)
        stored, acknowledged = await pipeline.execute()
    if not stored:
        raise LostRunError("Redis lost its latest events in a failover")
    return bool(acknowledged >= replicas)
