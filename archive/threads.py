"""Store idle threads in the archive, and find them there."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import delete, desc, select, tuple_
from sqlalchemy.ext.asyncio import AsyncConnection

from runlane.archive.database import Database
from runlane.archive.packing import pack, pack_each, storable, unpack
from runlane.archive.recovery import in_step
from runlane.archive.search import AnyRow, AnySelect, label_hashes
from runlane.archive.storing import Row, copy_files, microseconds
from runlane.archive.tables import files, thread_labels, threads
from runlane.broker.archiving.threads import IdleThread, file_ids, still_idle
from runlane.broker.connection.client import Broker
from runlane.broker.keys import thread_key
from runlane.broker.threads.places import Listed, Place, Scope, Summary
from runlane.schemas.state.thread_log import facts_of_entry, merge_logs, preview_of

_FEW_ENOUGH_TO_SORT = 12_000
_LAST_NAME = chr(sys.maxunicode) * 256


@dataclass(frozen=True, slots=True)
class _Packed:
    row: Row
    labels: set[str]
    """The digests of its runs' metadata."""
    files: set[str]


async def store_threads(database: Database, broker: Broker, found: Sequence[IdleThread]) -> list[IdleThread]:
    """Commit those threads that are still idle, and return them. What the archive has of them already is kept."""
    insert = database.insert(threads)
    upsert = insert.on_conflict_do_update(
        index_elements=["namespace", "key"],
        set_={
            name: insert.excluded[name] for name in ("updated", "listed", "tenant", "owner", "name", "preview", "log")
        },
    ).returning(threads.c.key, threads.c.number)
    async with in_step(database, broker) as connection:
        if not (idle := await still_idle(broker, found)):
            return []
        these = select(threads).where(
            threads.c.namespace == database.namespace, threads.c.key.in_([thread.key for thread in idle])
        )
        earlier = {row.key: row for row in await connection.execute(these)}
        packed = dict(await pack_each(idle, lambda one: (one.key, _pack(database, one, earlier.get(one.key)))))
        stored = await connection.execute(upsert, [one.row for one in packed.values()])
        if labels := [{"label": label, "thread": row.number} for row in stored for label in packed[row.key].labels]:
            await connection.execute(database.insert(thread_labels).on_conflict_do_nothing(), labels)
        await _store_files(connection, database, broker, {key: one.files for key, one in packed.items()})
    return idle


async def newest(database: Database, scope: Scope, before: Place, limit: int) -> list[Listed]:
    """A rare prefix has few enough threads to sort them all. Any other listing reads an index by time.

    Each query is worded to suit one index, since a planner's statistics cannot tell how old a prefix's threads are.
    """
    column = threads.c
    whose = [] if scope.all_tenants else [column.tenant == scope.tenant]
    named = [column.name >= scope.prefix, column.name <= scope.prefix + _LAST_NAME] if scope.prefix else []
    query = select(column.listed, column.key, column.name, column.tenant).where(*whose, *named)
    in_namespace = query.where(column.namespace == database.namespace)
    async with database.reading() as connection:
        if named and (floor := await _page_floor(connection, in_namespace, before, limit)) is not None:
            query = in_namespace.where(column.listed >= floor)
            order = [column.listed + 0, column.key]  # which leaves the index by name
        else:
            query = query.where(column.owner == _owner(database, scope.tenant)) if whose else in_namespace
            order = [column.listed, column.key]
            await database.forbid_sorting(connection)
        page = query.where(tuple_(*order) < tuple(before)).order_by(*map(desc, order)).limit(limit)
        return [Listed(Place(at, key), name, tenant) for at, key, name, tenant in await connection.execute(page)]


async def summaries(database: Database, keys: Collection[str]) -> dict[str, Summary]:
    query = select(threads.c.key, threads.c.listed, threads.c.preview).where(
        threads.c.namespace == database.namespace, threads.c.key.in_(keys)
    )
    async with database.reading() as connection:
        return {key: Summary(at or 0, preview) for key, at, preview in await connection.execute(query)}


async def _page_floor(connection: AsyncConnection, named: AnySelect, before: Place, limit: int) -> int | None:
    """A time that no thread of the page is older than, or None if there are too many threads to sort.

    It goes by a sample, the keys that begin with 0, since to fetch a row costs ten times as much as to pass over it.
    """
    column, most = threads.c, _FEW_ENOUGH_TO_SORT // 16
    sample = named.where(column.key < "1", column.listed.is_not(None)).order_by(column.tenant, column.name)
    times = (await connection.scalars(sample.with_only_columns(column.listed).limit(most))).all()
    if len(times) == most:
        return None
    older: list[int] = sorted((at for at in times if at < before.at), reverse=True)
    return older[limit] if len(older) > limit else 0


def _owner(database: Database, tenant: str | None) -> int:
    [owner] = label_hashes(database.namespace, frozenset({("tenant", tenant or "")}))
    return owner


def _pack(database: Database, thread: IdleThread, earlier: AnyRow | None) -> _Packed:
    lines = merge_logs(unpack(earlier.log), thread.lines) if earlier else thread.lines
    entries = [facts_of_entry(line) for line in lines]
    tenant = thread.tenant or (earlier.tenant if earlier else None)
    names = [thread.name, earlier.name if earlier else None, *(entry.thread for entry in entries)]
    name = next(filter(None, names), None)
    updated = microseconds(entries[-1].at) if entries[-1].at else int(thread.since)
    listed = max(int(thread.listed or updated), (earlier.listed if earlier else None) or 0)
    row = {
        "namespace": database.namespace,
        "key": thread.key,
        "tenant": tenant,
        "owner": _owner(database, tenant),
        "name": name,
        "updated": updated,
        "listed": listed if name and thread_key(tenant, name) == thread.key else None,
        "preview": storable(preview_of(lines)),
        "log": pack(lines),
    }
    return _Packed(row, {label for entry in entries for label in entry.labels or ()}, file_ids(lines))


async def _store_files(
    connection: AsyncConnection, database: Database, broker: Broker, named: Mapping[str, set[str]]
) -> None:
    """Leave the archive with the files that each thread's log names. Those that it has never return to Redis."""
    keys = await broker.keyspace()
    query = select(threads.c.key, threads.c.number, files.c.id).select_from(threads.outerjoin(files))
    these = query.where(threads.c.namespace == database.namespace, threads.c.key.in_(named))
    rows = (await connection.execute(these)).all()
    stored = {(row.key, row.id) for row in rows}
    for row in rows:
        if row.id and row.id not in named[row.key]:  # middleware has removed it since
            await connection.execute(delete(files).where(files.c.thread == row.number, files.c.id == row.id))
    for key, number in {(row.key, row.number) for row in rows}:
        lacking = [id for id in named[key] if (key, id) not in stored]
        await copy_files(connection, broker, keys.THREAD_FILES + key, lacking, {"thread": number})
