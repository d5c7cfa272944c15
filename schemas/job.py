"""What a producer asks for."""

import math
import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from datetime import timedelta
from typing import Annotated, Any, Literal, TypedDict

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    PositiveFloat,
    SecretStr,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import to_json

from runlane.schemas.base import FORMAT, MAX_SECRETS_BYTES, TEN_YEARS, Label, Name, StrictModel
from runlane.schemas.messages import Image, Part
from runlane.schemas.text.json_values import check_json

DEFAULT_QUEUE = "default"
CHAT_MESSAGE = "chat_message"
"""The entry of metadata that has a chat page's `id` for a message, and a `digest` of it. It is not about the run."""


def _to_seconds(value: Any) -> Any:
    return value.total_seconds() if isinstance(value, timedelta) else value


def _to_dict(value: Any) -> Any:
    if isinstance(value, BaseModel):
        check_json(value)  # since JSON mode would turn a secret into stars, and infinity into null
        return value.model_dump(mode="json", by_alias=True)
    return value


def _revealed(value: Any) -> Any:
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def _check_size(secrets: dict[str, str]) -> dict[str, str]:
    if len(to_json(secrets)) > MAX_SECRETS_BYTES:
        raise ValueError(f"they are over the limit of {MAX_SECRETS_BYTES:,} bytes")
    return secrets


def _infinity_as(largest: float | None) -> BeforeValidator:
    """`math.inf` means no limit. JSON has no infinity, so it is stored as a value that no run reaches."""
    return BeforeValidator(lambda value: largest if value == math.inf else value)


Seconds = Annotated[float, Field(ge=0, le=TEN_YEARS), BeforeValidator(_to_seconds)]
SomeSeconds = Annotated[float, Field(gt=0, le=TEN_YEARS), BeforeValidator(_to_seconds)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_to_dict), AfterValidator(check_json)]
Count = Annotated[int, Field(gt=0, le=sys.maxsize), _infinity_as(sys.maxsize)]
Characters = Annotated[int, Field(ge=200, le=sys.maxsize), _infinity_as(sys.maxsize)]
Input = Annotated[
    Annotated[str, Field(min_length=1), Tag("text")]
    | Annotated[list[Part], Field(min_length=1, max_length=1000, fail_fast=True), Tag("parts")],
    Discriminator(lambda value: "parts" if isinstance(value, list | tuple) else "text"),
]
Secrets = Annotated[
    dict[Name, Annotated[str, Field(min_length=1), BeforeValidator(_revealed)]],
    Field(max_length=64),
    AfterValidator(_check_size),
]
GivenSecrets = Mapping[str, str | SecretStr]
OnBusy = Literal["queue", "reject", "interrupt", "steer"]


class Limits(StrictModel):
    """Bounds on one run, where `math.inf` means none.

    Those left unset are inherited: a job's from its agent, and an agent's from the defaults.
    """

    steps: Count | None = None
    """Model replies."""
    tokens: Count | None = None
    """Input and output together, sub-agents included."""
    cost: Annotated[PositiveFloat | None, _infinity_as(None)] = None
    """US dollars, sub-agents included."""
    time: Annotated[SomeSeconds | None, _infinity_as(TEN_YEARS)] = None
    """Seconds of work. Waiting in the queue, for a person or for a rate limit does not count."""
    repeats: Count | None = None
    """Turns in a row that only repeat earlier calls and get the same results."""
    result_chars: Characters | None = None
    """The longest tool result that the model sees whole."""
    turn_chars: Characters | None = None
    """The same, for all the results of one turn together."""

    def over(self, defaults: "Limits") -> "Limits":
        """These limits, with the unset ones taken from `defaults`."""
        return defaults.model_copy(update=self.model_dump(exclude_none=True))

    def lowered(self, wanted: "Limits | None") -> "Limits":
        """These limits, tightened wherever `wanted` is stricter."""
        if wanted is None:
            return self
        stricter = {
            name: min(value, getattr(self, name) or value)
            for name, value in wanted.model_dump(exclude_none=True).items()
        }
        return self.model_copy(update=stricter)


DEFAULT_LIMITS = Limits(steps=10, tokens=500_000, time=600, repeats=3, result_chars=50_000, turn_chars=150_000)


class Job(StrictModel):
    """What a producer asks for: an agent and its input. It is the one argument of the arq function `run_agent`."""

    agent: Name
    input: Input
    """The user's message: text, or a list of text, image and file parts."""
    context: JsonObject | None = None
    """Reaches tools as `ctx.context`. The model never sees it."""
    tenant: Label | None = None
    thread: Label | None = None
    """Continues the conversation of this name."""
    on_busy: OnBusy | None = None
    """What to do if the thread has an active run. Unset means `queue`."""
    metadata: JsonObject | None = None
    """Comes back in the result."""
    limits: Limits | None = None
    stream: bool = False
    """Publish the model's text and reasoning as they arrive, in `model.delta` and `model.reasoning` events."""
    traceparent: Annotated[str, Field(pattern=r"^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$")] | None = None
    """A W3C trace context for the run's spans to continue."""
    v: Annotated[int, Field(ge=1, le=FORMAT)] = FORMAT


def _without_unknown_parts(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Read stored data with the model that checks what people write, leaving out what that model does not know."""
    while True:
        try:
            return validate(value)
        except ValidationError as error:
            value = deepcopy(value)
            if not _remove(value, error.errors()[0]["loc"]):
                raise


def _remove(data: Any, place: Sequence[str | int]) -> bool:
    """Delete what an error's location points at. The location also holds the tags of unions, which name nothing."""
    parent, name = None, None
    for step in place:
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and isinstance(step, int)):
            inner = data[step]  # type: ignore[index]
            if isinstance(inner, dict | list) or step == place[-1]:
                parent, name, data = data, step, inner
    if parent is not None:
        del parent[name]  # type: ignore[arg-type]
    return parent is not None


StoredJob = Annotated[Job, WrapValidator(_without_unknown_parts)]
"""A job as it is read back. It was checked when it was submitted, perhaps by another release."""
StoredInput = Annotated[Input, WrapValidator(_without_unknown_parts)]
StoredImage = Annotated[Image, WrapValidator(_without_unknown_parts)]
StoredLimits = Annotated[Limits, WrapValidator(_without_unknown_parts)]


class Submission(Job):
    """A job, with where and when to run it. A stock arq client says these in arq's own way."""

    queue: Name = DEFAULT_QUEUE
    delay: Seconds | None = None
    """Seconds to wait before the run may start."""
    expires: SomeSeconds | None = None
    """The run fails if it has not started this many seconds after it was due."""
    idempotency_key: Label | None = None
    """The same key and job give the same run, for as long as that run is kept."""
    replace: Label | None = None
    """The id of a user's message in `thread`. The input takes its place, and all that came after it is dropped."""
    secrets: Secrets | None = Field(default=None, repr=False)
    """Reach the run and its sub-agents as `ctx.secrets`. They are never recorded, and leave Redis when it ends."""


class SubmitOptions(TypedDict, total=False):
    """`Submission` says what each one means."""

    context: dict[str, Any] | BaseModel | None
    thread: str | None
    on_busy: OnBusy | None
    replace: str | None
    tenant: str | None
    metadata: dict[str, Any] | None
    secrets: GivenSecrets | None
    idempotency_key: str | None
    limits: Limits | dict[str, Any] | None
    stream: bool
    queue: str
    delay: float | timedelta | None
    expires: float | timedelta | None
    traceparent: str | None
