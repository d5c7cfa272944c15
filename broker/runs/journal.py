"""The write side of one run: its events, folded into its state and on their way to Redis."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic, time
from typing import Literal

import orjson
from pydantic import BaseModel, ValidationError

from runlane.broker.queue.claims import Claim, read_forced_ending
from runlane.broker.runs.ops import Exit, Op, PutFiles
from runlane.broker.runs.writer import Entry, Notice, Writer
from runlane.schemas.base import explain
from runlane.schemas.events import Event, InputReceived, ModelRequested, ToolFinished
from runlane.schemas.feed import feed_copy
from runlane.schemas.state.ending import Ending
from runlane.schemas.state.run import RunState
from runlane.schemas.thread import ThreadEntry

MAX_RECORD_BYTES = 64 * 1024 * 1024
"""The largest event or thread entry."""

Observer = Callable[["Journal", Sequence[Event]], None]
"""Is told of a run's events, but for deltas, once Redis has them."""

_UNVALIDATED = {
    "run.started": ("screening", "dropped"),
    "model.requested": ("messages",),
    "tool.started": (),
    "tool.finished": ("state", "files", "effects"),
}
"""For the commonest events, the fields that can bring in data which validation has not looked into. Without them, an
event is known to be readable. A call's arguments have been read back already, in the event that asked for the call."""

_PROGRESS = ("model.replied", "step.requested")


class JournalError(Exception):
    """Nothing more can be written through this journal."""


class LostRunError(JournalError):
    """The run is no longer this holder's."""


class CommitError(JournalError):
    """Something that the run recorded cannot be stored. The run is still this holder's, as Redis has it."""


