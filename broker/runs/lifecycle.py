"""Take a claimed run up, and give it up again. Workers and clients both do so here, so they end a run alike."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from pydantic_core import to_json

from runlane.broker import constants
from runlane.broker.connection.client import Broker
from runlane.broker.connection.scripts import milliseconds, present
from runlane.broker.queue.claims import Claim
from runlane.broker.queue.enqueue import ForcedEnding
from runlane.broker.queue.secrets import recorded_names
from runlane.broker.runs import inbox, ops
from runlane.broker.runs.calls import record_result
from runlane.broker.runs.history import History
from runlane.broker.runs.journal import Journal, LostRunError
from runlane.broker.runs.queries import ArchivedThreadError, parse_entries, read_journal, read_thread_log
from runlane.broker.runs.rewinding.replacing import go_back
from runlane.broker.runs.screening import replace_input, withhold
from runlane.schemas.errors import NotFoundError
from runlane.schemas.events import Event, Recollection, RunFinished, RunResumed, RunStarted, Screening, Unreadable
from runlane.schemas.job import DEFAULT_LIMITS, Limits
from runlane.schemas.messages import AssistantMessage, Usage, files_in, with_placeholders
from runlane.schemas.result import keys_taken
from runlane.schemas.search import labels_of
from runlane.schemas.state.actions import for_thread
from runlane.schemas.state.conversation import WITHHELD
from runlane.schemas.state.ending import MESSAGES, Ending
from runlane.schemas.state.memory import Memory, recall, recollect
from runlane.schemas.state.run import RunState
from runlane.schemas.thread import ThreadEntry, label_digests


@dataclass(slots=True)
class Past:
    """What a claimed run starts from."""

    memory: Memory
    events: Sequence[Event] = ()
    thread_entries: int | None = None
    entries: Sequence[ThreadEntry] = ()
    """The last of those, from which `memory` was made."""
    screened: Recollection | None = None
    """A fork's memory, once `on_input` has been through it, for `begin` to record."""

    def fold(self, limits: Limits = DEFAULT_LIMITS) -> RunState:
        state = RunState(self.memory, limits)
        for event in self.events:
            state.apply(event)
        return state


async def read_past(history: History, claim: Claim) -> Past:
    """Read a claimed run's events so far, and its thread. For a new run with no thread, this asks Redis nothing."""
    events = await _events_so_far(history.broker, claim) if claim.seq else []
    if not claim.thread_key:
        return Past((recollect(events) if events else None) or Memory(in_doubt=dict(claim.in_doubt)), events)
    is_retry = any(event.type == "run.retried" for event in events)
    rewind = claim.rewind
    entries, count = await _thread_so_far(history, claim, claim.thread_key, whole=is_retry or bool(rewind))
    if rewind and rewind.replace and not events:  # `begin` records them
        rewind.dropped = await go_back(history, claim, entries, rewind.replace) or None
    return Past(*recall(entries, events, rewind.replace if rewind else None), count, entries)


async def _thread_so_far(history: History, claim: Claim, key: str, whole: bool) -> tuple[list[ThreadEntry], int]:
    """Bring the thread back if it is in the archive. `ArchiveError` means that the run has to wait for that."""
    page, claim.thread_page = claim.thread_page, None
    if page and len(page[1]) < constants.CLAIMED_ENTRIES and not (whole and page[0]):
        return parse_entries(page[1]), page[0] + len(page[1])
    start = 0 if whole else None
    with suppress(ArchivedThreadError):
        return await read_thread_log(history.broker, key, start, wary=history.has_archive)
    await history.restore_thread(claim)
    with suppress(ArchivedThreadError):
        return await read_thread_log(history.broker, key, start)
    raise NotFoundError("Its thread is missing from the archive. Restore the archive, or delete the thread.")


async def _events_so_far(broker: Broker, claim: Claim) -> list[Event]:
    """Insist on every event, since to go on without one, as from an old primary, could repeat a side effect."""
    with suppress(NotFoundError):
        if len(events := await read_journal(broker, claim.id, claim.tenant)) == claim.seq:
            for event in events:
                if isinstance(event, Unreadable):
                    raise ValueError(f"Event {event.seq} of its journal cannot be read: {event.error}")
            return events
    keys = await broker.keyspace()
    if await broker.call("HGET", keys.RUN + claim.id, "owner") != claim.owner.encode():
        raise LostRunError("it changed hands before its journal was read")
    raise NotFoundError("Part of its journal is missing from Redis.")


