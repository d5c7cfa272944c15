"""The messages that the model sees. They only grow, except when compacted."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from runlane.schemas.events import ContextCompacted, RunSteered
from runlane.schemas.messages import Content, Message, ToolMessage, UserMessage
from runlane.schemas.state.calls import Call
from runlane.schemas.state.memory import Memory
from runlane.schemas.text.clipping import clip, clip_together
from runlane.schemas.thread import Mark, said_mark

CLEARED = "[This old result was cleared to save room.]"
WITHHELD = "[This message was withheld.]"
EDITED = "[A person changed the arguments to "
CHARS_PER_TOKEN = 4
_IMAGE_CHARS = 6000
_SHOWN_STATE_CHARS = 4000


class Conversation:
    """A thread's messages followed by one run's, as the model is to be sent them."""

    def __init__(self, memory: Memory) -> None:
        self.messages = memory.messages
        self.added: list[Message] = []
        """This run's messages, untouched by compaction."""
        self.times: list[float] = []
        """When each of `added` came."""
        self.marks: dict[int, Mark] = {}
        """By place in `added`."""
        self.now = 0.0
        """The time of the event that is being applied."""
        self.compacted = memory.compacted
        """Whether the thread is to keep `messages` in place of all that came before."""
        self.trial = False
        """Whether the latest compaction was a trial that no reply has followed yet."""
        self._before_trial: tuple[list[Message], int] | None = None
        """What the thread was to keep until then, and how many messages the run had."""
        self.edited = memory.edited
        self.setup = memory.setup
        self.prompt_tokens = 0
        """The provider's count for the first `measured` messages."""
        self.measured = 0
        self.task: UserMessage | None = None
        self._corrections: tuple[UserMessage, ...] = ()
        self.notes: tuple[UserMessage, ...] = ()
        """What the model has been told beside the conversation. No summary replaces it."""

    def add(self, message: Message, mark: Mark | None = None) -> None:
        if mark:
            self.marks[len(self.added)] = mark
        self.messages.append(message)
        self.added.append(message)
        self.times.append(self.now)

    def for_thread(self) -> list[Message] | None:
        """The messages that the thread is to keep in place of all that came before, if it is to."""
        if not self.trial:
            return self.messages if self.compacted else None
        return self._before_trial[0] + self.added[self._before_trial[1] :] if self._before_trial else None

    def estimate_tokens(self) -> int:
        """Add a guess for the newest messages to the provider's count for the last prompt."""
        return self.prompt_tokens + size_of(self.messages[self.measured :]) // CHARS_PER_TOKEN

    def add_task(self, content: Content, mark: Mark | None) -> None:
        self.task = UserMessage(content)
        self.add(self.task, mark)

    def add_note(self, text: str) -> None:
        """Tell the model something that the thread's later runs must know too, and that its readers are not shown."""
        note, is_task_last = UserMessage(text, is_note=True), self.messages[-1] is self.task
        self.messages.insert(len(self.messages) - is_task_last, note)
        self.notes, self.compacted = (*self.notes, note), True

    def add_correction(self, event: RunSteered) -> None:
        """Add a steering message. A summary leaves it whole, as it does the task, which it may overrule."""
        message = UserMessage(event.content)
        self._corrections += (message,)
        self.add(message, said_mark(event.metadata))

    def rewrite(self, place: int, content: Content) -> None:
        """Change what a user wrote, in a message of theirs or in the result that quotes them."""
        message, mark = self.added[place], self.marks.get(place)
        self.edited = True
        if isinstance(message, UserMessage):
            message.content = content
        elif isinstance(message, ToolMessage) and isinstance(content, str):
            if mark and mark.end:
                mark.end += len(content) - len(message.content)
            message.content = content

    def add_results(self, calls: Sequence[Call], limit: int | None, note: str) -> None:
        """Add a whole turn's results in the model's order, with `note` after the last."""
        results = [call.finished for call in calls if call.finished]
        contents: Sequence[str] = [result.content for result in results]
        if limit:
            contents = clip_together(contents, limit)
        for call, result, content in zip(calls, results, contents, strict=True):
            lead = f"{EDITED}{to_json(call.arguments).decode()}]\n" if call.edited else ""
            mark, content = mark_of(call, len(lead), len(content)), lead + content
            if result.notice:
                content += f"\n[{result.notice}]"
            if call is calls[-1]:
                content += note
            is_error = result.outcome not in ("ok", "duplicate")
            self.add(ToolMessage(call.provider_id, call.tool, content, is_error, files=result.files), mark)
        for call, result in zip(calls, results, strict=True):
            if (decision := call.decision) and (decision.images or decision.files) and result.outcome != "skipped":
                self.add(UserMessage([*(decision.images or ()), *(decision.files or ())]), Mark("said"))

    def compact(self, event: ContextCompacted, store: dict[str, Any]) -> None:
        if event.trial and not self.trial:
            self._before_trial = (self.messages, len(self.added)) if self.compacted else None
        cut = max(len(self.messages) - event.intact, 0)
        old, intact = self.messages[:cut], self.messages[cut:]
        if event.summary is None:
            kept = without_results(old)
        else:
            kept = [UserMessage(f"[Summary of the conversation so far]\n{event.summary}")]
            kept += [
                message
                for message in old
                if any(message is one for one in (self.task, *self.notes, *self._corrections))
            ]
        self.messages = kept + intact
        if store:
            self.messages.append(UserMessage(show_state(store).strip(), is_note=True))
        self.compacted = self.edited = True
        self.trial = bool(event.trial)
        self.prompt_tokens = self.measured = 0


def mark_of(call: Call, start: int, length: int) -> Mark | None:
    """Mark a finished call's message, which has so many characters of its result from `start` on.

    A duplicate has its tool's words only if it repeats a result that was kept as the tool gave it.
    """
    result, verdict = call.finished, call.decision and call.decision.verdict
    if result and (result.outcome == "ok" or (result.repeat_of and not result.cut)):
        if call.decision and verdict == "answered":
            return replace(said_mark(call.decision.metadata), kind="answer", start=start, end=start + length)
        return Mark("output", start, start + length)
    return Mark("declined") if verdict == "rejected" else None


def size_of(messages: Sequence[Message]) -> int:
    """Count the characters in messages, with a fixed number for each image or file."""
    size = 0
    for message in messages:
        if message.role == "assistant":
            size += len(message.text) + (len(to_json(message.tool_calls)) if message.tool_calls else 0)
        elif message.role == "tool":
            size += len(message.content) + _IMAGE_CHARS * len(message.files or ())
        elif isinstance(message.content, str):
            size += len(message.content)
        else:
            size += sum(len(part.text) if part.type == "text" else _IMAGE_CHARS for part in message.content)
    return size


def without_results(messages: Sequence[Message]) -> list[Message]:
    return [
        replace(message, content=CLEARED, files=None)
        if isinstance(message, ToolMessage) and (message.files or len(message.content) > len(CLEARED))
        else message
        for message in messages
    ]


def show_state(store: dict[str, Any]) -> str:
    return f"\n[Saved state: {clip(to_json(store).decode(), _SHOWN_STATE_CHARS)}]"
