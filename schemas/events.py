"""The events of a run. In order, they are its trace and its checkpoint."""

import json
from collections.abc import Iterable
from contextlib import suppress
from operator import not_
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationError
from pydantic_core import from_json

from runlane.schemas.base import FORMAT, LenientModel, Open, explain
from runlane.schemas.job import StoredInput, StoredJob, StoredLimits
from runlane.schemas.messages import Attachment, Content, File, Message, Native, Stop, ToolCall, Usage, with_files
from runlane.schemas.requests import Decision, InputRequest, RequestKind
from runlane.schemas.result import Action, Effect, EffectKind, Outcome, Result

Screening = Literal["passed", "withheld"]
"""What came of a run's input in `on_input`. One that was blocked, or on which a hook failed, is not kept."""

Excerpt = tuple[str, int, int]
"""A slice of the messages of the `conversation`, or of the `previous` request."""

DISCARDED = "discarded"
"""The `kind` of a `model.retried` that is no failure: middleware did not keep the model's reply."""


class Event(LenientModel):
    """One recorded fact about a run. Each type of event is a subclass, and one of an unknown type reads as this class.

    The journal fills in all the fields here but `type`.
    """

    omits_nulls: ClassVar[bool] = True

    type: str
    run_id: str = ""
    seq: int = 0
    """Counts from 1 with no holes."""
    at: float = 0.0
    """Seconds since the epoch."""
    tenant: str | None = None
    feed_id: str | None = Field(default=None, exclude=True)
    """The event's place in the trace feed, if it was read from there."""

    @property
    def cursor(self) -> str:
        """Pass this as `after=` to the reader that gave you the event, to carry on from here."""
        return self.feed_id or str(self.seq)

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_none=self.omits_nulls)


class RunStarted(Event):
    type: Literal["run.started"] = "run.started"
    v: int = FORMAT
    agent: str
    job: StoredJob
    queued_at: float
    """When the run became ready to start."""
    worker: str | None = None
    """None if the run was ended before any worker began it."""
    version: str | None = None
    """The `version` of that worker's app, if it has one."""
    parent: str | None = None
    limits: StoredLimits | None = None
    """The limits in force: the agent's, lowered by the job's."""
    handover: str | None = None
    """What the end user is told if the run escalates."""
    thread_entries: int | None = None
    """How many runs its thread had finished when this one began."""
    context_of: str | None = None
    """The ancestor whose context this sub-agent shares, where that was too large to copy into `job`."""
    secret_names: list[str] | None = None
    """Of the secrets that it was given. A retry needs them again."""
    screening: Open[Screening] | None = None
    files: list[File] | None = None
    """Those of the input. `job` has their placeholders."""
    replace: str | None = None
    """The message of its thread that the input takes the place of."""
    dropped: list[Action] | None = None
    """Side effects that the conversation has gone back before, and that the run must not repeat unasked."""
    asks: Open[RequestKind] | None = None
    """For a sub-agent with `dropped`: the kind of request that a call gets which may repeat one."""

    @property
    def input(self) -> Content:
        """The job's input, with its files in their places."""
        return with_files(self.job.input, self.files)


class Recollection(LenientModel):
    """A fork's own copy of what its thread had held. `Memory` says what each field means."""

    messages: list[Message]
    state: dict[str, Any]
    agent: str | None = None
    setup: str | None = None
    edited: bool = False
    screened: bool = True


class RunResumed(Event):
    type: Literal["run.resumed"] = "run.resumed"
    worker: str | None = None
    version: str | None = None
    """The `version` of that worker's app, if it has one."""
    takeover: bool = False
    """The last worker died or froze. Otherwise the run was waiting, or was handed back."""
    limits: StoredLimits | None = None
    """Set if a deploy has changed them."""
    handover: str | None = None
    """Set if a deploy has changed it."""
    thread_entries: int | None = None
    """Set when a retry begins, as its thread may have gone on since the events that it copied."""
    context: dict[str, Any] | None = None
    """The context of a message that answered the run's question. It replaces the job's."""
    secret_names: list[str] | None = None
    """Of the secrets that an answer or a retry has added."""
    screening: Open[Screening] | None = None
    """Set if the run's input had not been through `on_input` until now."""
    input: StoredInput | None = None
    """With `screening`: what replaces the job's input."""
    memory: Recollection | None = None
    """A fork's copy of its thread, if that had not been through `on_input` until now."""


