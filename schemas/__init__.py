"""The wire contract: jobs, events, results and limits. No I/O."""

from runlane.schemas.errors import (
    ArchiveError,
    ArchiveUnavailableError,
    ConflictError,
    DefinitionError,
    InvalidJobError,
    InvalidQueryError,
    KeyReusedError,
    NotFoundError,
    OverBudgetError,
    OverloadedError,
    RunlaneError,
)
from runlane.schemas.events import Event, parse_event, streamed_text
from runlane.schemas.job import Job, Limits, Submission
from runlane.schemas.messages import File, Image, Text, ToolCall, Usage
from runlane.schemas.rates import Rate
from runlane.schemas.requests import InputRequest, RequestInfo, RequestPage
from runlane.schemas.result import BusinessKey, Effect, Erased, Result, RunInfo, RunPage, Status
from runlane.schemas.thread import Thread, ThreadInfo, ThreadMessage, ThreadPage, ThreadTurn
from runlane.schemas.usage import UsageRow

__all__ = [
    "ArchiveError",
    "ArchiveUnavailableError",
    "BusinessKey",
    "ConflictError",
    "DefinitionError",
    "Effect",
    "Erased",
    "Event",
    "File",
    "Image",
    "InputRequest",
    "InvalidJobError",
    "InvalidQueryError",
    "Job",
    "KeyReusedError",
    "Limits",
    "NotFoundError",
    "OverBudgetError",
    "OverloadedError",
    "Rate",
    "RequestInfo",
    "RequestPage",
    "Result",
    "RunInfo",
    "RunPage",
    "RunlaneError",
    "Status",
    "Submission",
    "Text",
    "Thread",
    "ThreadInfo",
    "ThreadMessage",
    "ThreadPage",
    "ThreadTurn",
    "ToolCall",
    "Usage",
    "UsageRow",
    "parse_event",
    "streamed_text",
]