async def begin(
    journal: Journal,
    past: Past,
    worker: str | None = None,
    limits: Limits | None = None,
    handover: str | None = None,
    context: dict[str, Any] | None = None,
    version: str | None = None,
    screening: Screening | None = None,
) -> None:
    """Record that the run is taken up, on which terms, and what became of its calls meanwhile.

    A holder that does not know the run's agent gives no terms, and those in the journal stand. Nor can it screen
    the input, so it withholds one that `on_input` has yet to see.
    """
    claim, state = journal.claim, journal.state
    new_secrets = sorted(claim.secrets.keys() - recorded_names(past.events)) if claim.secrets else None
    if not (claim.seq or screening or limits) and "on_input" in claim.hooks:
        replace_input(journal, WITHHELD)
        screening = "withheld"
    if claim.seq:
        is_stated = any(getattr(event, "limits", None) for event in past.events)
        journal.emit(
            RunResumed(
                worker=worker,
                version=version,
                takeover=claim.takeover,
                limits=None if is_stated and limits == state.limits else limits,
                handover=None if handover == state.handover else handover,
                thread_entries=None if past.thread_entries == state.thread_entries else past.thread_entries,
                context=None if claim.lineage or context == state.context else context,
                secret_names=new_secrets or None,
                screening=screening,
                input=claim.job.input if screening and claim.job else None,
                memory=past.screened,
            )
        )
        await journal.writer.retry(lambda: inbox.collect(journal, state.open_calls()))
        await inbox.give_up(journal, state.open_calls())
    elif job := claim.job:
        if files := files_in(job.input):
            job = job.model_copy(update={"input": with_placeholders(job.input)})
        journal.emit(
            RunStarted(
                v=claim.v,
                agent=claim.agent,
                job=job,
                files=files or None,
                queued_at=claim.ready_at,
                worker=worker,
                version=version,
                parent=claim.parent,
                limits=limits,
                handover=handover,
                thread_entries=past.thread_entries,
                context_of=claim.context_of,
                secret_names=new_secrets,
                screening=screening,
                **dict(claim.rewind or ()),
            )
        )


async def carry_on(journal: Journal, left: Claim, worker: str, version: str | None) -> None:
    """As `begin`, for the worker that parked the run under the claim `left` and has kept its state.

    The terms are as they were, and no call was cut short. Only the calls that have news are looked at, unless the
    claim does not name all that has come: its list is short, and release 0.1 adds nothing to it.
    """
    claim, waits = journal.claim, journal.state.waits
    journal.emit(RunResumed(worker=worker, version=version, takeover=claim.takeover))
    if len(claim.news) == claim.inbox_count - left.inbox_count:
        calls = [waits.by_id[id] for id in dict.fromkeys(claim.news) if id in waits.by_id]
    else:
        calls = list(waits)
    await journal.writer.retry(lambda: inbox.collect(journal, calls))
    await inbox.give_up(journal, waits.timed)


async def park(journal: Journal, note: str, wait: float | None = None, *, kept: bool = False) -> None:
    """Have the run wait, in no worker's slot, until something reaches its inbox or `wait` seconds pass."""
    await journal.exit(ops.Park(note, milliseconds(wait), journal.claim.inbox_count, kept or None))


async def decline(journal: Journal, note: str, wait: float, builds: str) -> None:
    """Have the run wait up to `wait` seconds for a worker of a build other than `builds`."""
    await journal.exit(ops.Decline(note, milliseconds(wait), journal.claim.inbox_count, builds))


async def release(journal: Journal) -> None:
    """Hand the run back, for another worker to go on with."""
    await journal.exit(ops.Release())


