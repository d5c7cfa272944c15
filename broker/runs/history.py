"""Read runs and threads wherever they are, so that no caller need care whether they have left Redis."""

from collections.abc import AsyncGenerator, AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from runlane.broker.connection.client import Broker
from runlane.broker.keys import thread_key
from runlane.broker.queue.claims import Claim
from runlane.broker.queue.files import read_file
from runlane.broker.runs import export, queries
from runlane.broker.runs.queries import ArchivedThreadError, Page
from runlane.broker.threads.places import Listed, Place, Scope, Summary
from runlane.schemas.base import digest
from runlane.schemas.errors import ArchiveError, InvalidQueryError, NotFoundError
from runlane.schemas.events import Event
from runlane.schemas.messages import File
from runlane.schemas.result import Result, RunInfo, RunPage
from runlane.schemas.search import Search
from runlane.schemas.state.thread_log import merge_logs
from runlane.schemas.thread import ThreadEntry
from runlane.schemas.usage import Dimension, UsageRow

_NO_ARCHIVE = "This namespace has an archive, which was not named here. Set --archive, RUNLANE_ARCHIVE or archive=."


@dataclass(frozen=True, slots=True)
class ArchivedRun:
    info: RunInfo
    lines: Sequence[bytes]
    """Its events as they were stored, less the deltas of whole replies."""

    @property
    def events(self) -> list[Event]:
        return queries.parse_journal(self.lines, self.info.id, self.info.tenant)


def erased_run(tenant: object, run_id: object) -> str:
    """How the archive remembers an erasure, without anything that was erased."""
    return digest("erased", tenant, run_id)


def deleted_run(tenant: str | None, run_id: str) -> str:
    return digest("deleted", tenant, run_id)


DELETED_THREAD = "thread:"
"""Comes before the key of a thread that was deleted or erased."""


class RunRef(NamedTuple):
    """Tells a run from any other that has had its id."""

    id: str
    created: int
    """In microseconds."""

    @classmethod
    def of(cls, run: RunInfo) -> Self:
        return cls(run.id, round(run.created_at * 1e6))


