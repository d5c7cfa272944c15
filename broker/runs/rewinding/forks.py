"""The list of the forks that share an origin: a thread, or a run that has none.

Each fork must be told what the others did, and must go when its origin is deleted or erased.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from runlane.broker.connection.client import Broker
from runlane.broker.connection.scripts import Script
from runlane.broker.keys import thread_key
from runlane.broker.queue.enqueue import Header
from runlane.broker.runs.history import History
from runlane.broker.runs.queries import read_thread_length
from runlane.broker.runs.rewinding import actions
from runlane.schemas.base import digest
from runlane.schemas.errors import ConflictError, NotFoundError
from runlane.schemas.events import Event, RunForked, RunStarted
from runlane.schemas.result import Action
from runlane.schemas.state.actions import distinct
from runlane.schemas.state.fork import is_boundary

_STOP = Script("runs/stop_fork")


@dataclass(frozen=True, slots=True)
class Known:
    """An origin as it was read for a run that is about to go back."""

    origin: str
    forks: list[str]
    """Oldest first, wherever they are kept."""
    last_listed: str
    thread_length: int

    def expect(self, header: Header) -> None:
        """Have the run refused if there is more to know by the time it is admitted."""
        header["last_fork"] = (self.origin, self.last_listed)
        if "thread_key" not in header:
            header["thread_length"] = self.thread_length

    def join(self, header: Header) -> None:
        """Have the run listed as it is admitted."""
        header.update({"v": 2, "origin": self.origin})


def origin_of(events: Sequence[Event]) -> str | None:
    """Name the list that a run's forks are in. Its retries and forks all come to the same name."""
    if forked := next((event for event in events if isinstance(event, RunForked)), None):
        return forked.origin
    if not (events and isinstance(first := events[0], RunStarted)):
        return None
    if first.job.thread:
        return thread_key(first.tenant, first.job.thread)
    root = next((event.retry_of for event in events if hasattr(event, "retry_of")), first.run_id)
    return digest("forks", first.tenant, root, first.queued_at)


async def read(history: History, tenant: str | None, origin: str) -> Known:
    """Raise if some of the forks may be out of reach, since one that cannot be read seems to have done nothing."""
    broker, keys = history.broker, await history.broker.keyspace()
    await history.require_whole()
    thread_length = await read_thread_length(broker, origin)
    listed = [run_id.decode() for run_id in await broker.call("LRANGE", keys.FORKS + origin, 0, -1)]
    unlisted = [fork for fork in await history.archived_forks(tenant, origin) if fork not in listed]
    return Known(origin, unlisted + listed, listed[-1] if listed else "", thread_length)


async def every(history: History, tenant: str | None, origin: str) -> list[str]:
    """Oldest first, with the retries made since the first fork, and those that a Redis which was lost had listed."""
    return (await read(history, tenant, origin)).forks


async def descended(history: History, tenant: str | None, origin: str, run_id: str | None) -> list[str]:
    """The forks that come from a run by any way, or from any run of the origin, with their retries. Oldest first."""
    found: list[str] = []
    for fork in await every(history, tenant, origin):
        with suppress(NotFoundError):
            copied = [event for event in await history.journal(fork, tenant) if is_boundary(event)]
            sources = {event.fork_of for event in copied if isinstance(event, RunForked)}
            if sources and (run_id is None or not sources.isdisjoint([run_id, *found])):
                found.append(fork)
    return found


async def unlist(broker: Broker, origin: str, run_id: str) -> None:
    keys = await broker.keyspace()
    await broker.call("LREM", keys.FORKS + origin, 0, run_id)


async def actions_of(history: History, tenant: str | None, forks: Sequence[str]) -> list[Action]:
    return distinct([action for run_id in forks for action in await actions.of_run(history, run_id, tenant)])


async def require_ended(history: History, tenant: str | None, run_ids: Sequence[str]) -> None:
    """Two attempts at once could each do the same thing, unknown to the other."""
    for run_id in run_ids:
        with suppress(NotFoundError):
            if not (await history.describe(run_id, tenant))[0].finished_at:
                raise ConflictError(f"The fork or retry {run_id} has not ended. Wait for it, or cancel it.")


async def stop(broker: Broker, origin: str, why: str) -> None:
    """Cancel the unfinished fork, if any. It begins no side effect from now on, so its journal has all that it does."""
    await _STOP(broker, origin=origin, error=why)