class Journal:
    """`emit` returns at once. `commit` and `exit` return when Redis has everything so far."""

    __slots__ = (
        "_clock_offset", "_entries", "_fence", "_observer", "_on_stop", "claim", "closed", "exhausted", "seq",
        "state", "unscreened", "writer",
    )  # fmt: skip

    def __init__(
        self,
        claim: Claim,
        writer: Writer,
        state: RunState,
        observer: Observer | None = None,
        on_stop: Callable[[Ending | None], None] | None = None,
    ) -> None:
        """`on_stop` is called with a forced ending that a commit has met, or with None when a commit has failed."""
        self.claim = claim
        self.writer = writer
        self.state = state
        self.seq = claim.seq
        self.closed: JournalError | None = None
        """Why nothing more can be emitted, if so."""
        self.exhausted: Literal["tokens", "cost"] | None = None
        """The budget that a commit found an ancestor to have used up, if any."""
        self.unscreened: dict[str, ToolFinished | InputReceived] = {}
        """What has come for waiting calls, by call, and may not be recorded until middleware has seen it."""
        self._observer = observer
        self._on_stop = on_stop
        self._entries: list[Entry] = []
        self._fence = orjson.dumps({"id": claim.id, "owner": claim.owner})[1:-1]
        self._clock_offset = time() - monotonic()

    def now(self) -> float:
        """The time by which events are stamped. It never jumps, so setting the clock adds no working time."""
        return self._clock_offset + monotonic()

    def emit(self, event: Event, *ops: Op) -> None:
        """Stamp an event, apply it to the state, and have it committed soon, atomically with `ops`."""
        # Pydantic's own assignment costs more than encoding the event.
        fields, claim = vars(event), self.claim
        fields["run_id"], fields["tenant"] = claim.id, claim.tenant
        fields["seq"], fields["at"] = self.seq + 1, self.now()
        unvalidated = _UNVALIDATED.get(event.type)
        line = _encode(event, event.omits_nulls, unvalidated is None or any(map(fields.get, unvalidated)))
        if (copy := feed_copy(event, len(line))) is not event:
            line += b"\t" + (copy.encode() if copy else b"")

        entry = self._append(line, self.attach(*ops) if ops else self._open_entry())
        entry.events.append(event)
        if claim.crashes and event.type in _PROGRESS:
            entry.progress = True
        self.state.apply(event)

    def emit_delta(self, kind: Literal["model.delta", "model.reasoning"], attempt: ModelRequested, text: str) -> None:
        """As `emit`, for a delta. Most events are these, and no state or observer needs them as objects."""
        fields = {"type": kind, "run_id": attempt.run_id, "seq": self.seq + 1, "at": self.now()}
        if attempt.tenant is not None:
            fields["tenant"] = attempt.tenant
        fields["step"], fields["attempt"], fields["text"] = attempt.step, attempt.attempt, text
        try:
            line = orjson.dumps(fields) + b"\t"
        except TypeError as error:
            raise CommitError(f"Its {kind} cannot be stored: {error}") from None
        self._append(line, self._open_entry())

    def attach(self, *ops: Op) -> Entry:
        """Have `ops` committed soon, atomically."""
        encoded = [_encode_op(op) for op in ops]
        entry = self._open_entry()
        for op, data in zip(ops, encoded, strict=True):
            if isinstance(op, Exit):
                entry.exit = data
            else:
                entry.ops.append(data)
                if type(op) is PutFiles:
                    entry.files += tuple(op.files.items())
                    entry.size += sum(map(len, op.files.values()))
            entry.size += len(data)
            entry.weight += op.weight
        return entry

    def name_prompt(self, digest: str, body: str) -> None:
        """Have a shared prompt stored, if Redis lacks it, no later than the next event."""
        entry = self._open_entry()
        entry.prompts += ((digest, body),)

    def hurry(self) -> None:
        """Commit now, without waiting for it."""
        self.writer.hurry()

    async def commit(self) -> None:
        if self._entries:
            written = asyncio.get_running_loop().create_future()
            self._entries[-1].waiters += (written,)
            self.writer.hurry()
            await written
        if self.closed and self.closed is not _EXITED:
            raise self.closed.with_traceback(None)

    async def exit(self, op: Exit, last: Event | None = None, thread_entry: ThreadEntry | None = None) -> None:
        """Give the run up, in one commit with its `last` event and its entry in its thread's log."""
        data = _encode(thread_entry, omit_nulls=True) if thread_entry else b""
        if last:
            self.emit(last, op)
        else:
            self.attach(op)
        self._entries[-1].thread_entry = data
        self._entries[-1].size += len(data)
        self.closed = _EXITED
        try:
            await self.commit()
        finally:
            self._on_stop = None

    def _open_entry(self) -> Entry:
        """A run has one entry with the writer at a time, so that a large one takes turns with the others."""
        if self.closed:
            raise self.closed.with_traceback(None)
        entries = self._entries
        if not (entries and entries[-1].is_open):
            entries.append(Entry(self._fence, self.seq, self._acknowledge))
            if len(entries) == 1:
                self.writer.submit(entries[0])
        return entries[-1]

    def _append(self, line: bytes, entry: Entry) -> Entry:
        entry.lines.append(line)
        entry.size += len(line)
        entry.weight += 1
        self.seq += 1
        return entry

    def _acknowledge(self, entry: Entry, notice: Notice | None) -> None:
        del self._entries[0]
        waiters = entry.waiters
        if notice and (notice.lost or notice.error):
            self.closed = (
                CommitError(notice.error) if notice.error else LostRunError("another worker has taken it over")
            )
            waiters += tuple(waiter for later in self._entries for waiter in later.waiters)
            self._entries.clear()
            self._stop(None)
        else:
            self._note_written(entry, notice)
        if self._entries:
            self.writer.submit(self._entries[0])
            if len(self._entries) > 1 or self._entries[0].waiters:
                self.writer.hurry()
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _note_written(self, entry: Entry, notice: Notice | None) -> None:
        claim = self.claim
        claim.seq += len(entry.lines)
        claim.confirmed_at = entry.sent_at
        if entry.progress:
            claim.crashes = 0
        if self._observer and entry.events:
            self._observer(self, entry.events)
        if notice:
            self.exhausted = notice.exhausted or self.exhausted
            if notice.forced_ending:
                self._stop(read_forced_ending(notice.forced_ending))

    def _stop(self, ending: Ending | None) -> None:
        if self._on_stop:
            self._on_stop(ending)


_EXITED = LostRunError("the run has been parked, handed back or ended")


def _encode(record: BaseModel, omit_nulls: bool, read_back: bool = True) -> bytes:
    """Write a record as JSON and read it back, so that what no reader could parse is never stored."""
    try:
        data = record.__pydantic_serializer__.to_json(record, exclude_none=omit_nulls, warnings=False)
        if len(data) > MAX_RECORD_BYTES:
            raise ValueError(f"it is {len(data):,} bytes, over the limit of {MAX_RECORD_BYTES:,}")
        if read_back:
            record.__pydantic_validator__.validate_json(data)
    except ValueError as error:
        problem = explain(error) if isinstance(error, ValidationError) else error
        raise CommitError(f"Its {getattr(record, 'type', 'thread entry')} cannot be stored: {problem}") from None
    return data


def _encode_op(op: Op) -> bytes:
    try:
        return op.encode()
    except TypeError as error:
        raise CommitError(f"Its {op.name} cannot be stored: {error}") from None
