"""Acknowledge a write only once Redis's replicas have it, so that a failover cannot forget it."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import redis

from runlane.broker.connection.client import COMMAND_TIMEOUT
from runlane.broker.connection.scripts import Script
from runlane.broker.connection.server import Replication, Server
from runlane.broker.errors import RedisError, UnconfirmedError, is_transient
from runlane.broker.runs.journal import Journal, LostRunError
from runlane.schemas.errors import NotFoundError

T = TypeVar("T")

_PROVE = Script("server/prove")
_LEAVE_RECEIPT = Script("server/leave_receipt")

MAY_EXIST = "The run {id} may exist. Look it up, or submit again with the same idempotency key."
MAY_BE_IMPORTED = "The thread {id!r} may exist. It is safe to import it again."
MAY_STAND = "It may stand for the run {id}, or be undone by a failover. It is safe to repeat."
MAY_RETURN = "A failover could still undo it. It is safe to repeat."

PATIENCE = 10.0
"""Seconds that a client waits for the replicas. A planned failover fits within it."""
_WAIT_MS = 250
_PAUSE = 0.1


@dataclass(frozen=True, slots=True)
class _Answer:
    stored: bool
    """Whether the primary has the write."""
    copies: int | None
    """How many replicas have it, if that is all the connected ones and the primary is not about to be replaced."""


@dataclass(slots=True, eq=False)
class _Question:
    write: dict[str, Any]
    answer: _Answer | RedisError | None = None


def unconfirmed(cause: str, doubt: str, run_ids: Sequence[str]) -> UnconfirmedError:
    unknown = doubt.format(id=run_ids[0]) if run_ids else doubt
    return UnconfirmedError(f"Redis took this, but {cause}. {unknown}", run_ids)


class Replicas:
    """Waits for the replicas. WAIT holds its connection, so one at a time is sent for all of a process's callers."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._questions: set[_Question] = set()
        self._turn = asyncio.Lock()

    async def acknowledge(
        self,
        write: Callable[[str | None], Awaitable[T]],
        doubt: str,
        run_ids: Callable[[T], Sequence[str]] | None = None,
    ) -> T:
        """As `replicate`, but raise an `UnconfirmedError` if the replicas do not answer.

        `doubt` says what is then not known of the first of the runs.
        """
        result, cause = await self.replicate(write, run_ids)
        if cause:
            raise unconfirmed(cause, doubt, run_ids(result) if run_ids else [])
        return result

    async def replicate(
        self, write: Callable[[str | None], Awaitable[T]], run_ids: Callable[[T], Sequence[str]] | None = None
    ) -> tuple[T, str | None]:
        """Call `write`, and wait until every connected replica has its changes. If a failover loses them, repeat it.

        `write` passes its argument to a script as `receipt`. `run_ids` names the runs that it changed.
        Returns its result, and why that is unconfirmed, if it is.
        """
        if not (await self.server.state()).is_replicated:
            return await write(None), None
        receipt = secrets.token_hex(12)
        result = await write(receipt)
        try:
            async with asyncio.timeout(PATIENCE):
                while not run_ids or run_ids(result):
                    try:
                        answer = await self._ask({"receipt": receipt})
                        if not answer.stored:
                            result = await write(receipt)
                            continue
                        if answer.copies is not None:
                            break
                    except RedisError as error:
                        if not is_transient(error):
                            raise
                    await asyncio.sleep(_PAUSE)
        except RedisError as error:
            return result, f"it refused to ask its replicas ({error}); `runlane doctor` names the mend"
        except TimeoutError:
            return result, f"its replicas did not confirm it within {PATIENCE:g} s"
        return result, None

    async def catch_up(self, doubt: str) -> None:
        """Return once every connected replica has all that the primary has now."""
        if (await self.server.state()).is_replicated:
            await self.acknowledge(lambda receipt: _LEAVE_RECEIPT(self.server.broker, receipt=receipt), doubt)

    async def acknowledge_removal(self, remove: Callable[[], Awaitable[T]], run_ids: Sequence[str] = ()) -> T:
        """As `acknowledge`, for a delete or an erasure, which takes many scripts.

        A receipt says nothing of the scripts that an earlier primary ran, so all is repeated if that has changed.
        To hear that there is no such thing also waits, since it may have gone by a delete that was not confirmed.
        """
        if not (await self.server.state()).is_replicated:
            return await remove()
        primary, is_lost = (await self.server.look()).history, False

        async def leave_receipt(receipt: str | None) -> None:
            nonlocal primary, is_lost
            while True:
                if is_lost:
                    with suppress(NotFoundError):
                        await remove()
                await _LEAVE_RECEIPT(self.server.broker, receipt=receipt)
                before, primary = primary, (await self.server.look()).history
                is_lost = True  # if this is called again, or goes round again
                if primary == before:
                    return

        confirm = partial(self.acknowledge, leave_receipt, MAY_RETURN, (lambda _: run_ids) if run_ids else None)
        try:
            result = await remove()
        except NotFoundError:
            await confirm()
            raise
        await confirm()
        return result

    async def have(self, journal: Journal, seq: int, least: int | None) -> bool:
        """Wait a moment for every connected replica to have the run's events up to `seq`.

        They must number `least`. None means one, unless an operator has meanwhile said that there are none.
        """
        answer = await self._ask({"id": journal.claim.id, "owner": journal.claim.owner, "seq": seq})
        if not answer.stored:
            raise LostRunError("it was taken over, or Redis lost its latest events in a failover")
        if answer.copies is not None and answer.copies >= (1 if least is None else least):
            return True
        await asyncio.sleep(_PAUSE)
        return least is None and not (await self.server.state()).is_replicated

    async def _ask(self, write: dict[str, Any]) -> _Answer:
        if not self._questions:
            self._turn = asyncio.Lock()  # a client may have moved to another event loop
        question = _Question(write)
        self._questions.add(question)
        try:
            async with self._turn:
                if question.answer is None:
                    await self._answer([one for one in self._questions if one.answer is None])
        finally:
            self._questions.remove(question)
        if isinstance(question.answer, _Answer):
            return question.answer
        assert question.answer
        raise question.answer

    async def _answer(self, questions: list[_Question]) -> None:
        answers: list[_Answer | RedisError]
        try:
            async with asyncio.timeout(COMMAND_TIMEOUT):
                answers = await self._wait([question.write for question in questions])
        except TimeoutError:
            answers = [redis.TimeoutError("Redis did not answer WAIT")] * len(questions)
        except RedisError as error:
            answers = [error] * len(questions)
        for question, answer in zip(questions, answers, strict=True):
            question.answer = answer

    async def _wait(self, writes: list[dict[str, Any]]) -> list[_Answer | RedisError]:
        server = self.server
        state = await server.state()
        # A primary that is short of a replica may have been replaced by it, and would then forget what it accepts.
        in_doubt = state.connected < state.expected and (state.settling or await server.is_being_replaced())
        keys = await server.broker.keyspace()
        async with server.broker.pipeline(transaction=False) as pipeline:  # one connection, and so one server
            pipeline.execute_command(*_PROVE.command(keys, writes=writes))
            pipeline.execute_command("WAIT", state.connected, _WAIT_MS)
            pipeline.info("replication")
            found, copies, info = await pipeline.execute(raise_on_error=False)
        for reply in found, copies:
            if isinstance(reply, RedisError):
                server.forget()
                raise reply
        seen = None if isinstance(info, RedisError) else Replication.of(info)
        if seen and seen != Replication(state.connected, state.history or seen.history):
            server.forget()
            in_doubt = True
        confirmed = copies >= state.connected and not in_doubt
        return [_Answer(bool(stored), copies if confirmed else None) for stored in found]
