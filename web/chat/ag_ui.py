"""AG-UI, as `@ag-ui/client` speaks it.

Every response begins with a snapshot of the thread, which replaces the page's copy and gives its messages their ids.

A page that has lost its connection sends the same messages as one that has cut off a reply to get another. So a
response that reaches its end says so in the page's state, which comes back, and only a reply that was seen is replaced.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import to_json

from runlane.schemas.errors import InvalidJobError
from runlane.schemas.messages import Content, File, Part, Text
from runlane.schemas.thread import place_of
from runlane.web.chat.protocol import (
    Chunk,
    Chunks,
    Decision,
    Id,
    Message,
    Output,
    Posted,
    Sent,
    Writer,
    file_at,
    upload,
)
from runlane.web.chat.transcript import NO_RESULT, CallOrder, Ending, Item, Reply, Result, Said, Stream
from runlane.web.chat.translator import UNLISTED, Ask, Delta, Notice, Pause, Retraction, Update

_PAYLOADS = {
    "confirmation": {"type": "object", "properties": {"approved": {"type": "boolean"}}, "required": ["approved"]},
    "question": {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]},
}
_MOST_RESULTS = 1000
_SEEN = "seenReplyTo"
"""In the page's state, the id of the user's latest message whose reply the page has had."""


class _Source(Sent):
    type: Literal["data", "url"]
    value: str
    mime_type: str = ""


class _About(Sent):
    filename: str | None = None


class _Part(Sent):
    text: str = ""
    source: _Source | None = None
    metadata: _About | None = None


class _UserMessage(Sent):
    id: Id
    content: str | Annotated[list[_Part], Field(max_length=1000, fail_fast=True)]


class _ToolMessage(Sent):
    tool_call_id: str
    content: Any = None
    error: str | None = None


class _Payload(Sent):
    approved: bool | None = None
    answer: str | None = None
    reason: str | None = None
    edited_args: Any = None


class _Resume(Sent):
    interrupt_id: Id
    status: Literal["resolved", "cancelled"]
    payload: _Payload | str | None = None


class _Request(Sent):
    thread_id: str
    run_id: Id
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)]
    resume: Annotated[list[_Resume] | None, Field(max_length=1000)] = None
    state: Any = None


def read(body: Any) -> tuple[Posted, str]:
    """Return what is asked for, and the page's name for this exchange. Its tools and context are ignored."""
    request = _Request.model_validate(body)
    posted = Posted(request.thread_id, decisions=[_decision(one) for one in request.resume or ()])
    for sent in request.messages[-_MOST_RESULTS:]:
        if sent.get("role") == "tool":
            result = _ToolMessage.model_validate(sent)
            error = result.error or None
            posted.outputs.append(Output(result.tool_call_id, None if error else result.content, error))
    if request.messages and request.messages[-1].get("role") == "user":
        message = _UserMessage.model_validate(request.messages[-1])
        parts = [_Part(text=message.content)] if isinstance(message.content, str) else message.content
        posted.message = Message(message.id, [_content(part) for part in parts if part.source or part.text])
        seen = request.state.get(_SEEN) if isinstance(request.state, dict) else None
        if isinstance(seen, str) and place_of(message.id):  # with its reply, the page was given its stored id
            posted.message.regenerates, posted.message.latest = True, seen
    return posted, request.run_id


def _decision(resume: _Resume) -> Decision:
    payload = resume.payload if isinstance(resume.payload, _Payload) else _Payload(answer=resume.payload)
    if resume.status == "cancelled" or payload.approved is False:
        return Decision(resume.interrupt_id, False, payload.reason)
    if payload.edited_args is not None:
        raise InvalidJobError("A call is confirmed as it was shown, so `editedArgs` cannot be used.")
    if not (payload.approved or payload.answer):
        raise InvalidJobError('A resolved interrupt needs the payload {"approved": true} or {"answer": "..."}.')
    return Decision(resume.interrupt_id, bool(payload.approved), answer=payload.answer)


