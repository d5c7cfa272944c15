"""Start a run from a copy of part of another's journal: a retry, or a fork."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

from runlane.broker.connection.scripts import Script
from runlane.broker.queue.enqueue import Admission, admit
from runlane.broker.queue.files import encode_files
from runlane.broker.queue.secrets import recorded_names
from runlane.broker.runs.history import History
from runlane.broker.runs.prompts import past_of
from runlane.broker.runs.queries import read_unfinished
from runlane.broker.runs.rewinding import actions, forks
from runlane.schemas.base import digest
from runlane.schemas.errors import ConflictError, InvalidJobError, NotFoundError
from runlane.schemas.events import (
    Event,
    Recollection,
    RunForked,
    RunResumed,
    RunRetried,
    RunStarted,
    RunSteered,
    StepRequested,
    ToolDeferred,
    ToolFinished,
    ToolStarted,
    Unreadable,
)
from runlane.schemas.messages import File, files_among, files_in
from runlane.schemas.result import Action, RunInfo
from runlane.schemas.state.actions import distinct, not_among
from runlane.schemas.state.fork import before_step
from runlane.schemas.state.retry import AGAIN, REPLACED, renumbered, retry_prefix
from runlane.schemas.thread import was_replaced, without_replaced

_LEAVE_RECEIPT = Script("server/leave_receipt")

MAX_FORKS = 1000
"""Of one run and its forks, or of all the runs of one thread."""

Secrets = dict[str, str] | None


async def retry(
    history: History, run_id: str, tenant: str | None, receipt: str | None = None, secrets: Secrets = None
) -> str:
    """Return the new run's id. A run has only one retry, since a second would repeat the first one's effects."""
    info, _ = await history.describe(run_id, tenant)
    if info.retried_as:
        await _LEAVE_RECEIPT(history.broker, receipt=receipt)
        return info.retried_as
    if info.status not in ("failed", "escalated"):
        raise ConflictError(f"Only a failed or escalated run can be retried. This one is {info.status}.")
    first, events, origin = await _source(history, info, secrets, "retry")

    attempts = [run_id, *(event.retry_of for event in events if isinstance(event, RunRetried))]
    if first.job.thread and was_replaced(await history.thread_log(origin), attempts):
        raise ConflictError(REPLACED)

    new_id = _retry_id(info)
    prefix = retry_prefix(events, new_id)
    answered = {event.call for event in prefix if isinstance(event, ToolFinished)}
    if any(isinstance(event, ToolStarted) and event.child and event.call not in answered for event in prefix):
        raise ConflictError("What a sub-agent of this run did is not known, so a retry could repeat it.")
    known = await forks.read(history, tenant, origin)
    if known.forks:
        others = [other for other in known.forks if other not in (run_id, new_id)]
        await forks.require_ended(history, tenant, others[-1:])
        position = next((one.thread_entries for one in reversed(events) if isinstance(one, RunForked)), None)
        since = await _thread_since(history, first, origin, position)
        done = distinct([*await forks.actions_of(history, tenant, others), *since.done])
        dropped = not_among(done, [*await actions.of_journal(history, events), *since.shown])
        prefix[-1] = prefix[-1].model_copy(update={"dropped": dropped or None, "origin": origin})

    admission = await _admission(history, info, first, prefix, _context(first, events), secrets)
    admission.header["retry_of"] = run_id
    known.expect(admission.header)
    if known.forks:
        known.join(admission.header)
    if any(map(_needs_version_2, prefix)):
        admission.header["v"] = 2
    outcome = await start(history, admission, receipt)
    await history.note_retry(info, outcome)
    return outcome


async def fork(
    history: History,
    run_id: str,
    tenant: str | None,
    step: int,
    key: str,
    receipt: str | None = None,
    secrets: Secrets = None,
) -> str:
    """Return the id of the run that takes this one's `step` again. The same `key` gives the same run."""
    if type(step) is not int:
        raise InvalidJobError(f"step must be a whole number, counted from 1, not {repr(step)[:50]}.")
    info, _ = await history.describe(run_id, tenant)
    new_id = digest("fork", run_id, info.created_at, step, key)
    with suppress(NotFoundError):
        await history.describe(new_id, tenant)
        await _LEAVE_RECEIPT(history.broker, receipt=receipt)
        return new_id
    return await start(history, await _prepare_fork(history, info, step, new_id, secrets), receipt)


