"""How a run stands, and how it ended."""

from operator import not_
from typing import Any, Generic, Literal, TypeVar, get_args

from pydantic import Field

from runlane.schemas.base import FORMAT, LenientModel, Open
from runlane.schemas.messages import Attachment, Usage

T = TypeVar("T")

FinalStatus = Literal["completed", "escalated", "failed", "cancelled"]
Status = Literal["queued", "running", "waiting", FinalStatus]
FINAL_STATUSES: frozenset[str] = frozenset(get_args(FinalStatus))

Reason = Literal["steps", "tokens", "cost", "time", "repeats", "refusal", "expired", "unknown_outcome", "requested"]
EffectKind = Literal["read", "idempotent", "once"]
Outcome = Literal["ok", "error", "unknown", "duplicate", "refused", "skipped"]
"""How a tool call ended.

- `ok`: it ran and returned.
- `error`: it ran and failed, with no side effect.
- `unknown`: it started, and its side effect may or may not have happened.
- `duplicate`: it did not run, because its business key was already done.
- `refused`: it did not run, because it was invalid, not allowed or rejected.
- `skipped`: it got no result, because the run ended or its request expired.
"""
ACTED = ("ok", "unknown")
"""The outcomes of a call that has changed something, or may have."""


class Effect(LenientModel):
    """A call to a tool that is not `read`."""

    call: str
    tool: str
    arguments: dict[str, Any] | str
    effect: Open[EffectKind]
    outcome: Open[Outcome]
    key: str | None = None
    """The business key, where the tool has one."""
    idempotency_key: str | None = None
    fingerprint: str | None = None
    """Equal for calls whose arguments are identical once defaults are filled in."""
    bare_fingerprint: str | None = Field(default=None, exclude_if=not_)
    """The same with defaults left out, where that differs. It still matches when a default has changed."""


class Returned(LenientModel):
    """What a call that ended `ok` gave back. `ToolFinished` says what each field means."""

    content: str
    value: str | None = None
    cut: bool | None = None
    plain: bool | None = None
    files: list[Attachment] | None = None
    state: dict[str, Any] | None = None
    state_removed: list[str] | None = None


class Action(Effect):
    """A side effect that ended `ok` or `unknown`, with all that a run which goes back before it must know.

    Its `key` is only the digest of its business key, whose text goes when its run is deleted.
    """

    run_id: str
    """The run whose journal has its result, or has the sub-agent that made the call."""
    place: int = 0
    """How many messages its turn had by then."""
    returned: Returned | None = None


def keys_taken(effects: list[Effect]) -> list[str]:
    """The digests of the business keys that these calls left done or in doubt."""
    acted = (one for one in effects if one.key is not None and one.outcome in ACTED)
    return [one.idempotency_key for one in acted if one.idempotency_key]


class Result(LenientModel):
    """How a run ended. Every run has exactly one."""

    run_id: str
    agent: str
    tenant: str | None = None
    thread: str | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    parent: str | None = None
    """The run that started this one as a sub-agent."""
    fork_of: str | None = Field(default=None, exclude_if=not_)
    """The run that this one is a fork of. A fork's answer is for staff, and not for the end user."""
    status: Open[FinalStatus]
    reason: Open[Reason] | None = None
    """Why a person must take over. Set only when escalated."""
    blocked: bool = Field(default=False, exclude_if=not_)
    """Middleware stopped the run, and `message` has its words."""
    output: Any = None
    """The answer, as text or as the agent's typed output. None unless completed."""
    message: str = ""
    """Words for the end user."""
    error: str | None = None
    """What went wrong, in words for whoever takes over."""
    public_error: str | None = Field(default=None, exclude_if=not_)
    """Set if `error` quotes an exception, and so may quote the context. Models and the trace feed get this instead."""
    usage: Usage = Field(default_factory=Usage)
    effects: list[Effect] = Field(default_factory=list)
    erased: bool = Field(default=False, exclude_if=not_)
    """Set if the run was erased before this was delivered. Only whose it was, its status and its usage are left."""
    v: int = FORMAT


class TypedResult(Result, Generic[T]):
    """A result whose `output` has been read as a type."""

    output: T | None = None


class RunInfo(LenientModel):
    """A run at a glance. Times are seconds since the epoch, by Redis's clock."""

    id: str
    agent: str
    queue: str
    status: Open[Status]
    tenant: str | None = None
    thread: str | None = None
    parent: str | None = None
    preview: str = ""
    """The start of the input."""
    note: str | None = None
    """Why an unfinished run is not at work, in words."""
    reason: Open[Reason] | None = None
    tokens: int | None = None
    cost: float | None = None
    retried_as: str | None = None
    tool_failed: bool = False
    """One of its own tool calls ended `error` or `unknown`."""
    steers: bool = Field(default=False, exclude_if=not_)
    """It is a steering message that has not been taken yet, and `id` is its ticket."""
    answered: str | None = Field(default=None, exclude_if=not_)
    """If it was looked up by the ticket of a message that became an answer: the id of that question."""
    created_at: float
    started_at: float | None = None
    finished_at: float | None = None


class RunPage(LenientModel):
    """One page of runs, newest first."""

    runs: list[RunInfo]
    cursor: str | None = None
    """Pass this to get older runs. None on the last page."""


class Erased(LenientModel):
    """What one call of `erase` removed."""

    runs: int
    threads: int
    cancelled: int
    """How many of the runs were unfinished."""


class BusinessKey(LenientModel):
    """A business action whose outcome is unknown. It blocks that action until an operator releases it."""

    tool: str
    key: str
    tenant: str | None = None
    run_id: str
    since: float
