"""A conversation that outlives its runs."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from runlane.schemas.base import FORMAT, LenientModel, Open, digest
from runlane.schemas.job import CHAT_MESSAGE
from runlane.schemas.messages import (
    AssistantMessage,
    File,
    Message,
    ToolMessage,
    UserMessage,
    files_among,
    with_files,
    with_placeholders,
)
from runlane.schemas.result import Action, Status


def message_id(run_id: str, place: int) -> str:
    """Name a message by its run and its place among that run's messages, where the input is 0.

    While a journal is folded, the next message's place is `len(state.conversation.added)`.
    """
    return f"{run_id}:{place}"


def place_of(message_id: str) -> tuple[str, int] | None:
    """Undo `message_id`. None if this is not one."""
    run_id, _, place = message_id.rpartition(":")
    return (run_id, int(place)) if run_id and place.isascii() and place.isdigit() and len(place) < 10 else None


@dataclass(slots=True)
class Mark:
    """What a message means to the end user. The rest of it, and a result with no mark, is for the model alone."""

    kind: Open[Literal["said", "answer", "output", "declined"]]
    """The user wrote the message; the result holds their answer, or a tool's output; or a person declined the call."""
    start: int = 0
    end: int = 0
    """An answer or an output is `content[start:end]`."""
    page_id: str | None = None
    """What a chat page called a message that it sent, which may have become an answer."""
    page_digest: str | None = None
    """Tells that message when it is sent again, whatever middleware has made of its words."""


def said_mark(metadata: dict[str, Any] | None) -> Mark:
    """The mark of a user's message that came with this metadata."""
    match metadata and metadata.get(CHAT_MESSAGE):
        case {"id": str(page_id), "digest": str(page_digest)}:
            return Mark("said", page_id=page_id, page_digest=page_digest)
    return Mark("said")


class Waypoint(LenientModel):
    """How things stood in a run when it had `place` messages."""

    place: int
    state: dict[str, Any]
    agent: str | None = None


class ThreadEntry(LenientModel):
    """What one finished run leaves in its thread's log."""

    v: int = FORMAT
    run_id: str
    agent: str | None = None
    """The agent that the conversation has been handed to, if any."""
    status: Open[Status]
    """Always a final one, in an entry that is stored."""
    at: float
    messages: list[Message]
    """What this run added to the conversation."""
    times: list[float] | None = None
    """When each of `messages` came. Release 0.1 kept only `at`."""
    marks: dict[int, Mark] | None = None
    """By place. The input has one only to keep a page's id. An imported entry has none, nor has one of release 0.1."""
    told: str | None = None
    """What the end user was told, if the run did not complete."""
    imported: bool | None = None
    """It is a turn of an imported history, and no run has had its `run_id`."""
    compacted: list[Message] | None = None
    """The whole conversation as the model last saw it, if this run or one that it retried compacted it."""
    replaces: str | None = None
    """The run that this one retried, whose messages it repeats."""
    replaces_message: str | None = None
    """The message that its first one takes the place of. Those after that one have left the conversation too."""
    waypoints: list[Waypoint] | None = None
    """For going back to a user's message other than its first. Set only if it has one, and changed something."""
    state: dict[str, Any]
    doubts: dict[str, str]
    """The idempotency key of each call in doubt, by each of the call's fingerprints."""
    actions: list[Action] | None = None
    """Its side effects and its sub-agents', without long results. A turn that made no call leaves it unset."""
    dropped: list[Action] | None = None
    """Those of other runs that it had gone back before."""
    setup: str | None = None
    edited: bool = False
    screened: bool | None = None
    """What users wrote in it has been through `on_input`."""
    thread: str | None = None
    labels: list[str] | None = None
    """Digests of the run's metadata. With `thread`, they let an erasure find the thread after its runs have expired."""
    keys: list[str] | None = None
    """Digests of the business keys that the run and its sub-agents took."""
    files: list[File] | None = None
    """Those that its messages name."""

    @field_validator("files")
    @classmethod
    def _put_in_messages(cls, files: list[File] | None, entry: ValidationInfo) -> list[File] | None:
        """As a validator of this field, it costs nothing to an entry that has no files."""
        for message in (*entry.data.get("messages", ()), *(entry.data.get("compacted") or ())):
            if files and isinstance(message, UserMessage):
                message.content = with_files(message.content, files)
        return files

    def as_stored(self) -> "ThreadEntry":
        """Make a copy whose messages have placeholders for files, which are listed beside them."""
        files = {file.id: file for file in files_among([*self.messages, *(self.compacted or ())])}
        changes = {
            "messages": _with_placeholders(self.messages),
            "compacted": self.compacted and _with_placeholders(self.compacted),
        }
        return self.model_copy(update=changes | {"files": [*files.values()] or None})


def _with_placeholders(messages: list[Message]) -> list[Message]:
    return [
        replace(one, content=with_placeholders(one.content)) if isinstance(one, UserMessage) else one
        for one in messages
    ]


def label_digests(labels: Iterable[tuple[str, str]]) -> list[str]:
    return sorted(digest(*label)[:16] for label in labels)


def find_message(entries: Sequence[ThreadEntry], message_id: str) -> tuple[int, int] | None:
    """The position of a message's entry, and its place in that entry."""
    for position in reversed(range(len(entries))):
        if (place := _place_in(entries[position], message_id)) is not None:
            return position, place
    return None


