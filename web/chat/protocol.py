"""What the protocols have in common: what a page's request comes to, and what writes the response."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, StringConstraints
from pydantic.alias_generators import to_camel

from runlane.schemas.errors import InvalidJobError
from runlane.schemas.messages import Attachment, File, Text
from runlane.web.chat.transcript import Item
from runlane.web.chat.translator import Delta, Update

Chunk = dict[str, Any]
Chunks = Iterator[Chunk]

_DATA_URL = re.compile(r"data:([^,;]*)[^,]{0,200};base64,")
_OWN_FILE = re.compile(r"/files/([0-9a-f]{32})\Z")

Id = Annotated[str, StringConstraints(min_length=1, max_length=512)]


class Sent(BaseModel):
    """Part of a request's body. What is not declared is ignored."""

    model_config = ConfigDict(alias_generator=to_camel, strict=True, defer_build=True)


@dataclass(slots=True)
class Message:
    """The user's newest message."""

    id: str
    """The page's own, or the thread's if the message is sent again."""
    parts: list[Text | File]
    """A file with no bytes is one that the thread should have."""
    again: bool = False
    """The page says that it has sent this before: it is an edit or a retry, or asks for another answer."""
    regenerates: bool = False
    """The page may be asking for another answer. Otherwise, the same words are only a retry."""
    latest: str | None = None
    """The message that the page takes for the user's latest, if it says."""


@dataclass(slots=True)
class Decision:
    """The user's reply to a confirmation or a question."""

    request_id: str
    confirmed: bool = False
    reason: str | None = None
    """Why it is declined, which it is if it is neither confirmed nor answered."""
    answer: str | None = None


@dataclass(slots=True)
class Output:
    """What the page gives as a call's result."""

    call_id: str
    value: Any = None
    error: str | None = None


@dataclass(slots=True)
class Posted:
    """All that is taken from a request. None of its ids is trusted: each is looked for in the caller's own thread."""

    chat: str
    message: Message | None = None
    decisions: list[Decision] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    run_id: str | None = None
    """The run whose message the page is in the middle of, if it says."""


def file_at(url: str, name: str | None, media_type: str | None) -> File:
    """Read an upload. No address is passed on, since a provider, or a model server beside this one, would fetch it."""
    if own := _OWN_FILE.search(url[-100:]):
        return File(name="stored", id=own[1])
    if not (head := _DATA_URL.match(url)):
        raise InvalidJobError("A file must be sent in a base64 `data:` URL. Addresses are not fetched.")
    return upload(url[head.end() :], name, media_type or head[1])


def upload(base64: str, name: str | None, media_type: str) -> File:
    if not name:
        return File.unnamed(media_type, base64)
    return File.model_validate({"name": name, "media_type": media_type, "data": base64})


class Writer(ABC):
    """Writes one response in a protocol's words."""

    headers: ClassVar[dict[str, str]] = {}
    last_line: ClassVar[bytes] = b""
    needs_thread: ClassVar[bool] = False
    """Whether `catch_up` needs the turns before the run."""

    def __init__(self, files_url: str) -> None:
        self.is_done = False
        self._files_url = files_url

    def open(self) -> Chunks:
        """What is sent before anything is known of the run."""
        yield from ()

    @abstractmethod
    def catch_up(self, earlier: Sequence[Item], items: Sequence[Item], draft: Sequence[Delta]) -> Chunks:
        """Bring the page up to date with a run that has `items` so far, and has streamed `draft` since."""

    @abstractmethod
    def write(self, update: Update) -> Chunks: ...

    @abstractmethod
    def finish(self) -> Chunks:
        """End the response with nothing more to say."""

    @abstractmethod
    def fail(self, message: str) -> Chunks: ...

    def url_of(self, file: Attachment) -> str:
        return self._files_url + file.id if isinstance(file, File) else file.url
