"""Read a conversation, or a page of it, with its unfinished turns as they stand."""

from collections.abc import Sequence
from contextlib import suppress

from runlane.broker.keys import thread_key
from runlane.broker.queue.enqueue import Rewind, read_job
from runlane.broker.runs import queries
from runlane.broker.runs.history import History
from runlane.broker.runs.lifecycle import Past
from runlane.schemas.errors import InvalidQueryError, NotFoundError
from runlane.schemas.events import Event, RunSteered
from runlane.schemas.messages import UserMessage
from runlane.schemas.state.memory import recall
from runlane.schemas.thread import (
    Thread,
    ThreadEntry,
    ThreadTurn,
    messages_of,
    page_ids,
    said_mark,
    was_replaced,
    without_replaced,
)

MOST_UNFINISHED = 100
"""How many of a thread's unfinished runs have their messages shown."""


async def read_thread(history: History, name: str, tenant: str | None, limit: int | None, cursor: str | None) -> Thread:
    """A page is the last `limit` finished turns before `cursor`, a position in the log."""
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise InvalidQueryError("cursor must be the `cursor` of an earlier page.")
    key, end = thread_key(tenant, name), int(cursor) if cursor else None
    unfinished = await queries.read_unfinished(history.broker, key)  # first, so that no run is missed
    reach = limit and limit + 1  # the turn before a page shows that there is another page
    while True:
        offset, log = await _read_back(history, key, end, reach)
        just_finished = {entry.run_id for entry in log[-len(unfinished) :]}
        active = [run_id for run_id in unfinished if run_id not in just_finished]
        drafts = await _drafts(history, active[:MOST_UNFINISHED], tenant, log)
        standing = without_replaced([*log, *drafts])
        stop, kept = len(log) if end is None else max(end - offset, 0), {entry.run_id for entry in standing}
        positions = [position for position, entry in enumerate(log[:stop]) if entry.run_id in kept]
        start = positions[-limit] if limit and len(positions) > limit else 0
        if start or not (offset and reach):
            break
        reach *= 4
    if not (unfinished or log):
        raise queries.no_such_thread(name)

    on_page = {entry.run_id for entry in (*log[start:stop], *(() if cursor else drafts))}
    shown = [entry for entry in standing if entry.run_id in on_page]
    return Thread(
        id=name,
        tenant=tenant,
        messages=[message for entry in shown for message in messages_of(entry)],
        turns=[ThreadTurn(run_id=one.run_id, status=one.status, message=one.told) for one in shown if not one.imported],
        state=log[-1].state if log else {},
        runs=[entry.run_id for entry in log[start:stop] if not entry.imported],
        active=active,
        replaced_page_ids=sorted(page_ids(log[start:stop]) - page_ids(standing)),
        cursor=str(offset + start) if start else None,
    )


async def _read_back(history: History, key: str, end: int | None, reach: int | None) -> tuple[int, list[ThreadEntry]]:
    """Read a log from at least `reach` entries before `end`. Return the first position read, and the entries.

    Those after `end` are read too, since only a later entry says that an earlier one has been replaced.
    """
    if reach:
        length = await queries.read_thread_length(history.broker, key)
        if (start := min(end or length, length) - reach) > 0:
            with suppress(queries.ArchivedThreadError):
                return start, (await queries.read_thread_log(history.broker, key, start, wary=history.has_archive))[0]
    return 0, await history.thread_log(key)


async def _drafts(
    history: History, run_ids: Sequence[str], tenant: str | None, log: Sequence[ThreadEntry]
) -> list[ThreadEntry]:
    """What unfinished runs would leave in their thread so far.

    A steering message only ever moves to a run ahead of it, so reading from the last run to the first misses none.
    """
    found = [one for run_id in reversed(run_ids) if (one := await _draft(history, run_id, tenant, log))]
    taken = {ticket for _, tickets in found for ticket in tickets}
    drafts: list[ThreadEntry] = []
    for draft, _ in reversed(found):
        if not (draft.run_id in taken or (draft.replaces and was_replaced([*log, *drafts], [draft.replaces]))):
            drafts.append(draft)
    return drafts


async def _draft(
    history: History, run_id: str, tenant: str | None, log: Sequence[ThreadEntry]
) -> tuple[ThreadEntry, list[str]] | None:
    """One run's entry, and the tickets of the messages that it has taken. None if it has been deleted or taken."""
    broker, keys = history.broker, await history.broker.keyspace()
    job = read_job(await broker.call("GET", keys.ARQ_JOB + run_id))  # first, since it goes when the run ends
    try:
        info, _ = await history.describe(run_id, tenant)
        events = await history.journal(run_id, tenant)
    except NotFoundError:
        return None
    if info.id != run_id:
        return None
    draft = ThreadEntry(run_id=run_id, status=info.status, at=info.created_at, messages=[], state={}, doubts={})
    if events := _until_damage(events):
        state = Past(*recall(log, events)).fold()
        draft.messages, draft.times, draft.marks = state.said(), state.conversation.times, state.conversation.marks
        draft.replaces, draft.replaces_message = state.retry_of, state.replaces_message
    elif job:
        rewind = Rewind.model_validate_json(await broker.call("HGET", keys.RUN + run_id, "rewind") or "{}")
        draft.messages, draft.replaces_message = [UserMessage(job.input)], rewind.replace
        draft.marks = {0: said_mark(job.metadata)}
    return draft, [event.ticket for event in events if isinstance(event, RunSteered)]


def _until_damage(events: list[Event]) -> list[Event]:
    """A journal cannot be folded past an event that is missing or unreadable."""
    damaged = (index for index, event in enumerate(events) if event.seq != index + 1 or event.type == "unreadable")
    return events[: next(damaged, None)]