def _content(part: _Part) -> Text | File:
    if not part.source:
        return Text(text=part.text)
    read_file = upload if part.source.type == "data" else file_at
    return read_file(part.source.value, part.metadata.filename if part.metadata else None, part.source.mime_type)


class AgUi(Writer):
    needs_thread = True

    def __init__(self, files_url: str, thread_id: str, run_id: str) -> None:
        super().__init__(files_url)
        self._names = {"threadId": thread_id, "runId": run_id}
        self._items: list[Item] = []
        self._order = CallOrder()
        """A client never moves a message that it has, even for a snapshot."""
        self._streamed: dict[Stream, int] = {}
        """How many characters each open message has."""

    def open(self) -> Chunks:
        yield {"type": "RUN_STARTED", **self._names, "protocolVersion": "1.0"}

    def catch_up(self, earlier: Sequence[Item], items: Sequence[Item], draft: Sequence[Delta]) -> Chunks:
        self._items = [*earlier, *(due for item in items for due in self._order.add(item))]
        yield self._snapshot()
        for delta in draft:
            yield from self.write(delta)
        if items and isinstance(items[-1], Ending):
            yield from self._end(items[-1])

    def write(self, update: Update) -> Chunks:
        for due in self._order.add(update) if isinstance(update, Item) else [update]:
            yield from self._write(due)

    def _write(self, update: Update) -> Chunks:
        if isinstance(update, Item):
            self._items.append(update)
        match update:
            case Delta():
                yield from self._delta(update.id, update.stream, update.text)
            case Retraction():  # a client keeps its reasoning unless a snapshot has some
                blank = [_reasoning(update.id, "")] if "reasoning" in self._streamed else []
                yield from self._close(update.id)
                yield self._snapshot(*blank)
            case Said():
                yield self._snapshot()
            case Reply():
                yield from self._reply(update)
            case Result():
                message = self._result(update)
                yield {"type": "TOOL_CALL_RESULT", "messageId": message.pop("id"), **message}
            case Notice():
                yield {"type": "CUSTOM", "name": update.name, "value": update.data}
            case Pause():
                yield from self.finish(_outcome(update.asks))
            case Ending():
                yield from self._reply(Reply(update.id, update.text, []))
                yield from self._end(update)

    def finish(self, outcome: Chunk | None = None) -> Chunks:
        self.is_done = True
        yield from self._note_seen()
        yield {"type": "RUN_FINISHED", **self._names, "outcome": outcome or {"type": "success"}}

    def fail(self, message: str) -> Chunks:
        self.is_done = True
        yield {"type": "RUN_ERROR", "message": message}

    def _end(self, ending: Ending) -> Chunks:
        if ending.status == "failed":
            yield from self._note_seen()
            yield from self.fail(ending.text)
        else:
            yield from self.finish({"type": "cancelled"} if ending.status == "cancelled" else None)

    def _note_seen(self) -> Chunks:
        said = next((item for item in reversed(self._items) if isinstance(item, Said)), None)
        if said and said is not self._items[-1]:
            yield {"type": "STATE_DELTA", "delta": [{"op": "add", "path": f"/{_SEEN}", "value": said.id}]}

    def _delta(self, id: str, stream: Stream, text: str) -> Chunks:
        kind, role, id = ("TEXT", "assistant", id) if stream == "text" else ("REASONING", "reasoning", _thought(id))
        if stream not in self._streamed:
            if stream == "reasoning":
                yield {"type": "REASONING_START", "messageId": id}
            yield {"type": f"{kind}_MESSAGE_START", "messageId": id, "role": role}
        self._streamed[stream] = self._streamed.get(stream, 0) + len(text)
        yield {"type": f"{kind}_MESSAGE_CONTENT", "messageId": id, "delta": text}

    def _close(self, id: str) -> Chunks:
        if "reasoning" in self._streamed:
            yield {"type": "REASONING_MESSAGE_END", "messageId": _thought(id)}
            yield {"type": "REASONING_END", "messageId": _thought(id)}
        if "text" in self._streamed:
            yield {"type": "TEXT_MESSAGE_END", "messageId": id}
        self._streamed.clear()

    def _reply(self, reply: Reply) -> Chunks:
        for stream, rest in reply.after(self._streamed):
            yield from self._delta(reply.id, stream, rest)
        yield from self._close(reply.id)
        for call in reply.calls:
            id = {"toolCallId": call.id}
            yield {"type": "TOOL_CALL_START", **id, "toolCallName": call.name, "parentMessageId": reply.id}
            yield {"type": "TOOL_CALL_ARGS", **id, "delta": _json(call.arguments)}
            yield {"type": "TOOL_CALL_END", **id}

    def _snapshot(self, *more: Chunk) -> Chunk:
        messages = [message for item in self._items for message in self._messages(item)]
        return {"type": "MESSAGES_SNAPSHOT", "messages": [*messages, *more]}

    def _messages(self, item: Item) -> Chunks:
        if isinstance(item, Said):
            yield {"id": item.id, "role": "user", "content": self._content(item.content)}
        elif isinstance(item, Result):
            yield self._result(item)
        else:
            reply = item if isinstance(item, Reply) else Reply(item.id, item.text, [])
            if reply.reasoning:
                yield _reasoning(reply.id, reply.reasoning)
            calls = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _json(call.arguments)}}
                for call in reply.calls
            ]
            if fields := {name: value for name, value in (("content", reply.text), ("toolCalls", calls)) if value}:
                yield {"id": reply.id, "role": "assistant", **fields}

    def _result(self, result: Result) -> Chunk:
        text = NO_RESULT.get(result.outcome) or result.text or ""
        content = [{"type": "text", "text": text}, *map(self._part, result.files)] if result.files else text
        about = {"toolCallId": result.call.id, "content": content, "metadata": {"outcome": result.outcome}}
        return {"id": result.id, "role": "tool", **about}

    def _content(self, content: Content) -> str | list[Chunk]:
        return content if isinstance(content, str) else [self._part(part) for part in content]

    def _part(self, part: Part) -> Chunk:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        source = {"type": "url", "value": self.url_of(part)}
        if not isinstance(part, File):
            return {"type": "image", "source": source}
        kind = "image" if part.media_type.startswith("image/") else "document"
        return {"type": kind, "source": source | {"mimeType": part.media_type}, "metadata": {"filename": part.name}}