async def _prepare_fork(history: History, info: RunInfo, step: int, new_id: str, secrets: Secrets) -> Admission:
    """Make the fork, with its own copy of the thread as it then stood."""
    tenant = info.tenant
    if not info.finished_at:
        raise ConflictError(f"Only a run that has ended can be forked. This one is {info.status}.")
    first, events, origin = await _source(history, info, secrets, "fork")
    known = await forks.read(history, tenant, origin)
    retries, latest = await _retries(history, info)
    if len(known.forks) >= MAX_FORKS:
        raise ConflictError(f"This run or its thread is at the limit of {MAX_FORKS:,} forks. Delete some.")
    await forks.require_ended(history, tenant, [*known.forks[-1:], *retries[-1:]])

    past = await past_of(history, events, before_step(events, step))
    memory = past.memory.as_recollection()  # first, since the fold adds to it
    state = past.fold()
    done = await actions.of_journal(history, events)
    done += await forks.actions_of(history, tenant, [*retries, *known.forks])
    since = await _thread_since(history, first, origin, past.thread_entries)
    shown = [*state.dropped, *state.actions(info.id), *since.shown]
    forked = RunForked(
        fork_of=info.id,
        step=step,
        origin=origin,
        thread_entries=past.thread_entries,
        memory=memory,
        state=state.store if past.memory.moved_on else None,
        doubts=state.in_doubt | since.doubts or None,
        dropped=not_among(distinct([*done, *since.done]), shown) or None,
        at=time.time(),
        tenant=tenant,
    )
    first = first.model_copy(update={"job": first.job.model_copy(update={"thread": None}), "replace": None})
    copied = [one.model_copy(update={"memory": None}) if hasattr(one, "memory") else one for one in past.events[1:]]
    prefix = renumbered([first, *copied, forked], new_id)
    admission = await _admission(history, info, first, prefix, state.context, secrets)
    known.expect(admission.header)
    known.join(admission.header)
    if not latest.retried_as:
        admission.header["rival"] = _retry_id(latest)
    return admission


class _Since(NamedTuple):
    done: list[Action]
    shown: list[Action]
    """Those that the fork's copy of the thread has."""
    doubts: dict[str, str]


async def _thread_since(history: History, first: RunStarted, origin: str, position: int | None) -> _Since:
    """What a thread has done beyond the `position` entries that a fork has copied. None is for no such copy."""
    if position is None:
        return _Since([], [], {})
    active = await read_unfinished(history.broker, origin)  # first, so that a run that ends meanwhile is not missed
    log = await history.thread_log(origin)
    done = await actions.of_entries(history, first.tenant, log[position:])
    done += await forks.actions_of(history, first.tenant, active[:1])
    shown = actions.recorded_in(without_replaced(log[:position], first.replace))
    return _Since(done, shown, log[-1].doubts if log else {})


async def start(history: History, admission: Admission, receipt: str | None = None) -> str:
    """Queue a run that has been prepared, and return its id. Safe to repeat."""
    [outcome] = await admit(history.broker, [admission], receipt=receipt)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


