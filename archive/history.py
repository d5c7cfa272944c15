"""The reader of a namespace's history that has both Redis and the archive."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, Literal

from sqlalchemy import Column, ColumnElement, Delete, delete, select

from runlane.archive import erasing, listing, recovery, tables, usage
from runlane.archive import threads as thread_rows
from runlane.archive.database import Database
from runlane.archive.packing import storable, unpack
from runlane.archive.storing import microseconds, note_retry, store_runs
from runlane.broker.archiving import threads
from runlane.broker.archiving.runs import read_unarchived
from runlane.broker.connection.client import Broker
from runlane.broker.queue.claims import Claim
from runlane.broker.runs import export, queries
from runlane.broker.runs.history import DELETED_THREAD, ArchivedRun, History, RunRef, deleted_run, erased_run
from runlane.broker.threads.places import Listed, Place, Scope, Summary
from runlane.schemas.errors import ArchiveError, ArchiveUnavailableError
from runlane.schemas.events import Event
from runlane.schemas.messages import File
from runlane.schemas.result import RunInfo, RunPage
from runlane.schemas.search import Search
from runlane.schemas.state.thread_log import merge_logs
from runlane.schemas.usage import Dimension, UsageRow

_RESTORE_TIMEOUT = 5.0
_CATCH_UP_TRIES = 2
"""The first cancels what is unfinished, and the second removes it."""


class ArchivedHistory(History):
    has_archive = True

    def __init__(self, broker: Broker, url: str) -> None:
        super().__init__(broker)
        self.database = Database(url, broker.namespace)
        self.archive_id: str | None = None
        """Set once the archive is known to be the right one."""
        self.problem: ArchiveError | None = None
        """Set by a worker while its archive fails, so that no run takes up a slot to find that out."""

    async def close(self) -> None:
        await self.database.close()

    async def check(self) -> None:
        self.archive_id = None
        await self.is_set_up()

    async def require_whole(self) -> None:
        await self.is_set_up()

    async def prepare_removal(self) -> None:
        if await self.is_set_up():
            for _ in range(_CATCH_UP_TRIES):
                if await recovery.catch_up(self.database, self):
                    return
            raise ArchiveUnavailableError(recovery.BEHIND)

    async def is_set_up(self) -> bool:
        """False until a worker has used the archive. Raises if it is not the one that Redis records."""
        if not self.archive_id:
            recorded = await queries.read_archive_id(self.broker)  # first, since a worker records it last
            self.accept(await self.database.identify(), recorded)
        return self.archive_id is not None

    def accept(self, archive_id: str | None, recorded: str | None) -> None:
        if recorded and recorded != archive_id:
            self.archive_id = None
            raise ArchiveError(
                f"The namespace {self.database.namespace!r} keeps its history in another archive than this one. "
                "Give the URL that its workers use."
            )
        self.archive_id = archive_id

    async def list_runs(self, search: Search | None = None, **filters: Any) -> RunPage:
        hot = RunPage(runs=[])
        if not (search and search.words):  # Redis comes first, so that a run that leaves it meanwhile is not missed
            hot = await queries.list_runs(self.broker, search=search, unarchived=bool(search), **filters)
        return await listing.merge(self.database, hot, search, **filters) if await self.is_set_up() else hot

    async def usage(
        self, by: Sequence[Dimension], tenant: str | None, since: float | None, until: float | None
    ) -> list[UsageRow]:
        return await usage.report(self.database, by, tenant, since, until) if await self.is_set_up() else []

    async def archived_relatives(
        self, tenant: str | None, by: Literal["id", "parent", "thread"], values: Collection[str]
    ) -> list[RunRef]:
        return await erasing.relatives(self.database, tenant, by, values) if await self.is_set_up() else []

    async def archived_forks(self, tenant: str | None, origin: str) -> list[str]:
        self._raise_if_failing()
        return await erasing.forks(self.database, tenant, origin) if await self.is_set_up() else []

    async def archived_thread_names(self, tenant: str | None, labels: Collection[str]) -> list[str]:
        return await erasing.thread_names(self.database, tenant, labels) if await self.is_set_up() else []

    @asynccontextmanager
    async def erasing_runs(self, runs: Sequence[RunRef]) -> AsyncIterator[None]:
        async with erasing.erasing_runs(self.database, self.broker, runs) if await self.is_set_up() else nullcontext():
            yield

    async def note_erasure(self, tenant: str | None, run_ids: Collection[str]) -> None:
        if run_ids and await self.is_set_up():
            async with recovery.in_step(self.database, self.broker, [erased_run(tenant, one) for one in run_ids]):
                pass

    async def archived_journals(self, run_id: str, tenant: str | None) -> list[list[Event]]:
        if not await self.is_set_up():
            return []
        async with self.database.reading() as connection:
            journals = await connection.scalars(select(tables.runs.c.journal).where(*self._run_is(run_id, tenant)))
        return [queries.parse_journal(unpack(journal), run_id, tenant) for journal in journals]

    async def flush_erased(self) -> None:
        await erasing.flush(self.database)

    async def journals(self, selection: export.Selection, follow: bool) -> AsyncGenerator[bytes, None]:
        while follow and not await self.is_set_up():
            await asyncio.sleep(1)  # for the first worker, which will then store all that Redis has
        bookmark = export.Bookmark(self.broker, selection.name, str(self.archive_id)) if follow else None
        read = listing.journals(self.database, self.broker, selection, bookmark)
        async for journal in read if await self.is_set_up() else super().journals(selection, follow):
            yield journal

    async def prompt(self, digest: str) -> bytes | None:
        body = await super().prompt(digest)
        return body or await self._value(tables.prompts.c.body, tables.prompts.c.digest == digest)

    async def archived_run(self, run_id: str, tenant: str | None, any_tenant: bool = False) -> ArchivedRun:
        if await self.is_set_up():
            query = select(*listing.INFO, tables.runs.c.journal).where(*self._run_is(run_id, tenant, any_tenant))
            async with self.database.reading() as connection:
                row = (await connection.execute(query.order_by(tables.runs.c.created.desc()).limit(1))).first()
            if row:
                return ArchivedRun(listing.info_of(row), unpack(row.journal))
        raise queries.no_such_run(run_id)

    async def archived_thread(self, key: str) -> Sequence[bytes]:
        packed = await self._value(tables.threads.c.log, tables.threads.c.key == key)
        return unpack(packed) if packed else []

    async def archived_threads(self, scope: Scope, before: Place, limit: int) -> list[Listed]:
        return await thread_rows.newest(self.database, scope, before, limit) if await self.is_set_up() else []

    async def archived_summaries(self, keys: Collection[str]) -> dict[str, Summary]:
        return await thread_rows.summaries(self.database, keys) if await self.is_set_up() else {}

    async def archived_file(self, owner: RunInfo | str, file_id: str) -> File | None:
        if not await self.is_set_up():
            return None
        files, threads = tables.files.c, tables.threads.c
        query = select(files.name, files.media_type, files.data).where(files.id == storable(file_id))
        if isinstance(owner, str):
            query = query.join(tables.threads).where(threads.namespace == self.database.namespace, threads.key == owner)
        else:
            created = tables.runs.c.created == microseconds(owner.created_at)
            query = query.join(tables.runs).where(*self._run_is(owner.id, owner.tenant), created)
        async with self.database.reading() as connection:
            row = (await connection.execute(query)).first()
        return File(name=row.name, media_type=row.media_type, data=row.data) if row else None

    async def restore_thread(self, claim: Claim) -> None:
        assert claim.thread_key
        self._raise_if_failing()
        try:
            async with asyncio.timeout(_RESTORE_TIMEOUT):
                lines = await self.archived_thread(claim.thread_key)
        except TimeoutError:
            self.problem = ArchiveUnavailableError("The archive is unavailable: It did not answer in time.")
            raise self.problem from None
        if lines:
            await threads.restore(self.broker, claim, merge_logs(lines, await self.hot_lines(claim.thread_key)))

    async def note_retry(self, run: RunInfo, retry_id: str) -> None:
        with suppress(ArchiveError):  # a worker does the same when it stores the retry
            if await self.is_set_up():
                async with self.database.writing() as connection:
                    await note_retry(
                        connection, self.database, run.id, run.tenant, microseconds(run.created_at), retry_id
                    )

    @asynccontextmanager
    async def deleting_run(self, run_id: str, tenant: str | None) -> AsyncIterator[bool]:
        if await self.is_set_up():  # it is stored first, so that what it spent is counted
            await store_runs(self.database, self.broker, (await read_unarchived(self.broker, [run_id]))[0])
        statement = delete(tables.runs).where(*self._run_is(run_id, tenant))
        async with self._deleting(statement, deleted_run(tenant, run_id)) as found:
            yield found

    @asynccontextmanager
    async def deleting_thread(self, key: str) -> AsyncIterator[bool]:
        columns = tables.threads.c
        statement = delete(tables.threads).where(columns.namespace == self.database.namespace, columns.key == key)
        async with self._deleting(statement, DELETED_THREAD + key) as found:
            yield found

    @asynccontextmanager
    async def _deleting(self, statement: Delete, name: str) -> AsyncIterator[bool]:
        if not await self.is_set_up():
            yield False
            return
        async with recovery.in_step(self.database, self.broker, [name]) as connection:
            yield (await connection.execute(statement)).rowcount > 0

    def _raise_if_failing(self) -> None:
        if self.problem:
            raise self.problem.with_traceback(None)

    def _run_is(self, run_id: str, tenant: str | None, any_tenant: bool = False) -> list[ColumnElement[bool]]:
        runs = tables.runs.c
        conditions = [runs.namespace == self.database.namespace, runs.id == storable(run_id)]
        return conditions if any_tenant else [*conditions, runs.tenant == (tenant and storable(tenant))]

    async def _value(self, column: Column[bytes], condition: ColumnElement[bool]) -> bytes | None:
        if not await self.is_set_up():
            return None
        query = select(column).where(column.table.c.namespace == self.database.namespace, condition)
        async with self.database.reading() as connection:
            return (await connection.scalars(query)).first()