def _outcome(asks: list[Ask]) -> Chunk:
    """An outcome is of one kind, so the browser's calls are named once no person is asked any more."""
    if interrupts := [_interrupt(ask) for ask in asks if ask.kind != "browser"]:
        return {"type": "interrupt", "interrupts": interrupts}
    return {"type": "success", "pendingToolCallIds": [ask.call.id for ask in asks]}


def _interrupt(ask: Ask) -> Chunk:
    call = ask.call
    if ask.kind == "question" and isinstance(call.arguments, dict):
        reason, message = "input_required", str(call.arguments.get("question", ""))
    else:
        reason, message = "confirmation", ask.warning or f"Allow {call.name}?"
    return {
        "id": ask.id,
        "reason": reason,
        "message": message,
        "responseSchema": _PAYLOADS[ask.kind],
        "metadata": {"tool": call.name, "arguments": call.arguments},
        **({} if call.id.startswith(UNLISTED) else {"toolCallId": call.id}),
    }


def _thought(reply_id: str) -> str:
    return f"{reply_id}:reasoning"


def _reasoning(reply_id: str, text: str) -> Chunk:
    return {"id": _thought(reply_id), "role": "reasoning", "content": text}


def _json(arguments: dict[str, Any] | str) -> str:
    return arguments if isinstance(arguments, str) else to_json(arguments).decode()