async def _source(history: History, run: RunInfo, secrets: Secrets, verb: str) -> tuple[RunStarted, list[Event], str]:
    """Read the journal of a run that can be copied. Return its first event, all its events, and its origin."""
    if run.parent:
        raise ConflictError(
            f"This run is a sub-agent, and its parent has had its result. {verb.capitalize()} {run.parent}."
        )
    if not (events := await history.whole_journal(run.id, run.tenant)):
        raise ConflictError(f"Part of this run's journal is missing from Redis, so a {verb} could repeat what it did.")
    if not (isinstance(events[0], RunStarted) and (origin := forks.origin_of(events))):
        raise ConflictError(f"This run's job was malformed, so there is nothing to {verb}.")
    if any(type(event) in (Event, Unreadable) for event in events):
        raise ConflictError("This run's journal has events that this release cannot read, and so cannot copy.")
    if missing := sorted(recorded_names(events).difference(secrets or ())):
        raise ConflictError(f"This run had secrets, which were not kept. Give its {verb} these: {', '.join(missing)}.")
    if any(isinstance(event, RunStarted | RunResumed) and event.screening == "withheld" for event in events):
        raise ConflictError("This run's input did not pass its middleware, and was not kept. Submit it again.")
    return events[0], events, origin


def _needs_version_2(event: Event) -> bool:
    """Whether a version 1 worker would get a run wrong that had copied this event."""
    if isinstance(event, StepRequested):  # it would not match the step with the workflow's code
        return bool(event.optional) or event.call.endswith(AGAIN)
    if isinstance(event, RunResumed):  # it would send a model the user's words as they were before `on_input`
        return bool(event.screening)
    return isinstance(event, ToolDeferred | RunSteered)  # it would miss their part in `ctx.state` or the conversation


def _retry_id(run: RunInfo) -> str:
    return digest("retry", run.id, run.created_at)


async def _retries(history: History, run: RunInfo) -> tuple[list[str], RunInfo]:
    """The ids of the run's retry, that one's retry, and so on; and the latest of all these that is still kept."""
    found: list[str] = []
    with suppress(NotFoundError):
        while run.retried_as:
            found.append(run.retried_as)
            run, _ = await history.describe(run.retried_as, run.tenant)
    return found, run


def _context(first: RunStarted, events: list[Event]) -> dict[str, Any] | None:
    newer = [event.context for event in events if isinstance(event, RunResumed) and event.context is not None]
    return newer[-1] if newer else first.job.context


async def _admission(
    history: History,
    source: RunInfo,
    first: RunStarted,
    prefix: list[Event],
    context: dict[str, Any] | None,
    secrets: Secrets,
) -> Admission:
    # An old message must neither interrupt a newer one nor answer its question.
    job = first.job.model_copy(update={"on_busy": None, "context": context, "input": first.input})
    admission = Admission.of(job, prefix[0].run_id, may_answer=False)
    if files := await _files_to_copy(history, source, prefix):
        admission.header |= {"v": 2, "files": encode_files(files)}
    admission.header |= {"queue": source.queue, "prefix": [one.encode().decode() for one in prefix]}
    admission.give_secrets(secrets)
    admission.header["v"] = max(admission.header.get("v", 1), first.v)
    return admission


async def _files_to_copy(history: History, run: RunInfo, events: list[Event]) -> list[File]:
    """The new run has its own copy of the files that its events name, so that it outlives the run that it repeats."""
    files = [file for event in events for file in files_in(getattr(event, "files", None))]
    for event in events:
        if isinstance(event, RunResumed) and event.input and isinstance(events[0], RunStarted):  # by middleware
            files = [file for file in files if file not in (events[0].files or ())] + files_in(event.input)
    await history.load_files(run.id, run.tenant, files)
    for file in files:
        if file.data is None:
            raise ConflictError(f"This run's file {file.name!r} has gone with its thread. Submit a new run.")
    remembered = [file for event in events for file in _remembered_files(event)]
    await history.load_files(run.id, run.tenant, remembered)
    return files + [file for file in remembered if file.data is not None]


def _remembered_files(event: Event) -> list[File]:
    """Those of a fork's copy of its thread, and of the results that it may be given again."""
    memory: Recollection | None = getattr(event, "memory", None)
    dropped = (event.dropped if isinstance(event, RunStarted | RunRetried | RunForked) else None) or ()
    returned = [file for action in dropped if action.returned for file in files_in(action.returned.files)]
    return files_among(memory.messages if memory else ()) + returned
