"""A conversation, in a form that belongs to no provider."""

import mimetypes
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from operator import not_
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializationInfo, field_serializer

from runlane.schemas.base import Label, LenientModel, StrictModel
from runlane.schemas.text.json_values import WHOLE

MAX_FILE_BYTES = 16 * 1024 * 1024
"""Of one file, and of all those in one message or result."""
MAX_FILES = 100
"""In one message or result."""
MAX_RUN_FILE_BYTES = 64 * 1024 * 1024
MAX_RUN_FILES = 1000
"""Past this or `MAX_RUN_FILE_BYTES`, a run takes no more files from its tools."""

UNKNOWN_TYPE = "application/octet-stream"
_WORD = r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}"
_TOO_LARGE = f"the file is over the limit of {MAX_FILE_BYTES:,} bytes"


class Text(StrictModel):
    """A piece of text, as one part of a message."""

    type: Literal["text"] = "text"
    text: Annotated[str, Field(min_length=1)]


class Image(StrictModel):
    """An image by address or as a base64 `data:` URL. The provider fetches it; runlane never does."""

    type: Literal["image"] = "image"
    url: Annotated[str, Field(pattern=r"^(https?://|data:image/[a-z0-9.+-]+;base64,)")]

    @property
    def placeholder(self) -> str:
        return f"[image {self.url.partition(';base64,')[0]}]"


def _decoded(data: Any) -> Any:
    if isinstance(data, str):
        if len(data) > MAX_FILE_BYTES * 4 // 3 + 4:
            raise ValueError(_TOO_LARGE)
        try:
            data = b64decode(data, validate=True)
        except ValueError:
            raise ValueError("it must be bytes, or text in base64") from None
    if isinstance(data, bytes | bytearray) and not 0 < len(data) <= MAX_FILE_BYTES:
        raise ValueError(_TOO_LARGE if data else "the file is empty")
    return data


def _essence(media_type: Any) -> Any:
    return media_type.partition(";")[0].strip().lower() if isinstance(media_type, str) else media_type


class File(StrictModel):
    """A document or a picture. Its bytes are left out whenever it is serialized, so no record of it holds them."""

    type: Literal["file"] = "file"
    name: Label
    media_type: Annotated[str, Field(pattern=f"^({_WORD}/{_WORD})?$"), BeforeValidator(_essence)] = ""
    """By default it is told from the name."""
    data: Annotated[bytes | None, BeforeValidator(_decoded), Field(exclude=True, repr=False)] = None
    """Base64 in JSON. Events and threads have none: get the file by its `id`."""
    id: Annotated[str, Field(pattern="^([0-9a-f]{32})?$")] = ""
    """Made from the name, the media type and the bytes."""
    size: Annotated[int, Field(ge=0)] = 0
    """Counted from the bytes."""

    def model_post_init(self, _: Any) -> None:
        if not self.media_type:
            guess, encoding = mimetypes.guess_type(f"file{Path(self.name).suffix}")
            self.media_type = guess.lower() if guess and not encoding else UNKNOWN_TYPE
        if self.data is not None:
            whole = blake2b(f"{self.name}\n{self.media_type}\n".encode(), digest_size=16)
            whole.update(self.data)
            self.id, self.size = whole.hexdigest(), len(self.data)

    @field_serializer("name")
    def _refuse_to_pass_for_whole(self, name: str, info: SerializationInfo) -> str:
        if info.context is WHOLE:
            raise ValueError("holds a File, whose bytes would be lost; give it as a part of the input")
        return name

    def __eq__(self, other: object) -> bool:
        """A file equals the record of it that has no bytes."""
        if not (isinstance(other, File) and self.placeholder == other.placeholder):
            return False
        return self.data is None or other.data is None or self.data == other.data  # a changed copy keeps the id

    @classmethod
    def from_path(cls, path: str | PathLike[str], media_type: str = "") -> Self:
        with open(path, "rb") as file:
            return cls(name=Path(path).name, media_type=media_type, data=file.read(MAX_FILE_BYTES + 1))

    @classmethod
    def unnamed(cls, media_type: str, base64: str) -> Self:
        """Make a file that came with no name, such as a picture in a `data:` URL."""
        kind, _, subtype = _essence(media_type).partition("/")
        name = f"{'image' if kind == 'image' else 'file'}.{re.sub(r'[^a-z0-9].*', '', subtype)[:16] or 'bin'}"
        return cls.model_validate({"name": name, "media_type": media_type, "data": base64})

    @property
    def placeholder(self) -> str:
        return f"[file {self.name} ({self.media_type}), id {self.id}]"

    @property
    def base64(self) -> str:
        return b64encode(self.data or b"").decode()