class RunRetried(Event):
    """The events before this one were copied from an earlier run. Limits and usage start afresh."""

    type: Literal["run.retried"] = "run.retried"
    retry_of: str
    dropped: list[Action] | None = None
    """What forks have done meanwhile. The retry of a fork also has what its thread has done."""
    origin: str | None = None
    """As in a fork, if there had been one by then. The archive finds the retry by it."""


class RunForked(Event):
    """The events before this one were copied from an earlier run, up to `step`. Limits and usage start afresh."""

    type: Literal["run.forked"] = "run.forked"
    fork_of: str
    step: int
    origin: str
    """Is the same for all the forks of one thread, or of one run that has none."""
    thread_entries: int | None = None
    """How many of the thread's entries `memory` was made from."""
    memory: Recollection | None = None
    """Only the last of a journal's forks has it."""
    state: dict[str, Any] | None = None
    """`ctx.state`, where the copied events do not lead to it."""
    doubts: dict[str, str] | None = None
    """The calls in doubt, as in a thread's entry."""
    dropped: list[Action] | None = None
    """Side effects that came after this point, in any run, and that the fork must not repeat unasked."""


class RunSteered(Event):
    """A message that was sent while the run was at work joins its conversation."""

    type: Literal["run.steered"] = "run.steered"
    ticket: str
    """What its sender was given to follow it by."""
    input: StoredInput
    """With a placeholder for each of `files`."""
    files: list[File] | None = None
    secret_names: list[str] | None = None
    """Of the secrets that came with it."""
    metadata: dict[str, Any] | None = None

    @property
    def content(self) -> Content:
        return with_files(self.input, self.files)


class InputScreened(Event):
    """What users wrote to the run before it had `on_input` has now been through that hook."""

    type: Literal["input.screened"] = "input.screened"
    messages: dict[int, Content] | None = None
    """The new content of those that it changed, by their place among the run's own messages."""
    files: list[File] | None = None
    """Those of `messages`."""


class RunThrottled(Event):
    """The run has just spent `seconds` waiting on a fleet-wide limit, or for Redis to come back."""

    type: Literal["run.throttled"] = "run.throttled"
    limit: str
    seconds: float


class ModelRequested(Event):
    """Begins an attempt. Text streamed by an earlier attempt at the same step is void."""

    type: Literal["model.requested"] = "model.requested"
    step: int
    attempt: int
    model: str
    provider: str | None = None
    prompt: str | None = None
    """Names the instructions and tools that the agent's runs share. It is left out while the prompt stays the same."""
    instructions: str | None = None
    """With `prompt`: the instructions, if they were made for this run."""
    hidden_tools: list[str] | None = None
    """With `prompt`: the tools that this run was not shown."""
    messages: list[Excerpt | Message] | None = None
    """What was sent in place of the conversation, if middleware changed that."""


class ModelDelta(Event):
    type: Literal["model.delta"] = "model.delta"
    step: int
    attempt: int
    text: str


class ModelReasoning(Event):
    """A delta of what the model thinks on its way to a reply. It is no part of the reply's text."""

    type: Literal["model.reasoning"] = "model.reasoning"
    step: int
    attempt: int
    text: str


class ModelRetried(Event):
    """Abandons an attempt: drop the text and reasoning that it streamed."""

    type: Literal["model.retried"] = "model.retried"
    step: int
    attempt: int
    model: str
    kind: str
    error: str
    wait: float
    """Seconds until the next attempt."""
    retry_after: float | None = None
    """How long the provider asked to be left alone."""
    fallback: str | None = None
    """The model to be tried next, where that is another of the agent's models."""
    usage: Usage | None = None
    """What the attempt used, if the model replied and its reply was rejected."""


