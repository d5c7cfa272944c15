"""One namespace's share of an SQL database: connections, transactions, and what their failures mean."""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from hashlib import blake2b

from sqlalchemy import Table, func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncConnection

from runlane.archive import schema
from runlane.archive.engines import LOCK_TIMEOUT, create_engine
from runlane.archive.tables import namespaces
from runlane.schemas.base import DEFAULT_NAMESPACE
from runlane.schemas.errors import ArchiveError, ArchiveUnavailableError
from runlane.schemas.text.masking import mask_credentials

TIMEOUT = 30.0
"""The longest that one use of a connection may take, in seconds."""

# Neither waiting nor trying again mends these: bad credentials, no such database or schema, missing rights or tables.
_LASTING_STATES = ("28", "3D", "3F", "42")
_LASTING_SQLITE = ("SQLITE_CANTOPEN", "SQLITE_NOTADB", "SQLITE_READONLY", "SQLITE_ERROR")
# A cached plan that suits a common value is a hundred times too slow for a rare one. To compile a page's query, or to
# start other processes for it, takes longer than to run it.
_SETTINGS = {"plan_cache_mode": "force_custom_plan", "jit": "off", "max_parallel_workers_per_gather": "0"}
_PLANNING = select(*(func.set_config(name, value, True) for name, value in _SETTINGS.items()))
_UNSORTED = select(func.set_config("enable_sort", "off", True))
_MIGRATING = threading.Lock()
"""Alembic keeps its connection in module globals, so a process migrates one database at a time."""


class Database:
    """Raises `ArchiveUnavailableError` for what may pass, and `ArchiveError` for what will not."""

    def __init__(self, url: str, namespace: str = DEFAULT_NAMESPACE) -> None:
        self.namespace = namespace
        self._engine = create_engine(url)
        self.is_sqlite = self._engine.dialect.name == "sqlite"

    async def close(self) -> None:
        await self._engine.dispose()

    @asynccontextmanager
    async def reading(self, timeout: float | None = TIMEOUT) -> AsyncIterator[AsyncConnection]:
        """A connection on which each statement sees all that was committed before it."""
        try:
            async with asyncio.timeout(timeout), self._engine.connect() as connection:
                yield connection
        except Exception as error:
            if explained := _explain(error):
                raise explained from None
            raise

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[AsyncConnection]:
        """A transaction that excludes the namespace's other writers, and commits at the end.

        This is what keeps deleted data from coming back. Whoever stores something first asks Redis, inside the
        transaction, whether it is still there. Whoever deletes takes it from Redis no later than inside theirs.
        """
        async with self.reading() as connection:
            await self._lock(connection, f"namespace:{self.namespace}", stall=LOCK_TIMEOUT // 2)
            yield connection
            await connection.commit()

    async def plan_for_values(self, connection: AsyncConnection) -> None:
        """Have PostgreSQL plan this connection's next queries for the values that they are given."""
        if not self.is_sqlite:
            await connection.execute(_PLANNING)

    async def forbid_sorting(self, connection: AsyncConnection) -> None:
        """Have PostgreSQL take the order of this connection's next queries from an index, whatever it estimates."""
        if not self.is_sqlite:
            await connection.execute(_UNSORTED)

    def insert(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        """An insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    async def identify(self) -> str | None:
        """The id of this namespace's archive, or None if no worker of this release has set it up."""
        async with self.reading() as connection:
            if not await connection.run_sync(schema.is_current):
                return None
            query = select(namespaces.c.archive_id).where(namespaces.c.namespace == self.namespace)
            return (await connection.scalars(query)).first()

    async def set_up(self) -> str:
        """Create or upgrade the tables, and return the archive's id. Any number of processes may do so at once."""
        while not (archive_id := await self.identify()):
            async with self.reading(timeout=None) as connection:
                await self._migrate(connection)
                row = {"namespace": self.namespace, "archive_id": secrets.token_hex(8)}
                await connection.execute(self.insert(namespaces).on_conflict_do_nothing(), row)
                await connection.commit()
        return archive_id

    async def _migrate(self, connection: AsyncConnection) -> None:
        from runlane.archive import migrations  # Alembic is slow to import, and seldom needed

        if self.is_sqlite:
            # The mode lasts. SQLite refuses the change without waiting while another process is making it.
            with suppress(OperationalError):
                await connection.exec_driver_sql("PRAGMA page_size = 16384")  # runs leave a quarter of 4 kB empty
                await connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        await self._lock(connection, "migrations", stall=60)
        if not await connection.run_sync(schema.is_current):
            while not _MIGRATING.acquire(blocking=False):  # its holder may be a task of this loop, or of another
                await asyncio.sleep(0.01)
            try:
                await connection.run_sync(migrations.upgrade)
            finally:
                _MIGRATING.release()

    async def _lock(self, connection: AsyncConnection, name: str, stall: int) -> None:
        """Hold `name` until the transaction ends, or until PostgreSQL has heard nothing for `stall` seconds."""
        if self.is_sqlite:
            await connection.exec_driver_sql("BEGIN IMMEDIATE")
            return
        number = int.from_bytes(blake2b(f"runlane:{name}".encode(), digest_size=8).digest(), signed=True)
        limit = func.set_config("idle_in_transaction_session_timeout", f"{stall}s", True)
        await connection.execute(select(limit, func.pg_advisory_xact_lock(number)))


def _explain(error: Exception) -> ArchiveError | None:
    """What a failure means for the caller, or None if it is not the database's."""
    cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
    if not (isinstance(error, SQLAlchemyError | OSError) or type(error).__module__.startswith("asyncpg")):
        return None
    words = mask_credentials(str(cause)) or "It did not answer in time."
    is_lasting = (getattr(cause, "sqlstate", None) or "").startswith(_LASTING_STATES) or getattr(
        cause, "sqlite_errorname", ""
    ).startswith(_LASTING_SQLITE)
    if is_lasting:
        return ArchiveError(f"The archive cannot be used: {words}")
    return ArchiveUnavailableError(f"The archive is unavailable: {words}")
