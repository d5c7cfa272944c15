"""A handle on one run."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial
from secrets import token_hex
from typing import Any, TypeVar, overload

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json
from typing_extensions import TypeForm

from runlane.broker.connection.pubsub import Hub
from runlane.broker.fleet import requests
from runlane.broker.queue.files import check_given
from runlane.broker.queue.secrets import checked_secrets
from runlane.broker.queue.steering import run_of_message
from runlane.broker.runs import commands, queries
from runlane.broker.runs.history import History
from runlane.broker.runs.prompts import read_model_request
from runlane.broker.runs.replication import MAY_EXIST, MAY_STAND, Replicas
from runlane.broker.runs.rewinding import copying
from runlane.schemas.base import MAX_JOB_BYTES, explain
from runlane.schemas.errors import DefinitionError, InvalidJobError, NotFoundError
from runlane.schemas.events import Event
from runlane.schemas.job import GivenSecrets
from runlane.schemas.messages import File
from runlane.schemas.prompt import ModelRequest
from runlane.schemas.requests import Decision, InputRequest, RequestKind
from runlane.schemas.result import FINAL_STATUSES, Result, RunInfo, TypedResult

T = TypeVar("T")


class Run:
    """A handle with which to follow a run, decide its requests, or cancel it. Get one from `submit` or `get_run`.

    It holds only an id and a tenant. Every method raises `NotFoundError` if they name no run.

    The handle of a steering message also has a `ticket`. Its `info`, `wait` and `result` then describe the run that
    gets the message. That is a later run if this one ends without it.
    """

    __slots__ = ("_history", "_hub", "_replicas", "id", "is_repeat", "tenant", "ticket")

    def __init__(
        self, history: History, hub: Hub, replicas: Replicas, run_id: str, tenant: str | None, ticket: str | None = None
    ) -> None:
        self._history = history
        self._hub = hub
        self._replicas = replicas
        self.id = run_id
        self.tenant = tenant
        self.ticket = ticket
        self.is_repeat = False
        """Whether the submit that gave this handle found its `idempotency_key` used already."""

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    async def info(self) -> RunInfo:
        """Return the run's present status, with a note on why it is not running."""
        info, _ = await self._describe()
        return info

    async def wait(self, timeout: float | None = None) -> RunInfo:
        """Wait until the run ends or needs a person. A timeout raises `TimeoutError` and cancels nothing."""

        async def needs_no_more_waiting() -> RunInfo | None:
            info, asking = await self._describe()
            return info if info.status in FINAL_STATUSES or (asking and info.status == "waiting") else None

        return await self._until(needs_no_more_waiting, timeout)

    @overload
    async def result(self, /, *, timeout: float | None = None) -> Result: ...
    @overload
    async def result(self, timeout: float | None, /) -> Result: ...
    @overload
    async def result(self, output: TypeForm[T], /, timeout: float | None = None) -> TypedResult[T]: ...
    async def result(self, output: Any = None, /, timeout: float | None = None) -> Result:
        """Wait until the run ends. A timeout raises `TimeoutError` and cancels nothing.

        Given a type, the result's `output` is an instance of it if the run completed.
        """
        if isinstance(output, int | float):
            output, timeout = None, output
        result = await self._until(self._result_so_far, timeout)
        return result if output is None else _typed(result, output)

    async def answering(self, timeout: float | None = None) -> "Run":
        """Wait until a run has this handle's steering message, and return that run. Without one, it is this run."""

        async def has_it() -> Run | None:
            own, _ = await self._history.describe(self.ticket or self.id, self.tenant)
            is_settled = own.id == await self._followed_id()
            return Run(self._history, self._hub, self._replicas, own.id, self.tenant) if is_settled else None

        return await self._until(has_it, timeout) if self.ticket else self

    async def events(self, after: int | str | None = None) -> AsyncGenerator[Event, None]:
        """Yield each event once and in order until the run ends, from the start or `after` an event's `cursor`."""
        position = _seq(after)
        run_id = (await self.answering()).id if self.ticket == self.id else self.id
        keys = await self._history.broker.keyspace()
        with self._hub.watch(keys.EVENTS + run_id) as watch:
            while True:
                read = partial(self._history.page, run_id, self.tenant, position)
                page = await watch.read(read, share=(self.tenant, position))
                for event in page.events:
                    yield event
                if page.final:
                    return
                position = page.after
                if len(page.events) < queries.PAGE:
                    await watch.wait()

    async def history(self) -> list[Event]:
        """Return the events so far, without waiting for more."""
        return await self._history.journal(self.id, self.tenant)

    async def request(self, step: int) -> ModelRequest:
        """Return the instructions, tools and messages that the model was sent at `step`, which counts from 1."""
        return await read_model_request(self._history, self.id, self.tenant, step)

    async def file(self, file_id: str) -> File:
        """Get a file that the run's events name, with its bytes."""
        if file := await self._history.run_file(self.id, self.tenant, file_id):
            return file
        await self._history.require_whole()
        raise NotFoundError(f"The run {self.id!r} has no file {file_id[:64]!r}.")

    async def pending(self) -> list[InputRequest]:
        """List the open requests of the run and its sub-agents."""
        _, asking = await self._history.describe(self.id, self.tenant)
        return (await requests.pending(self._history.broker, f"run:{self.id}")).requests if asking else []

    async def approve(self, request_id: str, *, by: str | None = None, arguments: dict[str, Any] | None = None) -> None:
        """Let a call through, as staff. `arguments` are laid over the call's own.

        If they do not fit the tool's schema, this raises `InvalidJobError`. If the tool's `check` then refuses them,
        the run makes its request again, with `refused_edit` set.
        """
        await self._decide(request_id, ("approval",), verdict="approved", by=by, arguments=arguments)

    async def confirm(self, request_id: str, *, by: str | None = None) -> None:
        """Let a call through, as the end user. This never decides a staff approval."""
        await self._decide(request_id, ("confirmation",), verdict="confirmed", by=by)

    async def reject(self, request_id: str, reason: str | None = None, *, by: str | None = None) -> None:
        """Refuse a call, or decline to answer a question. The model is told the reason."""
        kinds: tuple[RequestKind, ...] = ("approval", "confirmation", "question")
        await self._decide(request_id, kinds, verdict="rejected", by=by, text=reason)

    async def answer(
        self,
        request_id: str,
        text: str,
        *,
        files: Sequence[File] = (),
        by: str | None = None,
        secrets: GivenSecrets | None = None,
    ) -> None:
        """Answer a question. `secrets` are added to the run's own, and replace any of the same name."""
        if isinstance(text, str) and not (text.strip() or files):
            raise InvalidJobError("The answer is blank. To give none, reject the question.")
        answer = {"verdict": "answered", "by": by, "text": text, "files": files or None}
        await self._decide(request_id, ("question",), checked_secrets(secrets), **answer)

    async def cancel(self, reason: str | None = None, *, in_turn: bool = False) -> bool:
        """Stop the run and its sub-agents, in any state. Return False if it had ended already.

        One that waits behind another in its thread is withdrawn. With `in_turn`, it ends only when its turn comes, so
        that its message stays in the thread.
        """
        cancel = partial(
            commands.cancel, self._history, self.id, self.tenant, reason and reason[:2000], in_turn=in_turn
        )
        return await self._replicas.acknowledge(cancel, MAY_STAND, lambda _: [self.id])

    async def retry(self, *, secrets: GivenSecrets | None = None) -> "Run":
        """Continue this failed or escalated run from its last good step, as a new run.

        Asking again returns the same new run. If this run had `secrets`, give every one of them again.
        """
        retry = partial(copying.retry, self._history, self.id, self.tenant, secrets=checked_secrets(secrets))
        new_id = await self._replicas.acknowledge(retry, MAY_EXIST, lambda new_id: [new_id])
        return Run(self._history, self._hub, self._replicas, new_id, self.tenant)

    async def fork(
        self, step: int, *, secrets: GivenSecrets | None = None, idempotency_key: str | None = None
    ) -> "Run":
        """Start a new run that takes `step` of this ended one again, outside its thread and on today's code.

        It repeats no side effect unasked. It needs `secrets` by all the names that this run had. The same `step` and
        `idempotency_key` give the same fork.
        """
        key = token_hex(16) if idempotency_key is None else idempotency_key
        start = partial(copying.fork, self._history, self.id, self.tenant, step, key, secrets=checked_secrets(secrets))
        new_id = await self._replicas.acknowledge(start, MAY_EXIST, lambda new_id: [new_id])
        return Run(self._history, self._hub, self._replicas, new_id, self.tenant)

    async def delete(self) -> None:
        """Delete the finished run's journal and result now, with its sub-agents and its forks."""
        delete = partial(commands.delete_run, self._history, self.id, self.tenant)
        await self._replicas.acknowledge_removal(delete, [self.id])

    async def _decide(
        self, request_id: str, kinds: tuple[RequestKind, ...], secrets: dict[str, str] | None = None, **fields: Any
    ) -> None:
        try:
            decision = Decision(**fields)
            size = len(decision.model_dump_json())
        except ValueError as error:
            problem = explain(error) if isinstance(error, ValidationError) else error
            raise InvalidJobError(f"The decision is malformed: {problem}") from None
        check_given(decision.files or [])
        if size > MAX_JOB_BYTES:
            raise InvalidJobError(f"The decision is over the limit of {MAX_JOB_BYTES:,} bytes.")
        if decision.arguments:
            edits = decision.model_dump(mode="json")["arguments"]
            await requests.check_edits(self._history, request_id, self.tenant, edits)
        decide = partial(
            commands.decide, self._history, self.id, self.tenant, request_id, decision, kinds, secrets=secrets
        )
        await self._replicas.acknowledge(decide, MAY_STAND, lambda _: [self.id])

    async def _describe(self) -> tuple[RunInfo, int]:
        """A run that has ended is asked about again, since it may have ended without the message."""
        run_id = await self._followed_id()
        while True:
            seen = await self._history.describe(run_id, self.tenant)
            if not (self.ticket and seen[0].finished_at) or (run_id := await self._followed_id()) == seen[0].id:
                return seen

    async def _followed_id(self) -> str:
        return await run_of_message(self._history.broker, self.ticket) if self.ticket else self.id

    async def _result_so_far(self) -> Result | None:
        if not self.ticket:
            return await self._history.result(self.id, self.tenant)
        info = await self.info()
        return await self._history.result(info.id, self.tenant) if info.finished_at else None

    async def _until(self, look: Callable[[], Awaitable[T | None]], timeout: float | None) -> T:
        """Look whenever the run exits. With a ticket, which run that is can change."""
        keys, run_id = await self._history.broker.keyspace(), await self._followed_id()
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        while True:
            with self._hub.watch(keys.EXITED + (watched := run_id)) as watch:
                found = await look()
                try:
                    async with asyncio.timeout_at(deadline):
                        while found is None and (run_id := await self._followed_id()) == watched:
                            await watch.wait()
                            found = await watch.read(look)
                except TimeoutError:
                    raise TimeoutError(f"Run {run_id} is still going after {timeout:g} s.") from None
            if found is not None:
                return found


def _typed(result: Result, kind: Any) -> TypedResult[Any]:
    typed: TypedResult[Any] = TypedResult.model_construct(**dict(result))
    if result.status == "completed":
        try:  # computed fields are in the output too
            typed.output = TypeAdapter(kind).validate_json(to_json(result.output), extra="ignore")
        except ValidationError as error:
            name = getattr(kind, "__name__", kind)
            raise DefinitionError(
                f"The output of the run {result.run_id} does not fit {name}: {explain(error)}"
            ) from None
    return typed


def _seq(cursor: int | str | None) -> int:
    digits = str(cursor or 0).removesuffix("-0")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 16):
        raise ValueError(f"{digits[:50]!r} is not a cursor of a run. Use the `cursor` or `seq` of one of its events.")
    return int(digits)
