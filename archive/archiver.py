"""A worker's duty to move history from Redis to the archive."""

from sqlalchemy import delete, select, update

from runlane.archive import recovery, tables
from runlane.archive.history import ArchivedHistory
from runlane.archive.storing import microseconds, store_prompts, store_runs
from runlane.archive.threads import store_threads
from runlane.broker.archiving import binding, runs, threads
from runlane.broker.fleet.overview import survey
from runlane.broker.runs.queries import read_archive_id
from runlane.broker.runs.replication import Replicas
from runlane.schemas.errors import ArchiveError, ArchiveUnavailableError

_PAGE = 500
_EXPIRY_INTERVAL = 60.0
_UNSTORED = "Finished runs stay in Redis until they do."


class Archiver:
    """Runs are stored as soon as they end, and leave Redis later. Threads are stored as they leave.

    Every step is safe to repeat, and Redis lets nothing go before SQL has committed it. Nothing is stored
    before Redis's replicas have it, since the archive would keep what a failover then undid.
    """

    def __init__(
        self, history: ArchivedHistory, replicas: Replicas, holder: str, keep_hot: float, keep_archive: float | None
    ) -> None:
        self._history = history
        self._broker = history.broker
        self._database = history.database
        self._replicas = replicas
        self._holder = holder
        self._keep_hot = keep_hot
        self._keep_archive = keep_archive
        self._prompts_stored = 0
        self._next_expiry = 0
        self._written = 0
        self._is_in_step = False

    async def start(self) -> None:
        """Refuse an archive that is not this namespace's. An outage of one that it has used does not stop a worker."""
        try:
            await self._attach()
        except ArchiveUnavailableError as error:
            if not await read_archive_id(self._broker):
                raise
            self._history.problem = error

    async def archive(self) -> bool:
        """Do a batch of all that is due, unless another worker is at it. Return whether there is more."""
        await binding.adopt(self._broker)
        try:
            if self._history.problem:
                await self._attach()
            return await self._take_turn()
        except ArchiveError as error:
            self._history.problem = error
            await runs.evict(self._broker, self._keep_hot, self._keep_archive)  # what it has can still make room
            raise

    async def _attach(self) -> None:
        archive_id = await self._database.set_up()
        self._history.accept(archive_id, await binding.bind(self._broker, archive_id))
        self._history.problem = None
        self._is_in_step = await recovery.catch_up(self._database, self._history)

    async def _take_turn(self) -> bool:
        if not (turn := await binding.take_turn(self._broker, self._holder)):
            return False
        try:
            has_gone_back, self._written = turn.written < self._written, turn.written
            if has_gone_back or not (self._is_in_step and turn.id and turn.id == self._history.archive_id):
                await self._attach()
                return self._is_in_step
            if not turn.threads_marked:
                await self._mark_threads()
            if turn.prompts != self._prompts_stored:
                await self._store_prompts()
            finished, more = await runs.read_unarchived(self._broker)
            if finished:
                await self._replicas.catch_up(_UNSTORED)
            await store_runs(self._database, self._broker, finished)
            await runs.evict(self._broker, self._keep_hot, self._keep_archive)
            return any([more, await self._move_threads(), await self._expire(turn.now)])
        finally:
            await binding.end_turn(self._broker, self._holder)

    async def _move_threads(self) -> bool:
        idle, more = await threads.read_idle(self._broker, self._keep_hot)
        if idle:
            # A worker from before the archive would take a thread that has left for a new one.
            if not all(worker.archives for worker in (await survey(self._broker, [])).workers):
                return False
            await self._replicas.catch_up(_UNSTORED)
            await threads.evict(self._broker, await store_threads(self._database, self._broker, idle))
        return more

    async def _mark_threads(self) -> None:
        """Tell a new Redis which threads the archive has. Until it knows, each new thread is looked for there."""
        columns, after, last = tables.threads.c, "", False
        query = select(columns.key).where(columns.namespace == self._database.namespace).order_by(columns.key)
        while not last:
            async with self._database.writing() as connection:
                keys = list(await connection.scalars(query.where(columns.key > after).limit(_PAGE)))
                await threads.mark(self._broker, keys, last := len(keys) < _PAGE)
            after = max(keys, default="")

    async def _store_prompts(self) -> None:
        """Redis keeps these for good. The copy is for runs that outlive that Redis."""
        keys, cursor, seen = await self._broker.keyspace(), None, set[bytes]()
        while cursor != 0:
            cursor, bodies = await self._broker.hscan(keys.PROMPTS, cursor or 0, count=50)
            await store_prompts(self._database, bodies)
            seen.update(bodies)
        self._prompts_stored = len(seen)

    async def _expire(self, now: int) -> bool:
        """Delete a page of the runs and threads that are older than the archive keeps them.

        A thread that is back in Redis only looks old, and its files are still here. It is given a new time.
        """
        if self._keep_archive is None or now < self._next_expiry:
            return False
        cutoff, namespace = now - microseconds(self._keep_archive), self._database.namespace
        run, thread = tables.runs.c, tables.threads.c
        old_runs = select(run.number).where(run.namespace == namespace, run.created < cutoff, run.finished < cutoff)
        old_threads = select(thread.key).where(thread.namespace == namespace, thread.updated < cutoff)
        async with self._database.writing() as connection:
            deleted = await connection.execute(delete(tables.runs).where(run.number.in_(old_runs.limit(_PAGE))))
            keys = list(await connection.scalars(old_threads.limit(_PAGE)))
            in_use, ours = await threads.in_redis(self._broker, keys), thread.namespace == namespace
            unused = [key for key in keys if key not in in_use]
            await connection.execute(update(tables.threads).where(ours, thread.key.in_(in_use)).values(updated=now))
            await connection.execute(delete(tables.threads).where(ours, thread.key.in_(unused)))
            await threads.unmark(self._broker, unused)
        more = _PAGE in (deleted.rowcount, len(keys))
        self._next_expiry = 0 if more else now + microseconds(min(_EXPIRY_INTERVAL, self._keep_archive))
        return more
