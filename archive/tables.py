"""The archive's tables. Times are microseconds since the epoch, by Redis's clock.

A change here needs a migration in `migrations/versions`.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    column,
    table,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY

NUMBER = BigInteger().with_variant(Integer, "sqlite")
"""SQLite counts rows by itself only in a column of exactly this type."""
BYTEWISE = Text().with_variant(Text(collation="C"), "postgresql")
"""Text that sorts by its bytes, so that a prefix is a range of an index."""


class _SpacedNumbers(TypeDecorator[list[int]]):
    """A list of numbers as text, which SQLite's full-text index reads as so many words."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: list[int] | None, dialect: Dialect) -> str:
        return " ".join(map(str, value or ()))


def _where(condition: str) -> dict[str, Any]:
    return {"postgresql_where": text(condition), "sqlite_where": text(condition)}


metadata = MetaData()

namespaces = Table(
    "runlane_namespaces",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("archive_id", Text, nullable=False),  # random; Redis records it, to tell this archive from any other
    Column("written", BigInteger, nullable=False, server_default="0"),  # its last write; see `recovery.py`
)

# What has been deleted or erased, so that it can be removed again from a Redis that has gone back in time.
removals = Table(
    "runlane_removals",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("at", BigInteger, primary_key=True),
    Column("digests", Text, nullable=False),  # with spaces between them
)

runs = Table(
    "runlane_runs",
    metadata,
    Column("number", NUMBER, primary_key=True),  # rises in the order in which a namespace's runs are committed
    Column("created", BigInteger, nullable=False),
    Column("started", BigInteger),
    Column("finished", BigInteger, nullable=False),
    Column("tokens", BigInteger),
    Column("cost", Double),
    Column("tool_failed", Boolean, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("id", BYTEWISE, nullable=False),  # it can come again, with a later `created`
    Column("status", Text, nullable=False),
    Column("reason", Text),
    Column("agent", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("tenant", Text),
    Column("thread", Text),
    Column("parent", Text),
    Column("retried_as", Text),
    Column("preview", Text, nullable=False),
    Column("exact", Text),  # JSON of the values above that `storable` had to change, as they were
    # A 31-bit hash of each word of the input and the answer. Hashes are smaller than words, and an index that
    # is slow to forget a deleted row keeps no text of it.
    Column("words", ARRAY(Integer).with_variant(_SpacedNumbers(), "sqlite"), nullable=False),
    Column("journal", LargeBinary, nullable=False),  # the events, packed
    Index("runlane_runs_by_id", "namespace", "id", "created", unique=True),
    Index("runlane_runs_by_time", "namespace", "created"),
    # The columns after `created` let a search by several filters pass over a run without fetching its row.
    Index("runlane_runs_by_status", "namespace", "status", "created", "agent", "tenant"),
    Index("runlane_runs_by_agent", "namespace", "agent", "created", "status", "tenant"),
    Index(
        "runlane_runs_by_tenant", "namespace", "tenant", "created", "status", "agent", **_where("tenant IS NOT NULL")
    ),
    Index("runlane_runs_by_thread", "namespace", "thread", "created", **_where("thread IS NOT NULL")),
    Index("runlane_runs_by_parent", "namespace", "parent", **_where("parent IS NOT NULL")),
    Index("runlane_runs_by_failure", "namespace", "created", "status", "agent", "tenant", **_where("tool_failed")),
    Index("runlane_runs_by_word", "words", postgresql_using="gin").ddl_if(dialect="postgresql"),
    sqlite_autoincrement=True,
)

sqlite_words = table("runlane_words", column("rowid"), column("runlane_words"))
"""SQLite's full-text index of `runs.words`, which triggers keep. Its `rowid` is the run's `number`.

It is searched through the hidden column that has its own name.
"""

labels = Table(
    "runlane_labels",
    metadata,
    Column("label", BigInteger, primary_key=True),  # a 64-bit hash of the namespace, a metadata key and its value
    Column("created", BigInteger, primary_key=True),  # the run's, so that a page is a range of this key
    Column("run", NUMBER, ForeignKey(runs.c.number, ondelete="CASCADE"), primary_key=True),
    Index("runlane_labels_by_run", "run"),
    sqlite_with_rowid=False,
)

threads = Table(
    "runlane_threads",
    metadata,
    Column("number", NUMBER, primary_key=True),
    Column("updated", BigInteger, nullable=False),  # when its last run ended, or it was last found to be in use
    Column("listed", BigInteger),  # when it was last sent a message; none if its tenant or name is unknown
    Column("owner", BigInteger, nullable=False),  # a 64-bit hash of the namespace and the tenant
    Column("namespace", Text, nullable=False),
    Column("key", BYTEWISE, nullable=False),  # `thread_key` of the tenant and the name
    Column("tenant", Text),  # unknown if all its runs had gone before there was an archive
    Column("name", BYTEWISE),  # unknown if, besides, only release 0.1.0 wrote to it
    Column("preview", Text, nullable=False),
    Column("log", LargeBinary, nullable=False),  # the entries, packed
    Index("runlane_threads_by_key", "namespace", "key", unique=True),
    Index("runlane_threads_by_name", "namespace", "tenant", "name", "listed", "key"),
    Index("runlane_threads_by_message", "namespace", "listed", "key"),
    # A listing by a common prefix passes over the tenant's other threads in this index, without fetching their rows.
    Index("runlane_threads_by_owner", "owner", "listed", "key", "name"),
    Index("runlane_threads_by_time", "namespace", "updated"),
)

files = Table(
    "runlane_files",
    metadata,
    Column("run", NUMBER, ForeignKey(runs.c.number, ondelete="CASCADE")),  # each file has this or `thread`
    Column("thread", NUMBER, ForeignKey(threads.c.number, ondelete="CASCADE")),
    Column("id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("media_type", Text, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("runlane_files_by_run", "run", "id", unique=True),
    Index("runlane_files_by_thread", "thread", "id", unique=True),
)

# These let an erasure find a thread whose runs have been deleted.
thread_labels = Table(
    "runlane_thread_labels",
    metadata,
    Column("label", Text, primary_key=True),  # one of the `labels` of any of its entries
    Column("thread", NUMBER, ForeignKey(threads.c.number, ondelete="CASCADE"), primary_key=True),
    Index("runlane_thread_labels_by_thread", "thread"),
    sqlite_with_rowid=False,
)

prompts = Table(
    "runlane_prompts",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

# Running totals, added to as each run is stored. They name no run, so they outlive deletion and erasure.
usage = Table(
    "runlane_usage",
    metadata,
    Column("namespace", Text, primary_key=True),
    Column("day", Integer, primary_key=True),  # UTC days since the epoch
    Column("tenant", Text, primary_key=True),  # empty for none
    Column("agent", Text, primary_key=True),
    Column("model", Text, primary_key=True),  # empty for runs that asked none
    Column("runs", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("cost", Double, nullable=False),
    Column("unpriced", BigInteger, nullable=False),  # replies whose cost is unknown, and so is not in `cost`
    Index("runlane_usage_by_tenant", "namespace", "tenant", "day"),
    sqlite_with_rowid=False,
)
