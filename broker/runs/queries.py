"""Read runs, journals and threads. Nothing here writes or blocks."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from itertools import compress

from pydantic_core import to_json

from runlane.broker.connection.client import Broker
from runlane.broker.connection.scripts import Query, Reply, Script, text
from runlane.broker.queue.enqueue import read_job
from runlane.schemas.errors import ArchiveError, NotFoundError, RunlaneError
from runlane.schemas.events import Event, Gap, Unreadable, parse_event, parse_result
from runlane.schemas.result import Result, RunInfo, RunPage, Status
from runlane.schemas.search import Labels, Search, labels_of
from runlane.schemas.thread import ThreadEntry

_DESCRIBE = Query("queries/describe")
_LIST = Script("queries/list")
_READ_JOURNAL = Query("queries/read_journal")
_READ_RESULT = Query("queries/read_result")
_READ_FEED = Script("streams/read_feed")
_READ_THREAD = Script("queries/read_thread")

PAGE = 250


class ArchivedThreadError(ArchiveError):
    """A thread's log is in the archive, or may be."""


@dataclass(frozen=True, slots=True)
class Page:
    events: list[Event]
    after: int
    """Where to read on from."""
    final: bool = False


class _Described(Reply):
    run: RunInfo
    open_requests: int


class _Listed(Reply):
    runs: Sequence[RunInfo] = ()
    cursor: str | None = None
    """The creation time to go on from, unless this is the end."""


class _FeedBounds(Reply):
    first: int
    last: int
    numbers: Sequence[int] = ()
    """Of the entries that were read."""


def no_such_run(run_id: str) -> NotFoundError:
    return NotFoundError(
        f"There is no run {run_id!r} for this tenant. It may have expired, or belong to a tenant you did not name."
    )


async def describe(broker: Broker, run_id: str, tenant: str | None, any_tenant: bool = False) -> tuple[RunInfo, int]:
    """Return how the run stands, and how many open requests it and its sub-agents have."""
    reply = await _DESCRIBE(broker, id=run_id, tenant=tenant, any_tenant=any_tenant)
    if not reply:
        raise no_such_run(run_id)
    described = _Described.model_validate_json(reply)
    return described.run, described.open_requests


async def resolve_alias(broker: Broker, run_id: str) -> tuple[str, str | None]:
    """A job that became the answer to a question stands for the run that asked. Return that run, and the question."""
    keys = await broker.keyspace()
    alias, answered = await broker.call("HMGET", keys.RUN + run_id, "alias", "answered")
    return text(alias) or run_id, text(answered)


async def read_archive_id(broker: Broker) -> str | None:
    """The id of the namespace's archive, if it has one."""
    keys = await broker.keyspace()
    return text(await broker.call("HGET", keys.ARCHIVE, "id"))


async def list_runs(
    broker: Broker,
    *,
    status: Status | None,
    agent: str | None,
    tenant: str | None,
    since: float | None,
    until: float | None,
    cursor: str | None,
    limit: int,
    search: Search | None = None,
    unarchived: bool = False,
) -> RunPage:
    """With `unarchived`, pass over the runs that the archive has, since it has indexes to search them by."""
    bounds = [bound for bound in (cursor and int(cursor), until and round(until * 1e6)) if bound]
    before = f"({min(bounds)}" if bounds else "+inf"
    filters = {"status": status, "agent": agent, "tenant": tenant, "from": f"{(since or 0) * 1e6:.0f}"}
    search = search or Search()
    terms = {
        "thread": search.thread,
        "id_prefix": search.id_prefix,
        "tool_failed": "1" if search.tool_failed else None,
        "needles": [(to_json(name).decode(), to_json(value).decode()[1:-1]) for name, value in search.labels] or None,
        "unarchived": unarchived,
    }
    runs: list[RunInfo] = []
    while True:
        reply, *texts = await _LIST(broker, before=before, limit=min(limit - len(runs), PAGE), **filters, **terms)
        page = _Listed.model_validate_json(reply)
        runs += compress(page.runs, (search.labels <= _labels_in(one) for one in texts)) if texts else page.runs
        if not page.cursor or len(runs) >= limit:
            return RunPage(runs=runs, cursor=page.cursor)
        before = f"({page.cursor}"


def _labels_in(job_or_result: bytes) -> Labels:
    holder = read_job(job_or_result) or parse_result(job_or_result)
    return labels_of(holder.metadata if holder else None)


async def every_run(
    broker: Broker,
    status: Status | None = None,
    agent: str | None = None,
    tenant: str | None = None,
    since: float | None = None,
    until: float | None = None,
) -> AsyncGenerator[RunInfo, None]:
    """All that match, newest first."""
    cursor = None
    while True:
        page = await list_runs(
            broker, status=status, agent=agent, tenant=tenant, since=since, until=until, cursor=cursor, limit=PAGE
        )
        for run in page.runs:
            yield run
        if not (cursor := page.cursor):
            return


