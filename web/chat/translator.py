"""Turn one run's events into its transcript, and into the updates that keep a page's copy of it current."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic_core import to_json

from runlane.schemas import events
from runlane.schemas.messages import AssistantMessage, ToolMessage, UserMessage
from runlane.schemas.requests import InputRequest
from runlane.schemas.state.conversation import mark_of
from runlane.schemas.state.memory import Memory
from runlane.schemas.state.run import RunState
from runlane.schemas.thread import message_id
from runlane.web.chat.transcript import Call, Ending, Item, Reply, Said, Stream, View

UNLISTED = "request:"
"""Begins the id of a call that is in no reply of the transcript: a sub-agent's, or a workflow's step."""


@dataclass(slots=True)
class Delta:
    """A piece of the reply `id`, which is still being written."""

    id: str
    stream: Stream
    text: str


@dataclass(slots=True)
class Retraction:
    """The deltas since the last reply are void."""

    id: str


@dataclass(slots=True)
class Notice:
    """Passing news, which is no part of the transcript."""

    name: Literal["progress", "waiting"]
    data: dict[str, Any]


@dataclass(slots=True)
class Ask:
    """A call that waits for the end user, or for their browser."""

    kind: Literal["confirmation", "question", "browser"]
    call: Call
    """With the arguments that will run."""
    id: str
    """Of the request. For a browser's call it is the callback id, which stays on the server."""
    run_id: str
    warning: str | None = None
    """What the user must know before confirming."""


@dataclass(slots=True)
class Pause:
    """The run can go no further until the page sends something."""

    id: str
    """Of its next message."""
    asks: list[Ask]


Update = Item | Delta | Retraction | Notice | Pause


@dataclass(slots=True)
class _Draft:
    id: str = ""
    pieces: dict[Stream, list[str]] = field(default_factory=lambda: {"reasoning": [], "text": []})


