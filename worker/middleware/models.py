"""Ask a model inside `around_model` and `on_output`, and pay for every call that is really made."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack, get_args

from pydantic_core import to_json

from runlane.broker.runs.children import charge
from runlane.schemas.events import DISCARDED, ModelRetried
from runlane.schemas.messages import Message, Part, Stop, ToolCall, Usage
from runlane.schemas.prompt import ToolSpec
from runlane.schemas.state.ending import failed
from runlane.schemas.text.masking import mask_secrets
from runlane.worker.agents.open_models import OpenModel
from runlane.worker.agents.resolved import ResolvedAgent
from runlane.worker.middleware.calling import Misuse, nest
from runlane.worker.middleware.output import screen_reply
from runlane.worker.models import Model, ModelError, Reply, Request
from runlane.worker.run.active import ActiveRun
from runlane.worker.run.context import ToolContext
from runlane.worker.run.exits import End
from runlane.worker.run.limits import exhaustion, unpriced
from runlane.worker.run.parts import SecretInAddress, addresses_in, recordable, recordable_content

MAX_MODEL_CALLS = 20
"""How many times the hooks of one attempt may call a model."""

_SECRET_IN_CALL = "put a secret in a call's arguments, which are recorded. Let the tool read ctx.secrets"

Send = Callable[[OpenModel, Request], Awaitable[Reply]]


class _Changes(TypedDict, total=False):
    model: str | Model
    instructions: str
    messages: list[Message]
    tools: Sequence[ToolSpec]


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCall:
    """A request, as `around_model` gets it."""

    model: str | Model
    instructions: str
    messages: list[Message]
    tools: Sequence[ToolSpec]
    is_fallback: bool
    """`model` is one of the agent's fallbacks, because an earlier attempt failed."""
    is_summary: bool
    """The model is asked to summarise the conversation, and not for its next reply."""

    def replace(self, **changes: Unpack[_Changes]) -> "ModelCall":
        """Make a changed copy, for this call only. `tools` may leave tools out, but not add any."""
        return replace(self, **changes)


@dataclass(slots=True)
class Sent:
    """A call that was really made."""

    model: Model
    usage: Usage | None = None
    reply: Reply | None = None
    """A copy that no hook can change."""
    error: ModelError | None = None


class Exchange:
    """One attempt at a reply, in which hooks may call models any number of times."""

    def __init__(self, run: ActiveRun, agent: ResolvedAgent, model: OpenModel, request: Request, send: Send) -> None:
        self.sent: Sent | None = None
        """The latest call, until it has been paid for."""
        self.source: Model | None = None
        """The model whose reply the hooks returned, if any."""
        self.is_typed = False
        self._run = run
        self._agent = agent
        self._model = model
        self._request = request
        self._send = send
        self._calls: list[Sent] = []
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def reply(self, *, is_summary: bool = False) -> AsyncIterator[Reply]:
        """Give the reply that the hooks return, with the usage still owed. If the block fails, that is paid here."""
        try:
            yield await self._through_hooks(is_summary)
        except BaseException as error:
            if isinstance(error, ModelError):
                self._settle_failure(error)
            else:
                self._discard()
            raise

    async def _through_hooks(self, is_summary: bool) -> Reply:
        run, request, model = self._run, self._request, self._model.model
        call = ModelCall(
            model=model,
            instructions=request.instructions,
            messages=[*map(_copied, request.messages)],
            tools=request.tools,
            is_fallback=model is not self._agent.models[0],
            is_summary=is_summary,
        )
        ctx = ToolContext(run)
        reply: Reply = await nest(run, run.hooks.around_model, ctx, call, self._call, _checked, (ModelError,))
        source = next((sent for sent in self._calls if sent.reply and sent.reply.usage is reply.usage), self.sent)
        if source is not self.sent:
            self._discard()
        if run.hooks.on_output:
            output_type = None if is_summary else self._agent.definition.output_type
            reply, self.is_typed = await screen_reply(run, reply, output_type)
        original, self.source = (source.reply, source.model) if source else (None, None)
        is_intact = original and (original.text, original.tool_calls) == (reply.text, reply.tool_calls)
        if not is_intact and _adds_secret(reply.tool_calls, original.tool_calls if original else []):
            raise End(failed(f"The middleware {_SECRET_IN_CALL}."))
        usage = (self.sent and self.sent.usage) or Usage(cost=0.0)
        return replace(reply, usage=usage, native=reply.native if is_intact else None)  # native data repeats the text

    async def _call(self, call: object) -> Reply:
        if not isinstance(call, ModelCall):
            raise Misuse("must pass call_next the request, or a copy made with its replace()")
        async with self._turn:
            self._discard()
            if len(self._calls) >= MAX_MODEL_CALLS:
                raise Misuse(f"called the model more than {MAX_MODEL_CALLS} times for one reply")
            if self._calls and (ending := exhaustion(self._run.state)):
                raise End(ending)
            request, opened = self._changed(call), await self._open(call.model)
            self._calls.append(sent := Sent(opened.model))
            self.sent = sent
            try:
                reply = await self._send(opened, request)
            except ModelError as error:
                sent.error, sent.usage = error, error.usage
                raise
            sent.usage, sent.reply = copy(reply.usage), replace(reply, tool_calls=deepcopy(reply.tool_calls))
            return reply

    async def _open(self, model: str | Model) -> OpenModel:
        if model is self._model.model or self._agent.has_stand_in:
            return self._model
        opened = await self._agent.open_models.use(self._run, model)
        if self._run.state.limits.cost and (problem := unpriced([opened.model])):
            raise Misuse(f"chose a model that cannot be used. {problem.rstrip('.')}")
        return opened

    def _changed(self, call: ModelCall) -> Request:
        """Return the request to send. Only an unchanged one may use what models have encoded of the conversation."""
        request = self._request
        tools = tuple(tool for tool in request.tools if tool in call.tools)
        if len(tools) != len(call.tools):
            raise Misuse("may leave tools out of a request, but not add or change any")
        is_edited = call.messages != request.messages
        if not is_edited and call.instructions == request.instructions and len(tools) == len(request.tools):
            return request
        if not (isinstance(call.instructions, str) and call.messages and all(map(_is_message, call.messages))):
            raise Misuse("must give a request text as its instructions, and a list of messages")
        messages = _recordable(call.messages, request.messages) if is_edited else request.messages
        edited = request.edited or is_edited
        return replace(
            request,
            instructions=mask_secrets(call.instructions),
            messages=messages,
            tools=tools,
            edited=edited,
            cache={},
        )

    def _settle_failure(self, error: ModelError) -> None:
        """Leave the error to carry the usage that is owed, and the name of the model that it came from."""
        if self.sent:
            error.usage, error.model = self.sent.usage, self.sent.model.name
        else:
            error.usage = None

    def _discard(self) -> None:
        sent, self.sent = self.sent, None
        if sent and not self._run.journal.closed:
            discard(self._run, sent.model.name, sent.usage)