class ModelReplied(Event):
    omits_nulls: ClassVar[bool] = False  # an unknown cost must show as null

    type: Literal["model.replied"] = "model.replied"
    step: int
    model: str
    text: str
    tool_calls: list[ToolCall]
    calls: list[str] = Field(default_factory=list)
    """The key of each of `tool_calls`, by which later events name it."""
    stop: Open[Stop] = "done"
    usage: Usage
    latency: float
    native: Native | None = None
    setup: str | None = None
    """A digest of the instructions and tools that `native` was made under."""
    typed: bool = Field(default=False, exclude_if=not_)
    """`text` is the JSON of a typed answer, which has been validated and has been through `on_output`."""
    reasoning: str = Field(default="", exclude_if=not_)
    """All that the attempt's `model.reasoning` events said."""

    def model_post_init(self, _: Any) -> None:
        if self.tool_calls and not self.calls:
            self.calls = [f"{self.step}-{position}" for position in range(len(self.tool_calls))]


class AnswerRejected(Event):
    """The answer did not fit the agent's output type. `message` goes to the model."""

    type: Literal["answer.rejected"] = "answer.rejected"
    message: str


class StepRequested(Event):
    """A workflow's code asks for a call, as a model's reply does."""

    type: Literal["step.requested"] = "step.requested"
    call: str
    tool: str
    arguments: dict[str, Any]
    name: str | None = None
    """The name that the code gave the step, if any."""
    optional: bool | None = None
    """Set in a retry on the steps that came after the failure, which the code may not ask for again."""


class ToolStarted(Event):
    """Repeats for one call when the call is tried again."""

    type: Literal["tool.started"] = "tool.started"
    call: str
    """Identifies the call within its run: `<step>-<position>`, or a digest of the name of a workflow's step."""
    tool: str
    effect: Open[EffectKind]
    arguments: dict[str, Any] | str
    key: str | None = None
    idempotency_key: str | None = None
    fingerprint: str | None = None
    bare_fingerprint: str | None = None
    child: str | None = None
    """The sub-agent's run."""
    wake_at: float | None = None
    """When a workflow's sleep ends."""


class ToolProgress(Event):
    """What a tool at work says of how far it has come."""

    type: Literal["tool.progress"] = "tool.progress"
    call: str
    text: str
    done: float | None = None
    """From 0 to 1."""


class ToolDeferred(Event):
    """The tool has passed its work on, and the call waits to be resolved."""

    type: Literal["tool.deferred"] = "tool.deferred"
    call: str
    callback_id: str = ""
    """Left out of the trace feed."""
    expires_at: float
    browser: bool = Field(default=False, exclude_if=not_)
    """The tool runs in the user's browser, which may therefore resolve this call."""
    state: dict[str, Any] | None = None
    """With `state_removed` and `notice`, as in `tool.finished`."""
    state_removed: list[str] | None = None
    notice: str | None = None


class ToolFinished(Event):
    type: Literal["tool.finished"] = "tool.finished"
    call: str
    tool: str
    effect: Open[EffectKind] | None = None
    """None if no such tool is known."""
    outcome: Open[Outcome]
    content: str
    """What the model is told."""
    value: str | None = None
    """All that a workflow's step returned, written as `content` is, if `content` had to be cut."""
    cut: bool | None = None
    """`content` is not all that the tool returned."""
    error: str | None = None
    """Why the call did not end `ok`, for staff. It may quote an exception, whose message the model is not shown."""
    key: str | None = None
    """The business key that kept the call from starting."""
    plain: bool | None = None
    """The tool returned text. Otherwise the content of an `ok` result is JSON."""
    files: list[Attachment] | None = None
    """What the tool returned beside text. `content` has their placeholders."""
    notice: str | None = None
    """Told to the model after the content."""
    state: dict[str, Any] | None = None
    """The entries of `ctx.state` that changed."""
    state_removed: list[str] | None = None
    escalation: str | None = None
    """The model's reason for asking that a person take over."""
    handoff: str | None = None
    """The agent that carries on."""
    handover: str | None = None
    """With `handoff`: that agent's words for the end user, should the run escalate."""
    usage: Usage | None = None
    """What a sub-agent used."""
    effects: list[Effect] | None = None
    """What a sub-agent did."""
    callback: str | None = None
    """A digest of the callback that resolved the call."""
    repeat_of: str | None = None
    """With the outcome `duplicate`: the run that made this same call before, and whose result this is."""

    def worded_as(self, other: "ToolFinished") -> "ToolFinished":
        """Return this result with what `other` says, and its outcome."""
        names = ("outcome", "content", "value", "cut", "plain", "files", "error")
        return self.model_copy(update={name: getattr(other, name) for name in names})