class Translator:
    """Folds events as the worker does, so that each item has the id and the content that the thread will give it."""

    def __init__(self, run_id: str, view: View) -> None:
        self.run_id = run_id
        self.items: list[Item] = []
        self.seq = 0
        self.heard: set[str] = set()
        """The requests whose calls gave a result, as a question's does once the run has its answer."""
        self._view = view
        self._state = RunState(Memory())
        self._messages = self._state.conversation.added
        self._draft: _Draft | None = None
        self._calls: dict[str, tuple[Call, str]] = {}
        """Each call of the latest reply and the id of its result, by the call's key."""

    @property
    def next_id(self) -> str:
        return message_id(self.run_id, len(self._messages))

    @property
    def has_ended(self) -> bool:
        return bool(self.items) and isinstance(self.items[-1], Ending)

    @property
    def is_waiting(self) -> bool:
        """Whether the run has open calls, which all wait for something from outside."""
        calls = self._state.open_calls() if self._state.calls else ()
        return bool(calls) and all(call.waiting_on for call in calls)

    @property
    def has_children(self) -> bool:
        return any(call.child for call in self._state.open_calls())

    def is_asking(self, question: str) -> bool:
        return any(call.request and call.request.id == question for call in self._state.open_calls())

    def has_taken(self, ticket: str) -> bool:
        return any(message.ticket == ticket for message in self._state.steering)

    def drafted(self) -> list[Delta]:
        """All that has been streamed of the reply that is being written."""
        draft = self._draft or _Draft()
        return [Delta(draft.id, stream, "".join(pieces)) for stream, pieces in draft.pieces.items() if pieces]

    def asks(self, pending: list[InputRequest]) -> list[Ask]:
        """What the user can settle, of the run's browser calls and of the `pending` requests. Never an approval."""
        asks, listed = [], {}
        for key, (call, _) in self._calls.items():
            state = self._state.calls.get(key)
            if state and state.request:
                listed[state.request.id] = call.id
            if state and state.deferred and state.deferred.browser and not state.finished:
                call = Call(call.id, call.name, state.arguments)
                asks.append(Ask("browser", call, state.deferred.callback_id, self.run_id))
        for request in sorted(pending, key=lambda request: request.id not in listed):
            if request.kind == "confirmation" or request.kind == "question":
                call = Call(listed.get(request.id, UNLISTED + request.id), request.tool, request.arguments)
                asks.append(Ask(request.kind, call, request.id, request.run_id, _warning(request)))
        return asks

    def awaited(self) -> set[str]:
        """The run's own requests whose replies are not in its journal yet."""
        waits = (call.waiting_on for call in self._state.open_calls())
        return {wait.id for wait in waits if wait and wait.kind == "person"}

    def apply(self, event: events.Event) -> list[Update]:
        self.seq = event.seq
        if isinstance(event, events.ModelDelta):
            return self._delta("text", event.text)
        if isinstance(event, events.ModelReasoning):
            return self._delta("reasoning", event.text) if self._view.reasoning else []
        if isinstance(event, events.ToolProgress):
            return self._progress(event)

        before, items = len(self._messages), list[Item]()
        if isinstance(event, events.ToolFinished):
            if event.outcome == "ok" and (request := self._state.calls[event.call].request):
                self.heard.add(request.id)
            if event.call in self._calls:
                items.append(self._result(event))
        self._state.apply(event)
        for place in range(before, len(self._messages)):
            items += self._message(place, event)
        if isinstance(event, events.RunFinished):
            items += self._ending(event)
        self.items += items
        return [*self._retraction(event, items), *items]

    def _delta(self, stream: Stream, text: str) -> list[Update]:
        draft = self._draft = self._draft or _Draft(self.next_id)
        draft.pieces[stream].append(text)
        return [Delta(draft.id, stream, text)]

    def _progress(self, event: events.ToolProgress) -> list[Update]:
        call, _ = self._calls.get(event.call, (None, ""))
        return [Notice("progress", {"toolCallId": call and call.id, "text": event.text, "done": event.done})]

    def _retraction(self, event: events.Event, items: list[Item]) -> list[Update]:
        """End the draft when its attempt ends. It is void unless the reply is what was streamed, or carries that on."""
        if not (self._draft and (items or isinstance(event, events.ModelRequested | events.ModelRetried))):
            return []
        deltas, id, self._draft = self.drafted(), self._draft.id, None
        reply = items[0] if items else None
        stands = isinstance(reply, Reply) and all(getattr(reply, one.stream).startswith(one.text) for one in deltas)
        return [] if stands else [Retraction(id)]

    def _message(self, place: int, event: events.Event) -> list[Item]:
        id, message = message_id(self.run_id, place), self._messages[place]
        if isinstance(message, AssistantMessage) and isinstance(event, events.ModelReplied):
            reply = self._view.reply(id, message, event.reasoning)
            results = (message_id(self.run_id, place + number) for number in range(1, len(reply.calls) + 1))
            self._calls = dict(zip(event.calls, zip(reply.calls, results, strict=True), strict=True))
            return [reply]
        is_said = place in self._state.conversation.marks if place else self._state.screening != "withheld"
        if isinstance(message, UserMessage) and is_said:
            return [Said(id, message.content)]
        return []  # a result was translated as it came, ahead of the rest of its turn

    def _result(self, event: events.ToolFinished) -> Item:
        call, id = self._calls[event.call]
        mark = mark_of(replace(self._state.calls[event.call], finished=event), 0, len(event.content))
        is_error = event.outcome not in ("ok", "duplicate")
        return self._view.result(
            id, call, ToolMessage("", event.tool, event.content, is_error, files=event.files), mark
        )

    def _ending(self, event: events.RunFinished) -> list[Item]:
        ending = Ending(self.next_id, event.status, "" if event.status == "completed" else event.message)
        if event.output in (None, "") or self._state.answer:
            return [ending]
        text = event.output if isinstance(event.output, str) else to_json(event.output).decode()
        return [Reply(ending.id, text, []), ending]  # a workflow's answer


def _warning(request: InputRequest) -> str | None:
    """Name the calls, in a turn that the user has since replaced, that this one may repeat."""
    calls = ", ".join(f"{call.tool} with {to_json(call.arguments).decode()}" for call in request.earlier or ())
    return f"An earlier attempt already called {calls}. That has not been undone." if calls else None
