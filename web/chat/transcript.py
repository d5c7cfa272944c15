"""A conversation as its end user may see it. Whatever reaches a browser is one of these items, and nothing else."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from runlane.schemas.messages import AssistantMessage, Attachment, Content, File, ToolCall, ToolMessage, files_in
from runlane.schemas.thread import Mark, Thread, message_id, place_of

Stream = Literal["reasoning", "text"]

_ESCALATE = "escalate"
"""Its arguments are written for staff."""


@dataclass(slots=True)
class Said:
    """A message of the user's."""

    id: str
    content: Content


@dataclass(slots=True)
class Call(ToolCall):
    """A call that is fit to show. Its `id` is made from its place in the thread, and so is unique."""


@dataclass(slots=True)
class Reply:
    id: str
    text: str
    calls: list[Call]
    reasoning: str = ""

    def after(self, streamed: Mapping[Stream, int]) -> list[tuple[Stream, str]]:
        """What is left of its reasoning and its text, once so many characters of each have been streamed."""
        wholes: dict[Stream, str] = {"reasoning": self.reasoning, "text": self.text}
        return [(stream, rest) for stream, whole in wholes.items() if (rest := whole[streamed.get(stream, 0) :])]


@dataclass(slots=True)
class Result:
    id: str
    call: Call
    outcome: Literal["ok", "declined", "failed"]
    text: str | None = None
    """None if the call did not end `ok`, or its result is not one to show."""
    files: list[Attachment] | None = None
    is_answer: bool = False


@dataclass(slots=True)
class Ending:
    """How a run ended. It has words for the user if it did not complete."""

    id: str
    status: str
    text: str


Item = Said | Reply | Result | Ending


def is_users(item: Item) -> bool:
    """Whether the user wrote it: a message, or the answer to a question."""
    return isinstance(item, Said) or (isinstance(item, Result) and item.is_answer)


def files_of(item: Item) -> list[File]:
    return files_in(item.content if isinstance(item, Said) else item.files if isinstance(item, Result) else None)


class CallOrder:
    """Puts a run's results in the order of their calls, as its thread has them, by holding back early ones."""

    def __init__(self) -> None:
        self._results: dict[str, Result | None] = {}
        """By call, for those of the latest reply that have not been given out."""

    def add(self, item: Item) -> list[Item]:
        """Take the run's next item, and give those that are now due."""
        if not isinstance(item, Result):
            held = [result for result in self._results.values() if result]
            self._results = dict.fromkeys(call.id for call in item.calls) if isinstance(item, Reply) else {}
            return [*held, item]
        self._results[item.call.id] = item
        due = [result for result in takewhile(bool, self._results.values()) if result]
        for result in due:
            del self._results[result.call.id]
        return [*due]


NO_RESULT = {"declined": "The call was declined.", "failed": "The call gave no result."}
"""What stands for the reason, which was written for the model or for staff."""


@dataclass(frozen=True, slots=True)
class View:
    """What the app has chosen to show."""

    tool_results: bool | Collection[str]
    reasoning: bool

    def reply(self, id: str, message: AssistantMessage, reasoning: str = "") -> Reply:
        calls = [
            Call(f"{id}:{index}", one.name, {} if one.name == _ESCALATE else one.arguments)
            for index, one in enumerate(message.tool_calls)
        ]
        return Reply(id, message.text, calls, reasoning if self.reasoning else "")

    def result(self, id: str, call: Call, message: ToolMessage, mark: Mark | None) -> Result:
        """Only what is marked is shown. Errors, and notes such as the run's state, are for the model."""
        kind = mark and mark.kind
        if message.is_error:
            return Result(id, call, "declined" if kind == "declined" else "failed")
        shown = self.tool_results if isinstance(self.tool_results, bool) else call.name in self.tool_results
        if mark and (kind == "answer" or (kind == "output" and shown)):
            return Result(id, call, "ok", message.content[mark.start : mark.end], message.files, kind == "answer")
        return Result(id, call, "ok")

    def turns(self, thread: Thread) -> dict[str, list[Item]]:
        """The items of a stored thread, by run."""
        turns: dict[str, list[Item]] = {}
        last_places: dict[str, int] = {}
        calls: Iterator[Call] = iter(())
        for message in thread.messages:
            run_id, place = place_of(message.id) or ("", 0)
            items, last_places[run_id] = turns.setdefault(run_id, []), place
            if message.role == "assistant":
                items.append(reply := self.reply(message.id, message))
                calls = iter(reply.calls)
            elif message.role == "tool":
                items.append(self.result(message.id, next(calls), message, message.mark))
            elif message.mark:
                items.append(Said(message.id, message.content))
        for turn in thread.turns:  # a blocked one has no messages, so this also puts them in order, after any imported
            turns[turn.run_id] = items = turns.pop(turn.run_id, [])
            if turn.message:
                id = message_id(turn.run_id, last_places.get(turn.run_id, 0) + 1)
                items.append(Ending(id, turn.status, turn.message))
        return turns
