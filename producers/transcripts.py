"""Read a history that is to be imported, in runlane's form or that of OpenAI's Chat Completions."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    AliasPath,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import from_json, to_json

from runlane.schemas.base import MAX_JOB_BYTES, explain
from runlane.schemas.errors import InvalidJobError
from runlane.schemas.job import Input
from runlane.schemas.messages import (
    AssistantMessage,
    Attachment,
    File,
    Message,
    ToolCall,
    ToolMessage,
    UserMessage,
    check_amount,
    files_among,
)
from runlane.schemas.text.json_values import check_json

MAX_MESSAGES = 10_000

Timed = tuple[Message, float | None]
"""A message, and its time if that was given."""


def _in_our_parts(content: Any) -> Any:
    return [_in_our_part(part) for part in content] if isinstance(content, list) else content


def _in_our_part(part: Any) -> Any:
    match part:
        case {"type": "image_url", "image_url": {"url": url} | str(url)}:
            return {"type": "image", "url": url}
        case {"type": "file", "file": {"file_data": str(data), **rest}}:
            media_type, _, data = data.removeprefix("data:").rpartition(";base64,")
            return {"type": "file", "name": rest.get("filename") or "file", "media_type": media_type, "data": data}
        case {"type": "text", "text": text}:
            return {"type": "text", "text": text}
    return part


def _joined(content: Any) -> Any:
    """Where only text can stand, OpenAI's form also takes a list of parts."""
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text", part.get("refusal")) for part in content]
        with suppress(TypeError):
            return "\n".join(texts)
    return content


def _decoded(arguments: Any) -> Any:
    """Text that is not a JSON object stays text, as it does when a model writes it."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            if isinstance(value := check_json(from_json(arguments or "{}")), dict):
                return value
    return check_json(arguments)


_Text = Annotated[str, BeforeValidator(_joined)]


class _Given(BaseModel):
    """Providers and their libraries add many fields that are of no use here, so unknown ones are passed over."""

    model_config = ConfigDict(from_attributes=True, defer_build=True)


class _Call(_Given):
    id: str
    name: str = Field(min_length=1, validation_alias=AliasChoices("name", AliasPath("function", "name")))
    arguments: Annotated[dict[str, JsonValue] | str, BeforeValidator(_decoded)] = Field(
        validation_alias=AliasChoices("arguments", AliasPath("function", "arguments"))
    )


class _Said(_Given):
    at: Annotated[AwareDatetime, Field(gt=datetime.fromtimestamp(0, UTC))] | None = None


class _User(_Said):
    role: Literal["user"]
    content: Annotated[Input, BeforeValidator(_in_our_parts)]
    is_note: bool | None = None


class _Assistant(_Said):
    role: Literal["assistant"]
    text: _Text | None = None
    content: _Text | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = Field(default=None, fail_fast=True)
    function_call: Any = None


class _Tool(_Said):
    role: Literal["tool"]
    call_id: str = Field(validation_alias=AliasChoices("tool_call_id", "call_id"))
    content: _Text
    is_error: bool = False
    files: list[Attachment] | None = None


class _Instructions(_Given):
    role: Literal["system", "developer"]


_MESSAGE = TypeAdapter[_User | _Assistant | _Tool | _Instructions](
    Annotated[_User | _Assistant | _Tool | _Instructions, Field(discriminator="role")],
    config=ConfigDict(defer_build=True),
)


def read_history(messages: Sequence[Any]) -> list[Timed]:
    """Check a whole history, and put each reply's results in the order of its calls.

    Instructions and runlane's notes are left out, since they would read as the user's words.
    """
    if not isinstance(messages, list | tuple):
        raise _refusal("it must be a list of messages")
    if len(messages) > MAX_MESSAGES:
        raise _refusal(f"it has {len(messages):,} messages, over the limit of {MAX_MESSAGES:,}")
    reader = _Reader()
    for position, message in enumerate(messages):
        with _naming(f"messages[{position}]"):
            reader.add(position, _MESSAGE.validate_python(_as_mapping(message)))
    with _naming("at its end"):
        reader.require_results()
    if not reader.history:
        raise _refusal("it has no message from a user or an assistant")
    return reader.history


class _Reader:
    def __init__(self) -> None:
        self.history: list[Timed] = []
        self._unanswered: dict[str, deque[tuple[int, str]]] = defaultdict(deque)
        """By a call's id, which may repeat: where in `history` its result belongs, and its tool."""
        self._asked_at = 0
        self._bytes = 0
        self._files: dict[str, File] = {}

    def add(self, position: int, given: _User | _Assistant | _Tool | _Instructions) -> None:
        if isinstance(given, _Instructions) or (isinstance(given, _User) and given.is_note):
            return
        at = given.at.timestamp() if given.at else None
        if isinstance(given, _Tool):
            if not (waiting := self._unanswered.get(given.call_id)):
                raise ValueError(f"no call with the id {given.call_id[:64]!r} awaits a result here")
            place, tool = waiting.popleft()
            result = ToolMessage(given.call_id, tool, given.content, given.is_error, files=given.files)
            self.history[place] = (self._measured(result), at)
            return
        self.require_results()
        message = UserMessage(given.content) if isinstance(given, _User) else _reply(given)
        self.history.append((self._measured(message), at))
        self._asked_at = position
        for call in message.tool_calls if isinstance(message, AssistantMessage) else ():
            self._unanswered[call.id].append((len(self.history), call.name))
            self.history.append((ToolMessage(call.id, call.name, ""), at))

    def require_results(self) -> None:
        for call_id, waiting in self._unanswered.items():
            if waiting:
                raise ValueError(f"the call {call_id[:64]!r} in messages[{self._asked_at}] has had no result")
        self._unanswered.clear()

    def _measured(self, message: Message) -> Message:
        self._bytes += len(to_json(message))
        if self._bytes > MAX_JOB_BYTES:
            raise ValueError(f"by here the history is over the limit of {MAX_JOB_BYTES:,} bytes")
        for file in files_among([message]):
            if file.data is None:
                raise ValueError(f"the file {file.name!r} has no data")
            self._files[file.id] = file
            check_amount([*self._files.values()])
        return message


def _reply(given: _Assistant) -> AssistantMessage:
    if given.function_call:
        raise ValueError("function_call is not read; give it as tool_calls")
    if not given.tool_calls and given.text is given.content is given.refusal is None:
        raise ValueError("an assistant's message needs text or tool_calls")
    calls = [ToolCall(call.id, call.name, call.arguments) for call in given.tool_calls or ()]
    return AssistantMessage(given.text or given.content or given.refusal or "", calls)


def _as_mapping(message: Any) -> Any:
    if isinstance(message, BaseModel):
        return message.model_dump()
    if is_dataclass(message):
        return {field.name: getattr(message, field.name) for field in fields(message)}
    return message


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _refusal(f"{place}: {explain(error) if isinstance(error, ValidationError) else error}") from None


def _refusal(problem: str) -> InvalidJobError:
    return InvalidJobError(f"The history was refused, and nothing was imported: {problem}.")