class InputRequested(InputRequest, Event):
    type: Literal["input.requested"] = "input.requested"
    run_id: str = ""
    at: float = 0.0
    call: str
    effect: Open[EffectKind]
    signature: str
    """A digest of the tool's parameters and effect."""
    description: str | None = None
    """The tool's, as it was when the person was asked."""
    parameters: dict[str, Any] | None = None
    """The tool's schema at that time, which says what the arguments meant."""


class InputReceived(Decision, Event):
    type: Literal["input.received"] = "input.received"
    id: str
    call: str


class ContextCompacted(Event):
    """Positions count back from the end of the conversation, and always fall between whole turns."""

    type: Literal["context.compacted"] = "context.compacted"
    intact: int
    """How many messages stay as they are. Tool results before them are cleared."""
    summary: str | None = None
    """If set, it replaces the messages before the intact ones."""
    usage: Usage | None = None
    trial: bool | None = None
    """Made in case the history is why the provider rejected a request. The thread keeps it only if a reply follows."""


class RunFinished(Result, Event):
    omits_nulls: ClassVar[bool] = False

    type: Literal["run.finished"] = "run.finished"

    @property
    def result(self) -> Result:
        return Result.model_construct(**{name: getattr(self, name) for name in Result.model_fields})


class Gap(Event):
    """Given to a reader of the trace feed in place of events that were trimmed or erased before it read them."""

    type: Literal["gap"] = "gap"
    missed: int | None
    """None if Redis has lost the feed, so that the number cannot be known."""


class Unreadable(Event):
    """Given to a reader in place of a stored event that it cannot parse."""

    type: Literal["unreadable"] = "unreadable"
    error: str


EVENT_TYPES: dict[str, type[Event]] = {kind.model_fields["type"].default: kind for kind in Event.__subclasses__()}


def parse_event(data: bytes) -> Event:
    """Read a stored event. This never raises, so that one bad entry cannot stop the readers of a shared stream."""
    try:
        fields = from_json(data)
        return EVENT_TYPES.get(fields["type"], Event).model_validate(fields, extra="ignore")
    except (ValueError, LookupError, TypeError) as error:
        problem = explain(error) if isinstance(error, ValidationError) else str(error)
    found = _salvage(data)
    if found.get("type") == "run.finished":
        # Its readers are waiting for the run's end, so they get that, with all but the answer.
        why = f"The run's result was stored in a form that cannot be read: {problem}"
        with suppress(ValidationError):
            return RunFinished.model_validate(found | _FAILED | {"error": why})
    with suppress(ValidationError):
        return Unreadable.model_validate(found | {"type": "unreadable", "error": problem})
    return Unreadable(error=problem)


def parse_result(data: bytes) -> Result | None:
    """Read a stored result. One whose answer cannot be parsed reads as failed, and what is no result at all as None."""
    try:
        return Result.model_validate_json(data)
    except ValidationError:
        event = parse_event(data)
        return event.result if isinstance(event, RunFinished) else None


_FAILED = {"status": "failed", "reason": None, "output": None, "message": ""}


def _salvage(data: bytes) -> dict[str, Any]:
    """Parse with the standard library, which takes deeper nesting and can be told to skip an over-long integer."""
    with suppress(ValueError, TypeError, RecursionError):
        return {**json.loads(data, parse_int=lambda digits: int(digits) if len(digits) < 100 else None)}
    return {}


def streamed_text(events: Iterable[Event]) -> str:
    """Rebuild the text of the latest model reply from its deltas, without abandoned attempts."""
    pieces: list[str] = []
    for event in events:
        if isinstance(event, ModelDelta):
            pieces.append(event.text)
        elif isinstance(event, ModelRequested | ModelRetried):
            pieces.clear()
    return "".join(pieces)