async def finish(journal: Journal, ending: Ending, *, by_client: bool = False) -> RunFinished | None:
    """Give every open call a result, and publish the run's.

    With sub-agents still at work, this cancels them, parks the run and returns None: only their results can say what
    they did and spent. Whoever holds the run next finds the ending waiting.
    """
    state, claim, job = journal.state, journal.claim, journal.claim.job
    withhold(journal)
    open_calls = state.open_calls()
    if children := [call.child for call in open_calls if call.child]:
        force_ending(journal, ending)
        for child in children:
            journal.attach(ops.ForceEnding(child, {"status": "cancelled", "error": constants.ORPHANED}))
        await park(journal, "Waiting for its sub-agents to end.")
        return None

    if open_calls:
        await inbox.unresolved(journal, [one for one in open_calls if one.deferred or one.may_have_acted])
        withhold(journal)
        why = f"The run was {ending.status} before this call ended."
        for call in state.open_calls():
            record_result(journal, call, call.result("skipped", why))
    ending = ending.given(state.effects, state.handover)
    result = RunFinished(
        run_id=claim.id,
        agent=claim.agent,
        thread=job and job.thread,
        metadata=(job and job.metadata) or {},
        parent=claim.parent,
        fork_of=state.fork_of,
        status=ending.status,
        reason=ending.reason,
        blocked=ending.blocked,
        output=ending.output,
        message=_words_for_user(ending),
        error=ending.error,
        public_error=ending.public_error,
        usage=Usage.total(state.usages),
        effects=state.effects,
    )
    # A message that is not kept replaces none, and a turn that has been replaced stays out.
    is_void = (claim.rewind and state.screening == "withheld") or state.is_replaced
    entry = _thread_entry(journal, ending) if claim.thread_key and not is_void else None
    if entry and state.has_files:
        entry = entry.as_stored()
    retention = journal.writer.retention
    keep = retention.problems if result.status in ("failed", "escalated") else retention.runs
    exit = ops.Finish(
        status=result.status,
        reason=result.reason,
        tokens=result.usage.tokens,
        cost=result.usage.cost,
        keep=milliseconds(retention.forks if claim.is_fork else keep),
        keep_thread=milliseconds(retention.threads),
        by_client=by_client,
        has_thread_entry=entry is not None,
        compacted=bool(entry and entry.compacted is not None),
        files=[file.id for file in entry.files if file.id in state.files] if entry and entry.files else None,
    )
    await journal.exit(exit, result, entry)
    return result


def force_ending(journal: Journal, ending: Ending) -> None:
    """Store how the run is to end, so that it does no more work whoever holds it next."""
    stored = present(status=ending.status, reason=ending.reason, error=ending.error, message=ending.message)
    journal.attach(
        ops.ForceEnding(journal.claim.id, cast(ForcedEnding, stored), ending.public_error, ending.blocked or None)
    )


def _words_for_user(ending: Ending) -> str:
    return MESSAGES[ending.status] if ending.message is None else ending.message


def _thread_entry(journal: Journal, ending: Ending) -> ThreadEntry:
    state, conversation, job = journal.state, journal.state.conversation, journal.claim.job
    if ending.output not in (None, "") and not state.answer:  # a workflow's answer, which is no model's reply
        text = ending.output if isinstance(ending.output, str) else to_json(ending.output).decode()
        conversation.add(AssistantMessage(text))
    said, compacted = state.said(), conversation.for_thread()
    has_unscreened_copies = compacted is not None and state.has_unscreened_memory
    return ThreadEntry(
        run_id=journal.claim.id,
        agent=state.agent,
        status=ending.status,
        at=journal.now(),
        messages=said,
        times=conversation.times if said else None,
        marks=conversation.marks or None,
        told=None if ending.status == "completed" or ending.blocked else _words_for_user(ending),
        compacted=compacted,
        replaces=state.retry_of,
        replaces_message=state.replaces_message,
        waypoints=state.waypoints(),
        state=state.store,
        doubts=state.in_doubt,
        actions=for_thread(state.actions(journal.claim.id)) if state.effects or len(conversation.added) > 2 else None,
        dropped=for_thread(state.dropped) if state.dropped else None,
        setup=conversation.setup,
        edited=conversation.edited,
        thread=job and job.thread,
        labels=label_digests(labels_of(job.metadata)) if job and job.metadata else None,
        keys=keys_taken(state.effects) or None,
        screened=True if state.screening and not (state.has_unscreened_answers or has_unscreened_copies) else None,
    )
