"""Read finished runs for the archive, and evict those that it has."""

from collections.abc import Sequence
from itertools import compress

from pydantic import Field

from runlane.broker.connection.client import Broker
from runlane.broker.connection.scripts import Progress, Script, milliseconds
from runlane.broker.runs.queries import PAGE
from runlane.schemas.base import LenientModel
from runlane.schemas.events import Unreadable
from runlane.schemas.result import RunInfo

_READ = Script("archiving/read_runs")
_CHECK = Script("archiving/check")
_MARK_STORED = Script("archiving/mark_stored")
_EVICT = Script("archiving/evict_runs")

_BATCH = 250


class FinishedRun(LenientModel):
    info: RunInfo
    created: int
    """In microseconds. With the id, it tells this run from any other."""
    seq: int = 0
    retry_of: str | None = None
    files: str = ""
    """The ids of those that it has had, one to a line."""
    rest: str | None = None
    """Where the part of its journal begins that has yet to be read."""
    lines: list[bytes] = Field(default_factory=list)
    """Its events, as they are stored."""


class _Batch(Progress):
    runs: Sequence[FinishedRun] = ()


async def read_unarchived(broker: Broker, ids: Sequence[str] | None = None) -> tuple[Sequence[FinishedRun], bool]:
    """Read a batch of the oldest runs that the archive lacks, or of those named. Also say whether it lacks more."""
    head, *journals = await _READ(broker, limit=_BATCH, ids=ids)
    batch = _Batch.model_validate_json(head)
    keys = await broker.keyspace()
    for run, journal in zip(batch.runs, journals, strict=True):
        run.lines = journal.split(b"\n") if journal else []
        while run.rest:
            page = await broker.xrange(keys.EVENTS + run.info.id, run.rest, count=PAGE)
            run.lines += [fields[b"data"] for _, fields in page]
            run.rest = f"({page[-1][0].decode()}" if len(page) == PAGE else None
        if len(run.lines) < run.seq:  # in the archive a hole is no sign of damage, since deltas leave them too
            run.lines.insert(-1, Unreadable(error="Part of this run's journal was missing from Redis.").encode())
    return batch.runs, batch.more


async def still_there(broker: Broker, runs: Sequence[FinishedRun]) -> list[FinishedRun]:
    """Those that have not been deleted, erased, evicted or undone by a failover since they were read."""
    return list(compress(runs, await _CHECK(broker, runs=_names(runs))))


async def mark_stored(broker: Broker, runs: Sequence[FinishedRun]) -> None:
    await _MARK_STORED(broker, runs=_names(runs))


async def evict(broker: Broker, keep_hot: float, keep_archive: float | None = None) -> None:
    """Remove the stored runs that ended `keep_hot` seconds ago, and later ones for as long as memory is tight."""
    await _EVICT.until_done(broker, keep_hot=milliseconds(keep_hot), keep_archive=milliseconds(keep_archive))


def _names(runs: Sequence[FinishedRun]) -> list[tuple[str, str, str]]:
    """The time of its end is part of a run's name, since a failover can undo that end, and the run then ends again."""
    return [(run.info.id, str(run.created), str(round((run.info.finished_at or 0) * 1e6))) for run in runs]