async def read_page(broker: Broker, run_id: str, tenant: str | None, after: int) -> Page:
    reply = await _READ_JOURNAL(broker, id=run_id, tenant=tenant, after=after, limit=PAGE)
    if not reply:
        raise no_such_run(run_id)
    final, *lines = reply
    return Page(parse_journal(lines, run_id, tenant, after), after + len(lines), bool(final))


def parse_journal(lines: Sequence[bytes], run_id: str, tenant: str | None, after: int = 0) -> list[Event]:
    """An event that cannot be read is given the place after the one before it."""
    events = [parse_event(line) for line in lines]
    for event in events:
        if isinstance(event, Unreadable):
            event.run_id, event.tenant, event.seq = run_id, tenant, after + 1
        after = event.seq
    return events


async def read_journal(broker: Broker, run_id: str, tenant: str | None) -> list[Event]:
    events: list[Event] = []
    while True:
        page = await read_page(broker, run_id, tenant, len(events))
        events += page.events
        if len(page.events) < PAGE:
            return events


async def read_result(broker: Broker, run_id: str, tenant: str | None) -> Result | None:
    reply = await _READ_RESULT(broker, id=run_id, tenant=tenant)
    if reply is None:
        raise no_such_run(run_id)
    return result_of(run_id, reply[0]) if reply else None


def result_of(run_id: str, last_event: bytes) -> Result:
    if not (result := parse_result(last_event)):
        raise RunlaneError(f"The run {run_id!r} has ended, but what is stored as its result is not one.")
    return result


async def feed_bounds(broker: Broker) -> tuple[int, int]:
    """The numbers of the oldest entry still in the trace feed, and of the newest."""
    [head] = await _READ_FEED(broker)
    bounds = _FeedBounds.model_validate_json(head)
    return bounds.first, bounds.last


async def read_feed(broker: Broker, after: int) -> Page:
    head, *lines = await _READ_FEED(broker, after=after, limit=PAGE)
    bounds = _FeedBounds.model_validate_json(head)
    first, last = bounds.first, bounds.last
    if after > last or after < first - 1:
        missed = None if after > last else first - 1 - after
        return Page([Gap(missed=missed, feed_id=feed_cursor(first - 1))], first - 1)
    events: list[Event] = []
    for number, line in zip(bounds.numbers, lines, strict=True):
        event = parse_event(line)
        event.feed_id = feed_cursor(number)
        events += [*_erased_between(after, number), event]
        after = number
    return Page(events, after) if len(lines) == PAGE else Page(events + _erased_between(after, last + 1), last)


def _erased_between(number: int, later: int) -> list[Event]:
    return [Gap(missed=later - number - 1, feed_id=feed_cursor(later - 1))] if later > number + 1 else []


def feed_cursor(number: int) -> str:
    """The entry's id in the stream; `0-0` lies before them all."""
    return f"1-{number}" if number >= 0 else "0-0"


def feed_number(cursor: str) -> int:
    epoch, _, number = cursor.partition("-")
    if cursor == "0-0":
        return -1
    if epoch != "1" or not (number.isascii() and number.isdigit() and len(number) < 16):
        raise ValueError(f"{cursor[:50]!r} is not a cursor of the trace feed. Use the `cursor` of one of its events.")
    return int(number)


def parse_entries(page: Sequence[bytes]) -> list[ThreadEntry]:
    parse = ThreadEntry.__pydantic_validator__.validate_json  # each run on a thread parses all of its entries
    return [parse(entry, extra="ignore") for entry in page]


async def read_thread_log(
    broker: Broker, key: str, start: int | None, wary: bool = False
) -> tuple[list[ThreadEntry], int]:
    """Read a thread's entries, from `start` or else its latest compaction, and say how many it has in all.

    With `wary`, a log that has not come back counts as archived until Redis has been told what the archive has.
    """
    entries: list[ThreadEntry] = []
    while reply := await _READ_THREAD(broker, key=key, start=start, limit=PAGE, wary=wary):
        position, page = reply
        entries += parse_entries(page)
        start = position + len(page)
        if len(page) < PAGE:
            return entries, start
    raise ArchivedThreadError("The thread is in the archive.")


async def read_unfinished(broker: Broker, key: str) -> list[str]:
    """A thread's unfinished runs, the active one first."""
    keys = await broker.keyspace()
    return [run_id.decode() for run_id in await broker.call("LRANGE", keys.THREAD_RUNS + key, 0, -1)]


async def read_thread_length(broker: Broker, key: str) -> int:
    """How many of a thread's entries Redis has."""
    keys = await broker.keyspace()
    return int(await broker.call("LLEN", keys.THREAD_LOG + key))


def no_such_thread(thread: str) -> NotFoundError:
    return NotFoundError(f"There is no thread {thread!r} for this tenant.")
