"""Change the course of a run from outside: decide, cancel, delete."""

import asyncio
from contextlib import suppress
from itertools import takewhile
from secrets import token_hex
from typing import Literal

from runlane.broker import constants
from runlane.broker.connection.client import COMMAND_TIMEOUT, Broker
from runlane.broker.connection.scripts import Reply, Script, milliseconds, text
from runlane.broker.errors import RedisError
from runlane.broker.keys import thread_key
from runlane.broker.queue.claims import Claim, leave, new_owner
from runlane.broker.queue.files import encode_files
from runlane.broker.queue.retention import read_retention
from runlane.broker.queue.secrets import encode_secrets
from runlane.broker.runs import business_keys, lifecycle
from runlane.broker.runs.history import History
from runlane.broker.runs.journal import Journal
from runlane.broker.runs.queries import no_such_run, no_such_thread, read_unfinished
from runlane.broker.runs.rewinding import forks
from runlane.broker.runs.screening import was_rewritten_from
from runlane.broker.runs.writer import Writer
from runlane.schemas.errors import ConflictError, NotFoundError
from runlane.schemas.events import (
    InputReceived,
    InputRequested,
    RunFinished,
    ToolStarted,
)
from runlane.schemas.requests import Decision, RequestKind, run_of_request
from runlane.schemas.result import keys_taken
from runlane.schemas.state.fork import is_boundary
from runlane.schemas.text.masking import Masks, collecting
from runlane.schemas.thread import ThreadEntry

_DECIDE = Script("runs/decide")
_CANCEL = Script("runs/cancel")
_DELETE_RUN = Script("runs/delete_run")
_DELETE_THREAD = Script("runs/delete_thread")

_CLIENT_LEASE = 10.0
_CANCELS_AT_ONCE = 8
_HOW_TO_DECIDE = {"approval": "approve or reject", "confirmation": "confirm or reject", "question": "answer"}


class _Decided(Reply):
    outcome: Literal["missing", "other_kind", "ended", "decided"]
    kind: str = ""
    """The request's, where the decision is for another."""
    decision: str = ""
    """The one that stands, as JSON."""


class _Cancelled(Reply):
    outcome: Literal["missing", "ended", "told", "yours"]
    """`told` means that a worker will end the run, and `yours` that the caller now holds it."""


async def decide(
    history: History,
    run_id: str,
    tenant: str | None,
    request_id: str,
    decision: Decision,
    kinds: tuple[RequestKind, ...],
    receipt: str | None = None,
    secrets: dict[str, str] | None = None,
) -> None:
    """Decide a request for a person. The same decision again succeeds and changes nothing."""
    files = encode_files(decision.files or ())
    data = await _DECIDE(
        history.broker,
        *map(str.encode, files.values()),
        id=run_id,
        tenant=tenant,
        request=request_id,
        kinds=dict.fromkeys(kinds, True),
        decision=decision.model_dump_json(exclude_none=True),
        receipt=receipt,
        secrets=encode_secrets(secrets) if secrets else None,
        files=dict.fromkeys(files, "") or None,
        detached=list(files) or None,
    )
    reply = _Decided.model_validate_json(data)
    if reply.outcome == "missing":
        with suppress(NotFoundError):
            reply = await _archived_outcome(history, run_id, tenant, request_id, kinds)
    if reply.outcome == "missing":
        raise NotFoundError(f"The run {run_id!r} has no request {request_id!r} for this tenant.")
    if reply.outcome == "ended":
        raise ConflictError("The run was ended before this request was decided.")
    if reply.outcome == "other_kind":
        raise ConflictError(f"This request is of the kind {reply.kind!r}: {_HOW_TO_DECIDE[reply.kind]} it.")
    standing = Decision.model_validate_json(reply.decision)
    if standing.verdict == "expired":
        raise ConflictError("This request has expired.")
    if not (standing.substance == decision.substance or was_rewritten_from(reply.decision, decision)):
        raise ConflictError(
            f"This request was already {standing.verdict}{f' by {standing.by}' if standing.by else ''}."
        )


async def _archived_outcome(
    history: History, run_id: str, tenant: str | None, request_id: str, kinds: tuple[RequestKind, ...]
) -> _Decided:
    """What the script would have answered while the run that asked was in Redis."""
    asker = await history.archived_run(run_of_request(request_id), tenant)
    ancestor = asker.info
    while ancestor.id != run_id and ancestor.parent:
        ancestor, _ = await history.describe(ancestor.parent, tenant)
    about = [one for one in asker.events if isinstance(one, InputRequested | InputReceived) and one.id == request_id]
    if not (ancestor.id == run_id and about and isinstance(about[0], InputRequested)):
        return _Decided(outcome="missing")
    if about[0].kind not in kinds:
        return _Decided(outcome="other_kind", kind=about[0].kind)
    if isinstance(about[-1], InputReceived):
        return _Decided(outcome="decided", decision=about[-1].encode().decode())
    return _Decided(outcome="ended")