def _place_in(entry: ThreadEntry, message_id: str) -> int | None:
    named = place_of(message_id)
    return named[1] if named and named[0] == entry.run_id and named[1] < len(entry.messages) else None


def without_replaced(entries: Sequence[ThreadEntry], before: str | None = None) -> list[ThreadEntry]:
    """What stands of a log, or of its end, after retries and replacements; or what stood `before` a message."""
    kept: list[ThreadEntry] = []
    retried: set[str | None] = set()
    for entry in reversed(entries):
        place = _place_in(entry, before) if before else None
        if before and place is None:  # it came after the message that was replaced
            continue
        if entry.run_id not in retried and place != 0:
            kept.append(entry if place is None else _cut_short(entry, place))
        retried.add(entry.replaces)
        before = entry.replaces_message
    return kept[::-1]


def was_replaced(entries: Sequence[ThreadEntry], attempts: Collection[str]) -> bool:
    """Whether a replacement has dropped any of a turn. `attempts` are the ids of its run and that run's retries."""
    own = [entry for entry in entries if entry.run_id in attempts]
    if not own or any(entry.replaces == own[-1].run_id for entry in entries):
        return False
    return not any(entry is own[-1] for entry in without_replaced(entries))


def page_ids(entries: Iterable[ThreadEntry]) -> set[str]:
    """What chat pages called the messages that these entries have."""
    marks = (mark for one in entries for place, mark in (one.marks or {}).items() if place < len(one.messages))
    return {mark.page_id for mark in marks if mark.page_id}


def _cut_short(entry: ThreadEntry, place: int) -> ThreadEntry:
    """The entry of a run as it stood when it had `place` messages."""
    point = next((point for point in reversed(entry.waypoints or ()) if point.place <= place), None)
    return entry.model_copy(
        update={
            "messages": entry.messages[:place],
            "compacted": None,
            "actions": entry.actions and [action for action in entry.actions if action.place < place],
            **({"state": point.state, "agent": point.agent} if point else {}),
        }
    )


@dataclass(kw_only=True)
class _InThread:
    __slots__ = ()  # each subclass makes them, since only one of its bases may have any

    id: str
    at: float
    run_id: str | None


@dataclass(slots=True, kw_only=True)
class ThreadUserMessage(_InThread, UserMessage):
    mark: Mark | None = None


@dataclass(slots=True, kw_only=True)
class ThreadAssistantMessage(_InThread, AssistantMessage):
    pass


@dataclass(slots=True, kw_only=True)
class ThreadToolMessage(_InThread, ToolMessage):
    mark: Mark | None = None


ThreadMessage = Annotated[ThreadUserMessage | ThreadAssistantMessage | ThreadToolMessage, Field(discriminator="role")]
"""A message with its id, its time in seconds since the epoch, and its run, which an imported one lacks."""

_IN_THREAD: dict[str, type[ThreadMessage]] = {
    "user": ThreadUserMessage,
    "assistant": ThreadAssistantMessage,
    "tool": ThreadToolMessage,
}


def messages_of(entry: ThreadEntry) -> list[ThreadMessage]:
    """An entry's messages as readers get them."""
    run_id, times = None if entry.imported else entry.run_id, entry.times or ()
    marks = {0: Mark("said"), **(entry.marks or {})}
    messages = [
        _IN_THREAD[message.role](
            **{name: getattr(message, name) for name in message.__match_args__},
            id=message_id(entry.run_id, place),
            at=times[place] if place < len(times) else entry.at,
            run_id=run_id,
        )
        for place, message in enumerate(entry.messages)
    ]
    for place, message in enumerate(messages):
        if message.role != "assistant":
            message.mark = marks.get(place)
    return messages


class ThreadTurn(LenientModel):
    """How one run of a conversation stands."""

    run_id: str
    status: Open[Status]
    message: str | None = None
    """What the end user was told, if the run ended and did not complete."""


class Thread(LenientModel):
    """A conversation, or one page of it."""

    id: str
    """Its name."""
    tenant: str | None = None
    messages: list[ThreadMessage]
    """Everything said so far, in order, whatever was compacted for the model."""
    turns: list[ThreadTurn] = Field(default_factory=list)
    """The runs that `messages` come from, in order."""
    state: dict[str, Any]
    """As the latest finished run left it."""
    runs: list[str]
    """The finished runs, oldest first, with those that have been replaced."""
    active: list[str]
    """The run in progress, then those held behind it."""
    replaced_page_ids: list[str] = Field(default_factory=list)
    """What chat pages called the messages that a replacement has dropped."""
    cursor: str | None = None
    """Pass this to get earlier turns. None if there are none."""


class ThreadInfo(LenientModel):
    """A conversation at a glance."""

    name: str
    tenant: str | None = None
    updated_at: float
    """When it was last sent a message, in seconds since the epoch."""
    preview: str = ""
    """The start of the message that began its latest turn."""
    status: Open[Literal["idle", "active", "waiting"]] = "idle"
    """`active` while its run is queued or running, and `waiting` while that is parked, as for a person."""
    run_id: str | None = None
    """Its run in progress."""


class ThreadPage(LenientModel):
    """One page of threads, the one last sent a message first."""

    threads: list[ThreadInfo]
    cursor: str | None = None
    """Pass this to get older threads. None on the last page."""