class History:
    """Asks Redis first. A run leaves Redis only once the archive has it, so what Redis lacks is there or nowhere.

    This class has no archive to ask. `runlane.archive.history` overrides the methods under "The archive".
    """

    has_archive = False

    def __init__(self, broker: Broker) -> None:
        self.broker = broker

    async def describe(self, run_id: str, tenant: str | None, any_tenant: bool = False) -> tuple[RunInfo, int]:
        """Return how the run stands, and how many open requests it and its sub-agents have."""
        with suppress(NotFoundError):
            return await queries.describe(self.broker, run_id, tenant, any_tenant)
        run_id, answered = await queries.resolve_alias(self.broker, run_id)
        info = (await self.archived_run(run_id, tenant, any_tenant)).info
        return info.model_copy(update={"answered": answered}), 0

    async def result(self, run_id: str, tenant: str | None) -> Result | None:
        with suppress(NotFoundError):
            return await queries.read_result(self.broker, run_id, tenant)
        return queries.result_of(run_id, b"".join((await self.archived_run(run_id, tenant)).lines[-1:]))

    async def page(self, run_id: str, tenant: str | None, after: int) -> Page:
        with suppress(NotFoundError):
            return await queries.read_page(self.broker, run_id, tenant, after)
        events = [event for event in (await self.archived_run(run_id, tenant)).events if event.seq > after]
        return Page(events, events[-1].seq if events else after, final=True)

    async def journal(self, run_id: str, tenant: str | None) -> list[Event]:
        with suppress(NotFoundError):
            return await queries.read_journal(self.broker, run_id, tenant)
        return (await self.archived_run(run_id, tenant)).events

    async def whole_journal(self, run_id: str, tenant: str | None) -> list[Event] | None:
        """None if events are missing from Redis. The archive has an unreadable one in their place."""
        with suppress(NotFoundError):
            events = await queries.read_journal(self.broker, run_id, tenant)
            return events if events and events[-1].seq == len(events) else None
        return (await self.archived_run(run_id, tenant)).events

    async def thread_log(self, key: str) -> list[ThreadEntry]:
        with suppress(ArchivedThreadError):
            return (await queries.read_thread_log(self.broker, key, start=0, wary=self.has_archive))[0]
        hot = await self.hot_lines(key)
        lines = merge_logs(await self.archived_thread(key), hot)
        return [ThreadEntry.model_validate_json(line, extra="ignore") for line in lines]

    async def thread_lines(self, key: str) -> list[bytes]:
        """A thread's entries as they are stored, readable or not."""
        hot = await self.hot_lines(key)
        return merge_logs(await self.archived_thread(key), hot) if self.has_archive else hot

    async def hot_lines(self, key: str) -> list[bytes]:
        """Those of `thread_lines` that Redis has."""
        keys, lines = await self.broker.keyspace(), list[bytes]()
        while page := await self.broker.call(
            "LRANGE", keys.THREAD_LOG + key, len(lines), len(lines) + queries.PAGE - 1
        ):
            lines += page
        return lines

    async def run_file(self, run_id: str, tenant: str | None, file_id: str) -> File | None:
        """Look where the run's files can be: with it, with its thread once it has ended, or with an ancestor."""
        info, _ = await self.describe(run_id, tenant)
        keys = await self.broker.keyspace()
        file = await read_file(self.broker, keys.INBOX + info.id, file_id)
        if not file and info.thread:
            file = await self.thread_file(thread_key(tenant, info.thread), file_id)
        if not file and info.parent:
            with suppress(NotFoundError):
                file = await self.run_file(info.parent, tenant, file_id)
        return file or await self.archived_file(info, file_id)

    async def thread_file(self, key: str, file_id: str) -> File | None:
        keys = await self.broker.keyspace()
        return await read_file(self.broker, keys.THREAD_FILES + key, file_id) or await self.archived_file(key, file_id)

    async def load_files(self, run_id: str, tenant: str | None, files: Sequence[File]) -> None:
        """Give files that a run names their bytes, where those are still kept."""
        found = {id: await self.run_file(run_id, tenant, id) for id in {file.id for file in files}}
        for file in files:
            if whole := found[file.id]:
                file.data = whole.data

    async def every_run(self, **filters: Any) -> AsyncGenerator[RunInfo, None]:
        """All that match the filters of `list_runs`, newest first."""
        cursor, filters = None, dict.fromkeys(("status", "agent", "tenant", "since", "until")) | filters
        while True:
            page = await self.list_runs(**filters, cursor=cursor, limit=queries.PAGE)
            for run in page.runs:
                yield run
            if not (cursor := page.cursor):
                return

    # The archive

    async def close(self) -> None:
        pass

    async def check(self) -> None:
        """Raise if the archive cannot be used, or is not the one that Redis records."""

    async def list_runs(self, search: Search | None = None, **filters: Any) -> RunPage:
        if search and search.words:
            await self.require_whole()
            raise InvalidQueryError("Searching by words needs an archive, and this namespace has none.")
        return await queries.list_runs(self.broker, search=search, **filters)

    async def usage(
        self, by: Sequence[Dimension], tenant: str | None, since: float | None, until: float | None
    ) -> list[UsageRow]:
        """Sums over only the runs that Redis still has would be too low, so without an archive this raises."""
        await self.require_whole()
        raise InvalidQueryError(
            "A report of usage needs an archive, and this namespace has none. `runlane tenants` shows each tenant's "
            "spend today and this month, and `runlane top` the whole fleet's."
        )

    async def archived_relatives(
        self, tenant: str | None, by: Literal["id", "parent", "thread"], values: Collection[str]
    ) -> list[RunRef]:
        """The archived runs that have one of these ids, parents or threads."""
        return []

    async def archived_forks(self, tenant: str | None, origin: str) -> list[str]:
        """The ids of the archived forks of a thread or a run, oldest first."""
        return []

    async def archived_thread_names(self, tenant: str | None, labels: Collection[str]) -> list[str]:
        """The archived threads that have each of these digests among the `labels` of their entries."""
        return []

    @asynccontextmanager
    async def erasing_runs(self, runs: Sequence[RunRef]) -> AsyncIterator[None]:
        """Delete the archive's copies if the block, which deletes Redis's, succeeds."""
        yield

    async def note_erasure(self, tenant: str | None, run_ids: Collection[str]) -> None:
        """Have the archive remember it, so that it can be repeated on a Redis that goes back in time."""

    async def archived_journals(self, run_id: str, tenant: str | None) -> list[list[Event]]:
        """Of every run that has had this id."""
        return []

    async def flush_erased(self) -> None:
        """Have the archive's files let go of what was deleted, where that takes a step of its own."""

    async def journals(self, selection: export.Selection, follow: bool) -> AsyncGenerator[bytes, None]:
        """Whole journals, as JSON Lines. Without the namespace's archive there would be only some, so this raises."""
        await self.require_whole()
        async for journal in export.journals(self.broker, selection, follow):
            yield journal

    async def prompt(self, digest: str) -> bytes | None:
        keys = await self.broker.keyspace()
        body: bytes | None = await self.broker.call("HGET", keys.PROMPTS, digest)
        return body

    async def archived_run(self, run_id: str, tenant: str | None, any_tenant: bool = False) -> ArchivedRun:
        """The latest run of this id that the archive has."""
        if await queries.read_archive_id(self.broker):
            raise NotFoundError(f"Redis has no run {run_id!r} for this tenant. {_NO_ARCHIVE}")
        raise queries.no_such_run(run_id)

    async def archived_thread(self, key: str) -> Sequence[bytes]:
        """The entries that the archive has of a thread, if any."""
        raise ArchivedThreadError(f"The thread has left Redis. {_NO_ARCHIVE}")

    async def archived_threads(self, scope: Scope, before: Place, limit: int) -> list[Listed]:
        """The archive's first threads after a place in a listing. Without it a listing has holes, so this raises."""
        await self.require_whole()
        return []

    async def archived_summaries(self, keys: Collection[str]) -> dict[str, Summary]:
        return {}

    async def archived_file(self, owner: RunInfo | str, file_id: str) -> File | None:
        """A file of a run, or of the thread that has this key."""
        return None

    async def restore_thread(self, claim: Claim) -> None:
        """Bring the thread that `claim` leads back into Redis. Raise `ArchiveError` if that has to wait."""
        raise ArchivedThreadError(f"The thread has left Redis. {_NO_ARCHIVE}")

    async def note_retry(self, run: RunInfo, retry_id: str) -> None:
        """Record a retry on the archive's copy of the run."""

    @asynccontextmanager
    async def deleting_run(self, run_id: str, tenant: str | None) -> AsyncIterator[bool]:
        """Delete the archive's copies if the block, which deletes Redis's, succeeds. Yield whether there are any."""
        yield False

    @asynccontextmanager
    async def deleting_thread(self, key: str) -> AsyncIterator[bool]:
        """As `deleting_run`."""
        yield False

    async def prepare_removal(self) -> None:
        """Raise unless something can be removed from every store that has it."""
        await self.require_whole()

    async def require_whole(self) -> None:
        """Raise if part of the history is out of this reader's reach."""
        if await queries.read_archive_id(self.broker):
            raise ArchiveError(_NO_ARCHIVE)
