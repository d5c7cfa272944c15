"""The Vercel AI SDK's UI message stream, as `useChat` speaks it.

There, one assistant message holds all the replies and results between two messages of the user's. A response writes
one such message, or carries on with the one that the page sent back.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from runlane.schemas.errors import InvalidJobError
from runlane.schemas.messages import Attachment, Content, File, Text
from runlane.schemas.thread import message_id, place_of
from runlane.web.chat.protocol import Chunk, Chunks, Decision, Id, Message, Output, Posted, Sent, Writer, file_at
from runlane.web.chat.transcript import NO_RESULT, Call, Ending, Item, Reply, Result, Said, Stream, is_users
from runlane.web.chat.translator import UNLISTED, Ask, Delta, Notice, Pause, Retraction, Update


class _Approval(Sent):
    id: Id
    approved: bool | None = None
    reason: str | None = None


class _Part(Sent):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    media_type: str | None = None
    tool_call_id: Id | None = None
    state: str | None = None
    approval: _Approval | None = None
    output: Any = None
    error_text: str | None = None


class _Message(Sent):
    id: Id
    role: Literal["user", "assistant"]
    parts: Annotated[list[_Part], Field(max_length=5000, fail_fast=True)]


class _Request(Sent):
    id: str
    messages: Annotated[list[Any], Field(min_length=1)]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: Id | None = None


def read(body: Any) -> tuple[Posted, list[str] | None]:
    """Return what is asked for, and the ids of the calls in the message that is to be carried on, if there is one."""
    request = _Request.model_validate(body)
    named = (one for one in request.messages if isinstance(one, dict) and one.get("id") == request.message_id)
    message = _Message.model_validate(next(named, request.messages[-1]))
    is_regenerate = request.trigger == "regenerate-message"
    if message.role == "user":
        again = is_regenerate or message.id == request.message_id
        latest = message.id if is_regenerate and not request.message_id else None
        return Posted(request.id, Message(message.id, _content(message.parts), again, is_regenerate, latest)), None
    last_step = takewhile(lambda part: part.type != "step-start", reversed(message.parts))
    if is_regenerate or not any(part.tool_call_id for part in last_step):
        raise InvalidJobError("End `messages` with a message of the user's, or with one that has calls to settle.")

    posted = Posted(request.id, run_id=(place_of(message.id) or ("", 0))[0])
    for part in message.parts:
        if part.state == "approval-responded" and part.approval:
            posted.decisions.append(Decision(part.approval.id, part.approval.approved is True, part.approval.reason))
        elif part.tool_call_id and part.state == "output-available":
            posted.outputs.append(Output(part.tool_call_id, part.output))
        elif part.tool_call_id and part.state == "output-error":
            posted.outputs.append(Output(part.tool_call_id, error=part.error_text or "The call failed."))
    return posted, [part.tool_call_id for part in message.parts if part.tool_call_id]


def _content(parts: list[_Part]) -> list[Text | File]:
    return [
        file_at(part.url, part.filename, part.media_type) if part.type == "file" else Text(text=part.text)
        for part in parts
        if part.type == "file" or (part.type == "text" and part.text)
    ]


class UiMessages(Writer):
    headers: ClassVar[dict[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}
    last_line = b"data: [DONE]\n\n"

    def __init__(self, files_url: str, posted: Posted | None = None, calls: list[str] | None = None) -> None:
        super().__init__(files_url)
        self._posted = posted
        self._carries_on = self._has_started = calls is not None
        self._had = frozenset(calls or ())
        self._calls = set(self._had)
        """Those that the page's message has."""
        self._current: set[str] = set()
        """Those of its last step, which alone can be given other arguments."""
        self._in_step = False
        self._streamed: dict[Stream, int] = {}
        """How many characters each open part has."""
        if calls and not calls[-1].startswith(UNLISTED):
            self._current = {one for one in calls if one.rpartition(":")[0] == calls[-1].rpartition(":")[0]}

    def stored(self, turns: Mapping[str, Sequence[Item]], unfinished: Sequence[str]) -> list[Chunk]:
        """A thread's turns as `UIMessage`s, such as a page builds from the stream."""
        messages: list[Chunk] = []
        for run_id, items in turns.items():
            parts: list[Chunk] | None = None
            calls: dict[str, Chunk] = {}
            for item in items:
                if isinstance(item, Said):
                    messages.append({"id": item.id, "role": "user", "parts": self._user_parts(item.content)})
                    parts = None
                elif isinstance(item, Result):
                    calls[item.call.id] |= self._result_part(item)
                elif item.text or (isinstance(item, Reply) and item.calls):
                    if parts is None:
                        messages.append({"id": item.id, "role": "assistant", "parts": (parts := [])})
                    calls = {call.id: _call_part(call) for call in item.calls} if isinstance(item, Reply) else {}
                    text = [{"type": "text", "text": item.text, "state": "done"}] if item.text else []
                    parts += [{"type": "step-start"}, *text, *calls.values()]
            if len(unfinished) > 1 and run_id == unfinished[0] and items and isinstance(items[-1], Said):
                # A later message is waiting, so the reply that a resumed stream brings needs its place kept.
                id = message_id(run_id, (place_of(items[-1].id) or ("", 0))[1] + 1)
                messages.append({"id": id, "role": "assistant", "parts": [{"type": "step-start"}]})
        return messages

    def open(self) -> Chunks:
        if self._carries_on and self._posted:
            yield {"type": "start"}
            # No result will come for these, and until they have one the page would send them again and again.
            decided = {UNLISTED + one.request_id: one.confirmed for one in self._posted.decisions}
            for id in [*decided, *(one.call_id for one in self._posted.outputs)]:
                if id.startswith(UNLISTED) and id in self._calls:
                    yield _output(id, None) if decided.get(id, True) else _denial(id)

    def catch_up(self, earlier: Sequence[Item], items: Sequence[Item], draft: Sequence[Delta]) -> Chunks:
        if self._carries_on:
            had = [place for place, item in enumerate(items) if self._has(item)]
            start = had[-1] + 1 if had else 1
        else:  # the page's last message is the user's, or is replaced by this one
            said = [
                place for place, item in enumerate(items) if isinstance(item, Said) or (self._posted and is_users(item))
            ]
            start = said[-1] + 1 if said else 0
        for update in (*items[start:], *draft):
            if not self.is_done:
                yield from self.write(update)

    def write(self, update: Update) -> Chunks:
        match update:
            case Delta():
                yield from self._delta(update.id, update.stream, update.text)
            case Retraction():
                self._streamed.clear()
                yield {"type": "reset-step"}
            case Reply():
                yield from self._reply(update)
            case Result() if update.call.id in self._calls:
                yield from self._result(update)
            case Notice():
                yield {"type": f"data-{update.name}", "data": update.data, "transient": True}
            case Pause():
                for ask in update.asks:
                    yield from self._ask(ask, update.id)
                yield from self.finish("tool-calls")
            case Ending():
                yield from self._reply(Reply(update.id, update.text, []))
                yield from self.fail(update.text) if update.status == "failed" else self.finish("stop")
            case Said() if self._has_started and self._posted:  # what follows is for the request that sent this
                yield from self.finish()
            case Said():  # a resumed stream, alone, may go on with another message
                self._has_started = False

    def finish(self, reason: str = "other") -> Chunks:
        self.is_done = True
        yield {"type": "finish", "finishReason": reason}

    def fail(self, message: str) -> Chunks:
        self.is_done = True
        yield {"type": "error", "errorText": message}

    def _has(self, item: Item) -> bool:
        return isinstance(item, Reply) and any(call.id in self._had for call in item.calls)

    def _begin_step(self, id: str) -> Chunks:
        if not self._has_started:
            yield {"type": "start", "messageId": id}
        if not self._in_step:
            self._current = set()
            yield {"type": "start-step"}
        self._has_started = self._in_step = True

    def _delta(self, id: str, stream: Stream, text: str) -> Chunks:
        if stream not in self._streamed:
            yield from self._begin_step(id)
            yield {"type": f"{stream}-start", "id": id}
        self._streamed[stream] = self._streamed.get(stream, 0) + len(text)
        yield {"type": f"{stream}-delta", "id": id, "delta": text}

    def _reply(self, reply: Reply) -> Chunks:
        for stream, rest in reply.after(self._streamed):
            yield from self._delta(reply.id, stream, rest)
        for stream in self._streamed:
            yield {"type": f"{stream}-end", "id": reply.id}
        self._streamed.clear()
        for call in reply.calls:
            yield from self._begin_step(reply.id)
            yield self._input(call)
        if self._in_step:
            self._in_step = False
            yield {"type": "finish-step"}

    def _input(self, call: Call, on_server: bool = True) -> Chunk:
        """A call that is not `providerExecuted` is given to the page's `onToolCall`."""
        self._calls.add(call.id)
        self._current.add(call.id)
        names = {"toolCallId": call.id, "toolName": call.name}
        return {"type": "tool-input-available", **names, "input": call.arguments, "providerExecuted": on_server}

    def _result(self, result: Result) -> Chunks:
        id = result.call.id
        if id in self._had and id in self._current:  # while it was asked about, it had its defaults spelt out
            yield self._input(result.call)
        if result.outcome == "ok":
            yield _output(id, self._value(result))
        elif result.outcome == "declined":
            yield {"type": "tool-approval-request", "approvalId": id, "toolCallId": id}
            yield {"type": "tool-approval-response", "approvalId": id, "approved": False, "providerExecuted": True}
            yield _denial(id)
        else:
            error = NO_RESULT["failed"]
            yield {"type": "tool-output-error", "toolCallId": id, "errorText": error, "providerExecuted": True}

    def _ask(self, ask: Ask, next_id: str) -> Chunks:
        if ask.call.id not in self._calls:  # a step of its own, since the page sends only once a whole step is settled
            yield from self._begin_step(next_id)
        if self._in_step or ask.call.id in self._current:
            yield self._input(ask.call, on_server=ask.kind == "confirmation")
        if ask.kind == "confirmation":
            request = {"type": "tool-approval-request", "approvalId": ask.id, "toolCallId": ask.call.id}
            yield request | ({"reason": ask.warning} if ask.warning else {})

    def _result_part(self, result: Result) -> Chunk:
        if result.outcome == "ok":
            return {"state": "output-available", "output": self._value(result)}
        if result.outcome == "declined":
            return {"state": "output-denied", "approval": {"id": result.call.id, "approved": False}}
        return {"state": "output-error", "errorText": NO_RESULT["failed"]}

    def _value(self, result: Result) -> Any:
        value = result.text
        if result.text and result.text.startswith(("{", "[")):
            with suppress(ValueError):
                value = from_json(result.text, allow_inf_nan=False)
        return {"value": value, "files": [self._file(one) for one in result.files]} if result.files else value

    def _user_parts(self, content: Content) -> list[Chunk]:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        return [{"type": "text", "text": one.text} if isinstance(one, Text) else self._file(one) for one in content]

    def _file(self, file: Attachment) -> Chunk:
        about = {"mediaType": file.media_type, "filename": file.name} if isinstance(file, File) else {}
        return {"type": "file", "mediaType": "image/*", "url": self.url_of(file)} | about


def _call_part(call: Call) -> Chunk:
    names = {"type": f"tool-{call.name}", "toolCallId": call.id}
    return {**names, "state": "input-available", "input": call.arguments, "providerExecuted": True}


def _output(call_id: str, value: Any) -> Chunk:
    return {"type": "tool-output-available", "toolCallId": call_id, "output": value, "providerExecuted": True}


def _denial(call_id: str) -> Chunk:
    return {"type": "tool-output-denied", "toolCallId": call_id}