async def cancel(
    history: History,
    run_id: str,
    tenant: str | None,
    reason: str | None,
    receipt: str | None = None,
    *,
    in_turn: bool = False,
) -> bool:
    """Stop a run and its sub-agents, and end those that no worker holds. Return False if it had ended already."""
    broker, holder = history.broker, f"client-{token_hex(8)}"
    owner = new_owner(holder)
    data, *taken = await _CANCEL(
        broker,
        id=run_id,
        tenant=tenant,
        owner=owner,
        lease=milliseconds(_CLIENT_LEASE),
        error=reason,
        in_turn=in_turn or None,
        receipt=receipt,
    )
    outcome = _Cancelled.model_validate_json(data).outcome
    if outcome == "missing":
        await history.archived_run(run_id, tenant)  # which raises if there is no such run
        return False
    if outcome == "yours":
        # Whatever goes wrong here, the forced ending stands, and a worker carries it out.
        with suppress(Exception):
            claim = Claim.of(owner, taken[0])
            with collecting(Masks((claim.secrets or {}).values())):  # a callback's value may quote them
                await _end_here(history, holder, claim)
        with suppress(RedisError):
            await leave(broker, holder)
    return outcome != "ended"


async def _end_here(history: History, holder: str, claim: Claim) -> None:
    """End a run as a worker would. Should this process die meanwhile, its lease runs out and a worker does."""
    assert claim.forced_ending is not None
    past = await lifecycle.read_past(history, claim)
    state = past.fold()
    children = (call.child for call in state.open_calls() if call.child)

    async def cancel_children() -> None:
        while child := next(children, None):
            with suppress(NotFoundError):  # it ended long ago, and its result is in the inbox
                await cancel(history, child, claim.tenant, constants.ORPHANED)

    await asyncio.gather(*(cancel_children() for _ in range(_CANCELS_AT_ONCE)))
    writer = Writer(history.broker, holder, await read_retention(history.broker), on_error=lambda _: None)
    try:
        async with asyncio.timeout(COMMAND_TIMEOUT):
            journal = Journal(claim, writer, state)
            await lifecycle.begin(journal, past)
            await lifecycle.finish(journal, claim.forced_ending, by_client=True)
    finally:
        writer.close()


async def delete_run(history: History, run_id: str, tenant: str | None, *, with_forks: bool = True) -> None:
    """Delete a finished run, and earlier ones of its id. Forks and sub-agents go first: only it leads to them."""
    await history.prepare_removal()
    events = await history.journal(run_id, tenant)
    origin = forks.origin_of(events)
    if events and isinstance(events[-1], RunFinished):
        if origin and with_forks:
            await _delete_forks(history, tenant, origin, of=run_id)
        children, digests = set[str](), set[str]()
        for journal in (events, *await history.archived_journals(run_id, tenant)):
            own = takewhile(lambda event: not is_boundary(event), reversed(journal))  # the rest are another run's
            children.update(event.child for event in own if isinstance(event, ToolStarted) and event.child)
            digests.update(*(keys_taken(end.effects) for end in journal if isinstance(end, RunFinished)))
        for child in children:
            with suppress(NotFoundError):
                await delete_run(history, child, tenant, with_forks=False)
        await business_keys.forget(history.broker, list(digests))
    async with history.deleting_run(run_id, tenant) as archived:
        outcome = await _DELETE_RUN(history.broker, id=run_id, tenant=tenant, archived=archived)
        if outcome == b"missing":
            raise no_such_run(run_id)
        if outcome == b"active":
            raise ConflictError("The run has not ended. Cancel it first.")
    if origin:
        await forks.unlist(history.broker, origin, run_id)


async def _delete_forks(history: History, tenant: str | None, origin: str, of: str | None = None) -> None:
    """A fork has a copy of the run that it is `of`, and of that run's thread."""
    doomed = await forks.descended(history, tenant, origin, of)
    await forks.require_ended(history, tenant, doomed[-1:])
    for fork in reversed(doomed):
        with suppress(NotFoundError):
            await delete_run(history, fork, tenant, with_forks=False)


async def delete_thread(history: History, thread: str, tenant: str | None) -> None:
    await history.prepare_removal()
    key = thread_key(tenant, thread)
    if not await read_unfinished(history.broker, key):
        await _delete_forks(history, tenant, key)
        await _forget_keys_of_thread(history, key, tenant)
    if not await remove_thread(history, thread, tenant):
        raise no_such_thread(thread)


async def remove_thread(history: History, thread: str, tenant: str | None) -> bool:
    """Delete a thread's log from both stores. Return whether there was one."""
    key = thread_key(tenant, thread)
    async with history.deleting_thread(key) as archived:
        outcome = await remove_from_redis(history.broker, key, thread, tenant)
        if outcome == "active":
            raise ConflictError("The thread has an active run. Cancel it first.")
        return archived or outcome == "deleted"


async def remove_from_redis(broker: Broker, key: str, name: str | None = None, tenant: str | None = None) -> str | None:
    """Delete Redis's part of a thread, and say that it was `deleted`, `missing` or `active`.

    Without its `name`, it stays in the index until that is swept.
    """
    return text(await _DELETE_THREAD(broker, key=key, name=name, tenant=tenant))


async def _forget_keys_of_thread(history: History, key: str, tenant: str | None) -> None:
    digests: list[str] = []
    for line in await history.thread_lines(key):
        with suppress(ValueError, NotFoundError):  # a damaged thread can be deleted too
            entry = ThreadEntry.model_validate_json(line, extra="ignore")
            digests += entry.keys or ()
            # The first release's entries name no keys, nor their thread.
            if not entry.thread and (result := await history.result(entry.run_id, tenant)):
                digests += keys_taken(result.effects)
    await business_keys.forget(history.broker, digests)
