"""Find the newest threads that Redis has. `lua/include/runs/thread_index.lua` describes the index."""

from collections.abc import AsyncIterator

from runlane.broker.connection.client import Broker
from runlane.broker.connection.scripts import Script
from runlane.broker.threads.places import Listed, Place, Scope

_NEWEST = Script("threads/newest")
_CATCH_UP = Script("threads/catch_up")
_SWEEP = Script("threads/sweep")

_NAMES_AT_ONCE = 1000


async def catch_up(broker: Broker) -> None:
    """Index the threads of release 0.1, which keeps no index."""
    await _CATCH_UP.until_done(broker)


async def tidy_index(broker: Broker) -> None:
    await catch_up(broker)
    await _SWEEP.until_done(broker)


async def sweep_whole(broker: Broker) -> None:
    """Clear the index at once of every thread that has gone."""
    await broker.call("HDEL", (await broker.keyspace()).THREAD_UPKEEP, "swept")
    await _SWEEP.until_done(broker, whole=True)


async def newest(broker: Broker, scope: Scope, before: Place, limit: int) -> list[Listed]:
    """The first `limit` threads of a listing that come after the place `before`."""
    tenant = None if scope.all_tenants else scope.tenant or ""
    reply = await _NEWEST(broker, tenant=tenant, prefix=scope.prefix, at=str(before.at), key=before.key, limit=limit)
    members = (member.decode().rpartition("\t") for member in reply[1::2])
    return [
        Listed(Place(int(float(at)), named[:32]), named[32:], tenant or None)
        for at, (named, _, tenant) in zip(reply[::2], members, strict=True)
    ]


async def every_name(broker: Broker, tenant: str | None) -> AsyncIterator[str]:
    """The names of all of a tenant's threads in the index."""
    before = Place.first()
    while page := await newest(broker, Scope(tenant), before, _NAMES_AT_ONCE):
        for thread in page:
            yield thread.name
        before = page[-1].place


def member_of(thread: Listed) -> str:
    return f"{thread.place.key}{thread.name}\t{thread.tenant or ''}"