def discard(run: ActiveRun, model: str, usage: Usage | None) -> None:
    """Withdraw what the latest call streamed, and pay for it."""
    state, why = run.state, "Middleware did not keep this reply."
    event = ModelRetried(
        step=state.step + 1, attempt=state.attempts, model=model, kind=DISCARDED, error=why, wait=0, usage=usage
    )
    run.emit(event, *charge(run.journal.claim, usage))


def _parts_of(message: Message) -> str | Sequence[Part] | None:
    return None if message.role == "assistant" else message.files if message.role == "tool" else message.content


def _copied(message: Message) -> Message:
    """Copy a message with its parts, so that a hook that changes one in place leaves the conversation alone."""
    if message.role == "user":
        return replace(message, content=deepcopy(message.content))
    return replace(message, files=deepcopy(message.files)) if message.role == "tool" else copy(message)


def _recordable(messages: list[Message], originals: list[Message]) -> list[Message]:
    """Copy messages that will be journaled, and into which a hook may have put one of `ctx.secrets`."""
    if _adds_secret(_calls_in(messages), _calls_in(originals)):
        raise Misuse(_SECRET_IN_CALL)
    given = {address for message in originals for address in addresses_in(_parts_of(message))}
    try:
        return [_masked(message, given) for message in messages]
    except SecretInAddress as error:
        raise Misuse(f"sent {error}") from None


def _masked(message: Message, given: set[str]) -> Message:
    if message.role == "assistant":
        return replace(message, text=mask_secrets(message.text))
    if message.role == "user":
        return replace(message, content=recordable_content(message.content, given))
    files = message.files and [recordable(file, given) for file in message.files]
    return replace(message, content=mask_secrets(message.content), files=files)


def _calls_in(messages: list[Message]) -> list[ToolCall]:
    return [call for message in messages if message.role == "assistant" for call in message.tool_calls]


def _adds_secret(calls: list[ToolCall], originals: list[ToolCall]) -> bool:
    """Arguments are refused and not masked, since a tool would take the mask for the secret."""
    texts = ((call, to_json(call.arguments, fallback=str).decode()) for call in calls)
    return any(mask_secrets(text) != text and call not in originals for call, text in texts)


def _is_message(value: object) -> bool:
    return isinstance(value, get_args(get_args(Message)[0]))


def _checked(value: Any) -> Reply:
    if not (isinstance(value, Reply) and isinstance(value.text, str) and value.stop in get_args(Stop)):
        raise Misuse("must return a Reply")
    return value
