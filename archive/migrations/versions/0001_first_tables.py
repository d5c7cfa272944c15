"""The first tables. `tables.py` says what the columns mean."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, Integer, LargeBinary, Text, text
from sqlalchemy.dialects.postgresql import ARRAY

revision = "1"
down_revision = None

NUMBER = BigInteger().with_variant(Integer, "sqlite")
BYTEWISE = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "runlane_namespaces",
        Column("namespace", Text, primary_key=True),
        Column("archive_id", Text, nullable=False),
        Column("written", BigInteger, nullable=False, server_default="0"),
    )
    op.create_table(
        "runlane_removals",
        Column("namespace", Text, primary_key=True),
        Column("at", BigInteger, primary_key=True),
        Column("digests", Text, nullable=False),
    )
    _create_runs()
    _index_words()
    op.create_table(
        "runlane_labels",
        Column("label", BigInteger, primary_key=True),
        Column("created", BigInteger, primary_key=True),
        Column("run", NUMBER, ForeignKey("runlane_runs.number", ondelete="CASCADE"), primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("runlane_labels_by_run", "runlane_labels", ["run"])
    op.create_table(
        "runlane_threads",
        Column("number", NUMBER, primary_key=True),
        Column("updated", BigInteger, nullable=False),
        Column("listed", BigInteger),
        Column("owner", BigInteger, nullable=False),
        Column("namespace", Text, nullable=False),
        Column("key", BYTEWISE, nullable=False),
        Column("tenant", Text),
        Column("name", BYTEWISE),
        Column("preview", Text, nullable=False),
        Column("log", LargeBinary, nullable=False),
    )
    _index("threads", "key", "key", unique=True)
    _index("threads", "name", "tenant", "name", "listed", "key")
    _index("threads", "message", "listed", "key")
    op.create_index("runlane_threads_by_owner", "runlane_threads", ["owner", "listed", "key", "name"])
    _index("threads", "time", "updated")
    op.create_table(
        "runlane_files",
        Column("run", NUMBER, ForeignKey("runlane_runs.number", ondelete="CASCADE")),
        Column("thread", NUMBER, ForeignKey("runlane_threads.number", ondelete="CASCADE")),
        Column("id", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("media_type", Text, nullable=False),
        Column("data", LargeBinary, nullable=False),
    )
    for owner in ("run", "thread"):
        op.create_index(f"runlane_files_by_{owner}", "runlane_files", [owner, "id"], unique=True)
    op.create_table(
        "runlane_thread_labels",
        Column("label", Text, primary_key=True),
        Column("thread", NUMBER, ForeignKey("runlane_threads.number", ondelete="CASCADE"), primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("runlane_thread_labels_by_thread", "runlane_thread_labels", ["thread"])
    op.create_table(
        "runlane_prompts",
        Column("namespace", Text, primary_key=True),
        Column("digest", Text, primary_key=True),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_table(
        "runlane_usage",
        Column("namespace", Text, primary_key=True),
        Column("day", Integer, primary_key=True),
        Column("tenant", Text, primary_key=True),
        Column("agent", Text, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("runs", BigInteger, nullable=False),
        Column("input_tokens", BigInteger, nullable=False),
        Column("output_tokens", BigInteger, nullable=False),
        Column("cost", Double, nullable=False),
        Column("unpriced", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    _index("usage", "tenant", "tenant", "day")
    if op.get_bind().dialect.name == "sqlite":
        _describe_indexes()


def _describe_indexes() -> None:
    """SQLite gathers no statistics by itself, and would take a namespace for as rare as a thread.

    Each figure is how many of a million runs share a value in one more column of the index.
    """
    op.execute("ANALYZE runlane_runs")
    sharing = {"id": "1 1", "time": "1", "status": "50000 1 1 1", "agent": "100000 1 1 1", "tenant": "5000 1 1 1"}
    sharing |= {"thread": "10 1", "parent": "2"}
    rows = [f"('runlane_runs', 'runlane_runs_by_{by}', '1000000 1000000 {rest}')" for by, rest in sharing.items()]
    rows += ["('runlane_runs', 'runlane_runs_by_failure', '20000 20000 1 1 1 1')"]
    rows += ["('runlane_labels', 'runlane_labels', '2000000 100 1 1')"]
    rows += ["('runlane_labels', 'runlane_labels_by_run', '2000000 2')"]
    op.execute("DELETE FROM sqlite_stat1 WHERE tbl = 'runlane_runs'")
    op.execute(f"INSERT INTO sqlite_stat1 VALUES {', '.join(rows)}")
    op.execute("ANALYZE sqlite_master")  # which reads them in


def _create_runs() -> None:
    op.create_table(
        "runlane_runs",
        Column("number", NUMBER, primary_key=True),
        Column("created", BigInteger, nullable=False),
        Column("started", BigInteger),
        Column("finished", BigInteger, nullable=False),
        Column("tokens", BigInteger),
        Column("cost", Double),
        Column("tool_failed", Boolean, nullable=False),
        Column("namespace", Text, nullable=False),
        Column("id", BYTEWISE, nullable=False),
        Column("status", Text, nullable=False),
        Column("reason", Text),
        Column("agent", Text, nullable=False),
        Column("queue", Text, nullable=False),
        Column("tenant", Text),
        Column("thread", Text),
        Column("parent", Text),
        Column("retried_as", Text),
        Column("preview", Text, nullable=False),
        Column("exact", Text),
        Column("words", ARRAY(Integer).with_variant(Text, "sqlite"), nullable=False),
        Column("journal", LargeBinary, nullable=False),
        sqlite_autoincrement=True,
    )
    _index("runs", "id", "id", "created", unique=True)
    _index("runs", "time", "created")
    _index("runs", "status", "status", "created", "agent", "tenant")
    _index("runs", "agent", "agent", "created", "status", "tenant")
    _index("runs", "tenant", "tenant", "created", "status", "agent", **_where("tenant IS NOT NULL"))
    _index("runs", "thread", "thread", "created", **_where("thread IS NOT NULL"))
    _index("runs", "parent", "parent", **_where("parent IS NOT NULL"))
    _index("runs", "failure", "created", "status", "agent", "tenant", **_where("tool_failed"))


def _index_words() -> None:
    if op.get_bind().dialect.name == "postgresql":
        op.create_index("runlane_runs_by_word", "runlane_runs", ["words"], postgresql_using="gin")
        return
    op.execute(
        "CREATE VIRTUAL TABLE runlane_words USING fts5"
        "(words, content=runlane_runs, content_rowid=number, detail=none, columnsize=0, tokenize=ascii)"
    )
    op.execute(
        "CREATE TRIGGER runlane_words_added AFTER INSERT ON runlane_runs BEGIN"
        " INSERT INTO runlane_words (rowid, words) VALUES (new.number, new.words); END"
    )
    op.execute(
        "CREATE TRIGGER runlane_words_removed AFTER DELETE ON runlane_runs BEGIN"
        " INSERT INTO runlane_words (runlane_words, rowid, words) VALUES ('delete', old.number, old.words); END"
    )


def _index(table: str, by: str, *columns: str, **options: Any) -> None:
    op.create_index(f"runlane_{table}_by_{by}", f"runlane_{table}", ["namespace", *columns], **options)


def _where(condition: str) -> dict[str, Any]:
    return {"postgresql_where": text(condition), "sqlite_where": text(condition)}
