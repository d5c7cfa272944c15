"""What a run asks of a person, and what the person replies."""

from operator import not_
from typing import Any, Literal

from pydantic import Field

from runlane.schemas.base import LenientModel, Open
from runlane.schemas.job import JsonObject, StoredImage
from runlane.schemas.messages import Content, File, Text
from runlane.schemas.result import Outcome

RequestKind = Literal["approval", "confirmation", "question"]
"""Staff give approvals. The end user gives confirmations and answers questions."""

Verdict = Literal["approved", "confirmed", "answered", "rejected", "expired"]


class EarlierCall(LenientModel):
    """A side effect in a part of the conversation that was replaced, or left out of a fork."""

    tool: str
    arguments: dict[str, Any] | str
    outcome: Open[Literal["ok", "unknown"]]


class Background(LenientModel):
    """Who a request is for, and why it was made. Long values are cut, and the run's context is never here."""

    thread: str | None = None
    metadata: dict[str, Any] | None = None
    message: str = ""
    """The input that the run was submitted with. For a sub-agent, these three are those of its first ancestor."""
    explanation: str | None = None
    """What the model said as it made the call."""


class RefusedEdit(LenientModel):
    """An approver's edit that the tool refused, so that the call has been put to staff again."""

    request: str
    by: str | None = None
    arguments: dict[str, Any]
    reason: str


class InputRequest(LenientModel):
    """What a run asks of a person: an approval, a confirmation or an answer."""

    id: str
    run_id: str
    """The run that waits, which may be a sub-agent of the run that lists this request."""
    tenant: str | None = None
    agent: str
    kind: Open[RequestKind]
    tool: str
    arguments: dict[str, Any]
    """For a question, `{"question": ...}`."""
    earlier: list[EarlierCall] | None = Field(default=None, exclude_if=not_)
    """Calls to the same tool that this one may repeat in other words. Whoever decides must be shown them."""
    at: float
    expires_at: float
    background: Background | None = None
    """None in the stream of requests, and so in webhooks."""
    refused_edit: RefusedEdit | None = None


class RequestInfo(InputRequest):
    """A request as it stands now."""

    status: Open[Literal["open", "withdrawn", Verdict]]
    """`withdrawn` means that its run was ended first."""
    by: str | None = None
    edits: dict[str, Any] | None = None
    outcome: Open[Literal["started", "asked_again", Outcome]] | None = None
    """What has become of an approved or confirmed call, once a worker has taken it up."""
    problem: str | None = None
    """Why that call did not run, if it was refused or skipped, or its edits were refused."""
    next_request: str | None = None
    """With `asked_again`: the request that the call went on to."""


class RequestPage(LenientModel):
    """One page of open requests."""

    requests: list[InputRequest]
    total: int
    """How many open requests match, on all pages."""
    total_is_exact: bool = True
    """False if a search stopped counting, since so many match. There may then be more than `total`."""


class Decision(LenientModel):
    verdict: Open[Verdict]
    by: str | None = None
    arguments: JsonObject | None = None
    """The approver's edits, laid over the request's arguments."""
    text: str | None = None
    """The answer, or the reason for a rejection."""
    images: list[StoredImage] | None = None
    """Sent along with an answer."""
    files: list[File] | None = None
    """The same."""
    metadata: JsonObject | None = None
    """If a chat page sent the answer as a message: the entry that names that message."""

    @property
    def substance(self) -> dict[str, Any]:
        """What was decided, whoever sent it and however. It tells a repeat from another decision."""
        return self.model_dump(
            mode="json", include=Decision.model_fields.keys() - {"by", "metadata"}, exclude_none=True
        )

    @property
    def content(self) -> Content:
        """What the person wrote, as a message."""
        if not (self.images or self.files):
            return self.text or ""
        return [*([Text(text=self.text)] if self.text else []), *(self.images or ()), *(self.files or ())]


def request_id(run_id: str, call: str, number: int) -> str:
    """`number` counts the call's requests, so that a late reply to one cannot decide the next."""
    return f"{run_id}.{call}-{number}"


def run_of_request(request_id: str) -> str:
    return request_id.rpartition(".")[0]
