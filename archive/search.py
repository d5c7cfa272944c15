"""Index runs by their metadata and words, and find them again.

What a user typed reaches SQL only as a hash or a bound value, so none of it is ever read as a pattern.
"""

import sys
import zlib
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any

from sqlalchemy import ColumnElement, Row, Select, Text, func, literal, select, text, type_coerce
from sqlalchemy.ext.asyncio import AsyncConnection

from runlane.archive import tables
from runlane.archive.database import Database
from runlane.archive.facts import words_of_journal
from runlane.archive.packing import storable, unpack
from runlane.archive.tables import runs
from runlane.schemas.search import Labels, Search

AnyRow = Row[*tuple[Any, ...]]
AnySelect = Select[*tuple[Any, ...]]

_RECENT = 3000
"""How many runs are looked through at a time for a word or a prefix, whose indexes have no order of time."""
_WORTH_GOING_ON = 10
"""If that many of them match, to look further costs less than to ask the index."""
_SAMPLE = 100


def label_hashes(namespace: str, labels: Labels) -> set[int]:
    return {
        int.from_bytes(blake2b(ascii((namespace, *label)).encode(), digest_size=8).digest(), signed=True)
        for label in labels
    }


def word_hashes(words: Iterable[str]) -> list[int]:
    return [zlib.crc32(word.encode()) >> 1 for word in words]


async def newest(
    database: Database, query: AnySelect, search: Search | None, before: int, limit: int
) -> Sequence[AnyRow]:
    """The newest `limit` runs of `query` that match `search`, and were created before `before`."""
    search = search or Search()
    if search.words:
        query = query.add_columns(runs.c.journal)
    found: list[AnyRow] = []
    async with database.reading() as connection:
        await database.plan_for_values(connection)
        query, created = await _with_ordered_filters(connection, database, query, search, before)
        while True:
            wanted = limit - len(found)
            rows = await _page(connection, database, query.where(created < before), created, search, wanted)
            found += (row for row in rows if _has_words(row, search))
            if len(rows) < wanted or len(found) == limit:
                return found
            before = rows[-1].created


async def _with_ordered_filters(
    connection: AsyncConnection, database: Database, query: AnySelect, search: Search, before: int
) -> tuple[AnySelect, ColumnElement[int]]:
    """Add the filters whose indexes are in order of time. Also return the column that has that order."""
    if search.thread:
        query = query.where(runs.c.thread == storable(search.thread))
    if search.tool_failed:
        query = query.where(text("tool_failed"))  # SQLite needs the index's own words
    if not search.labels:
        return query, runs.c.created
    hashes = label_hashes(database.namespace, search.labels)
    rarest = await _rarest(connection, query, hashes, before)
    for label in hashes - {rarest}:
        other = tables.labels.alias().c
        has_it = select(other.run).where(
            other.label == label, other.created == runs.c.created, other.run == runs.c.number
        )
        query = query.where(has_it.scalar_subquery().is_not(None))  # as a join, PostgreSQL misjudges it badly
    if rarest is None:
        return query, runs.c.created
    labels = tables.labels.c
    return query.where(labels.label == rarest, labels.run == runs.c.number), labels.created


async def _rarest(connection: AsyncConnection, query: AnySelect, hashes: set[int], before: int) -> int | None:
    """The label to go by, or None for `query`'s own filters: whichever reaches furthest back for a sample of runs."""
    labels = tables.labels.c
    choices: dict[int | None, Select[int]] = {one: select(labels.created).where(labels.label == one) for one in hashes}
    choices[None] = query.with_only_columns(runs.c.created)
    reaches = []
    for choice in choices.values():
        [created] = choice.selected_columns
        reaches.append(
            choice.where(created < before).order_by(created.desc()).offset(_SAMPLE).limit(1).scalar_subquery()
        )
    found = (await connection.execute(select(*reaches))).one()
    return min(zip(choices, found, strict=True), key=lambda pair: pair[1] or 0)[0]


async def _page(
    connection: AsyncConnection,
    database: Database,
    query: AnySelect,
    created: ColumnElement[int],
    search: Search,
    limit: int,
) -> Sequence[AnyRow]:
    """A common word or prefix fills a page from the newest runs. A rare one has few enough matches to sort them all."""
    in_order = query.order_by(created.desc())
    if not (search.words or search.id_prefix):
        return (await connection.execute(in_order.limit(limit))).all()

    rows, rest, conditions = list[AnyRow](), in_order, _row_by_row(database, search)
    while True:
        edge = await connection.scalar(rest.with_only_columns(created).offset(_RECENT).limit(1))
        window = rest.where(created >= (edge or 0), *conditions)
        rows += (found := (await connection.execute(window.limit(limit - len(rows)))).all())
        if len(rows) == limit or edge is None:
            return rows
        rest = in_order.where(created < edge)
        if len(found) < _WORTH_GOING_ON:
            break
    age = runs.c.created + 0  # which hides the index of time from the planner
    matches = query.with_only_columns(runs.c.number).where(age < edge, *_by_index(database, search))
    page = matches.order_by(age.desc()).limit(limit - len(rows)).cte().prefix_with("MATERIALIZED")
    whole = select(*query.selected_columns).where(runs.c.number.in_(select(page.c.number)))
    return rows + list(await connection.execute(whole.order_by(age.desc())))


def _row_by_row(database: Database, search: Search) -> list[ColumnElement[bool]]:
    """The conditions on words and the prefix, in forms that no index serves."""
    conditions, hashes = [], word_hashes(search.words)
    if search.id_prefix:
        conditions.append(func.substr(runs.c.id, 1, len(search.id_prefix)) == storable(search.id_prefix))
    if database.is_sqlite:
        spaced = literal(" ") + type_coerce(runs.c.words, Text) + " "
        return conditions + [func.instr(spaced, f" {one} ") > 0 for one in hashes]
    return conditions + [func.array_position(runs.c.words, one).is_not(None) for one in hashes]


def _by_index(database: Database, search: Search) -> list[ColumnElement[bool]]:
    conditions, hashes = list[ColumnElement[bool]](), word_hashes(search.words)
    if search.id_prefix:
        prefix = storable(search.id_prefix)
        conditions += [runs.c.id >= prefix, runs.c.id < prefix + chr(sys.maxunicode)]
    if hashes and database.is_sqlite:
        words = tables.sqlite_words.c
        matches = select(words.rowid).where(words.runlane_words.match(" ".join(map(str, hashes))))
        conditions.append(runs.c.number.in_(matches))
    elif hashes:
        conditions.append(runs.c.words.contains(hashes))
    return conditions


def _has_words(row: AnyRow, search: Search) -> bool:
    """Two words can share a hash, so the run itself has the last say."""
    return not search.words or search.words <= words_of_journal(unpack(row.journal))