def check_amount(files: list[File]) -> None:
    """Refuse more than one message or result may hold."""
    if len(files) > MAX_FILES:
        raise ValueError(f"{len(files):,} files, over the limit of {MAX_FILES}")
    if (size := sum(file.size for file in files)) > MAX_FILE_BYTES:
        raise ValueError(f"{size:,} bytes of files, over the limit of {MAX_FILE_BYTES:,}")


Attachment = Annotated[Image | File, Field(discriminator="type")]
Part = Annotated[Text | Image | File, Field(discriminator="type")]
Content = str | list[Part]


def text_of(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content if isinstance(part, Text))


def files_in(content: str | Sequence[Part] | None) -> list[File]:
    return [] if content is None or isinstance(content, str) else [part for part in content if isinstance(part, File)]


def with_placeholders(content: Content) -> Content:
    """Replace each file with its placeholder, since readers of release 0.1 know only text and images."""
    if isinstance(content, str):
        return content
    return [Text(text=part.placeholder) if isinstance(part, File) else part for part in content]


def with_files(content: Content, files: Sequence[File] | None) -> Content:
    """Undo `with_placeholders`."""
    if isinstance(content, str) or not files:
        return content
    by_placeholder = {file.placeholder: file for file in files}
    return [by_placeholder.get(part.text, part) if isinstance(part, Text) else part for part in content]


@dataclass(slots=True)
class ToolCall:
    """A model's request to run a tool."""

    id: str
    """The provider's id. It may be empty or repeat, so it identifies nothing."""
    name: str
    arguments: dict[str, Any] | str
    """The decoded object, or the model's own text where that was not a JSON object."""


@dataclass(slots=True)
class Native:
    """Parts of a reply, such as signed reasoning, that go back unchanged to the provider that made them."""

    origin: str
    data: Any


@dataclass(slots=True)
class UserMessage:
    content: Content
    role: Literal["user"] = "user"
    is_note: Annotated[bool, Field(exclude_if=not_)] = field(default=False, compare=False)
    """These are runlane's own words to the model, so `on_input` is not asked about them. Release 0.1 drops the mark."""


@dataclass(slots=True)
class AssistantMessage:
    """Followed by exactly one `ToolMessage` for each of its calls, in the same order."""

    text: str
    tool_calls: list[ToolCall] = field(default_factory=list)
    native: Native | None = None
    role: Literal["assistant"] = "assistant"


@dataclass(slots=True)
class ToolMessage:
    call_id: str
    name: str
    content: str
    is_error: bool = False
    role: Literal["tool"] = "tool"
    files: list[Attachment] | None = None
    """What the tool returned beside text. `content` has their placeholders."""


Message = Annotated[UserMessage | AssistantMessage | ToolMessage, Field(discriminator="role")]


def files_among(messages: Iterable[Message]) -> list[File]:
    contents = (one.files if one.role == "tool" else one.content for one in messages if one.role != "assistant")
    return [file for content in contents for file in files_in(content)]


class Usage(LenientModel):
    """The tokens and cost of one or more model calls."""

    input_tokens: int = 0
    """The whole prompt, cached tokens included."""
    output_tokens: int = 0
    """The whole reply, reasoning included."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None
    """US dollars, or None where the price is unknown."""
    estimated: bool = Field(default=False, exclude_if=not_)
    """Set if part of this is a guess, because a reply was stopped before the provider had counted it."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @classmethod
    def total(cls, parts: Iterable["Usage"]) -> "Usage":
        """Add usages up. One unknown cost makes the total cost unknown."""
        prompt = reply = cached = written = reasoning = 0
        cost: float | None = 0.0
        estimated = False
        for part in parts:
            prompt += part.input_tokens
            reply += part.output_tokens
            cached += part.cached_tokens
            written += part.cache_write_tokens
            reasoning += part.reasoning_tokens
            estimated |= part.estimated
            cost = None if cost is None or part.cost is None else cost + part.cost
        return cls(
            input_tokens=prompt,
            output_tokens=reply,
            cached_tokens=cached,
            cache_write_tokens=written,
            reasoning_tokens=reasoning,
            cost=cost,
            estimated=estimated,
        )


Stop = Literal["done", "length", "refusal", "paused"]
"""Why a reply ended: it is whole, it was cut off, it was refused, or the provider wants to be asked again."""
