"""Turn jobs into runs."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Required, TypedDict

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import PydanticSerializationError

from runlane.broker.connection.client import Broker
from runlane.broker.connection.scripts import Reply, Script, milliseconds
from runlane.broker.errors import RedisError
from runlane.broker.keys import digest_within, thread_key
from runlane.broker.queue.files import check_given, encode_files
from runlane.broker.queue.secrets import encode_secrets
from runlane.schemas.base import MAX_JOB_BYTES, LenientModel, digest
from runlane.schemas.errors import (
    ConflictError,
    InvalidJobError,
    KeyReusedError,
    OverBudgetError,
    OverloadedError,
    RunlaneError,
)
from runlane.schemas.job import CHAT_MESSAGE, Job, StoredJob, Submission
from runlane.schemas.messages import Image, files_in, text_of
from runlane.schemas.requests import Decision, RequestKind
from runlane.schemas.result import Action, FinalStatus, Reason
from runlane.schemas.state.thread_log import PREVIEW_CHARS
from runlane.schemas.thread import said_mark

_SUBMIT = Script("queue/submit")
_INTERRUPT = Script("queue/interrupt")
_BATCH_JOBS = 100
_BATCH_BYTES = 2 * 1024 * 1024


class ArqJob(BaseModel):
    """What arq's JSON serializer writes for `enqueue_job("run_agent", job)`."""

    model_config = ConfigDict(defer_build=True)

    f: Literal["run_agent"]
    a: tuple[Job]


class _StoredArqJob(LenientModel):
    a: tuple[StoredJob]


def read_job(payload: bytes | None) -> Job | None:
    """Read the job of a run that was accepted. None if its key has been deleted or overwritten since."""
    try:
        return _StoredArqJob.model_validate_json(payload or b"").a[0]
    except ValueError:
        return None


class ForcedEnding(TypedDict, total=False):
    """An `Ending` as it is stored on a run. Workers of release 0.1 refuse any other field."""

    status: Required[FinalStatus]
    reason: Reason
    error: str
    message: str


class Header(TypedDict, total=False):
    """What the scripts need to know of a job, so that they never parse it. See `runs/hash.lua` for its fields."""

    id: Required[str]
    v: int
    queue: str
    agent: str
    tenant: str
    preview: str
    digest: str
    """Of a job with an idempotency key, to tell a repeat from a different job."""
    delay: int
    expires: int
    stock: bool
    forced_ending: ForcedEnding
    """For a job that is malformed."""

    thread: str
    thread_key: str
    on_busy: str
    answer: str
    """The input as a decision, should the thread be waiting on a question."""
    has_context: bool

    parent: str
    lineage: str
    doubts: str
    context_of: str

    retry_of: str
    prefix: list[str]
    """The events that a retry or a fork starts with."""
    origin: str
    """Names the list of forks that it joins."""
    last_fork: tuple[str, str]
    """Names a list of forks, and what must still be last in it."""
    thread_length: int
    """For a run outside the thread that it comes from: how many of that thread's entries Redis had."""
    rival: str
    """The id of a retry that must not have begun."""
    rewind: str
    """A `Rewind`, as JSON."""

    secrets: str
    """As JSON."""
    files: dict[str, str]
    """By id. The payload only names them."""


class Rewind(LenientModel):
    """How a new run goes back. `RunStarted` records it, and says what each field means."""

    replace: str | None = None
    dropped: list[Action] | None = None
    asks: RequestKind | None = None


@dataclass(slots=True)
class Admission:
    """A job, ready to be handed to a script."""

    header: Header
    payload: bytes
    is_repeat: bool = False
    """Set by `admit`, if Redis had the job's idempotency key already."""

    @classmethod
    def of(cls, job: Job, run_id: str, *, may_answer: bool = True) -> "Admission":
        """`may_answer` lets the job be the answer to a question that its thread has open."""
        text = text_of(job.input)
        header: Header = {"id": run_id, "agent": job.agent, "preview": text[:PREVIEW_CHARS]}
        # Readers of release 0.1 refuse a job that says `steer`, so only the header does.
        payload = _encode(job.model_copy(update={"on_busy": None}) if job.on_busy == "steer" else job)
        if files := files_in(job.input):
            header |= {"v": 2, "files": encode_files(files)}
        if job.tenant:
            header["tenant"] = job.tenant
        if job.thread:
            header |= {"thread": job.thread, "thread_key": thread_key(job.tenant, job.thread)}
            if job.on_busy:
                header["on_busy"] = job.on_busy
            if may_answer:
                images = [part for part in job.input if isinstance(part, Image)] if text is not job.input else []
                answer = Decision(verdict="answered", text=text, images=images or None, files=files or None)
                if job.metadata and CHAT_MESSAGE in job.metadata:
                    answer.metadata = {CHAT_MESSAGE: job.metadata[CHAT_MESSAGE]}
                header |= {"answer": answer.model_dump_json(exclude_none=True), "has_context": job.context is not None}
        return cls(header, payload)

    @property
    def size(self) -> int:
        files = self.header.get("files")
        return len(self.payload) + (sum(map(len, files.values())) if files else 0)

    def give_secrets(self, secrets: dict[str, str] | None) -> None:
        if secrets:  # a version 1 worker would run it without them, and leave them in Redis
            self.header |= {"v": 2, "secrets": encode_secrets(secrets)}

    def go_back(self, rewind: Rewind) -> None:
        self.header |= {"v": 2, "rewind": rewind.model_dump_json(exclude_none=True)}

    @classmethod
    def submitted(cls, job: Submission, namespace: str, *, may_answer: bool = True) -> "Admission":
        if files := files_in(job.input):
            check_given(files)
        key = job.idempotency_key
        run_id = digest_within(namespace, "run", job.tenant, key) if key else secrets.token_hex(16)
        admission = cls._replacing(job, run_id) if job.replace else cls.of(job, run_id, may_answer=may_answer)
        header = admission.header
        header["queue"] = job.queue
        if job.delay:
            header["delay"] = milliseconds(job.delay)
        if job.expires:
            header["expires"] = milliseconds(job.expires)
        if key:
            header["digest"] = _digest(job)
        admission.give_secrets(job.secrets)
        return admission

    @classmethod
    def _replacing(cls, job: Submission, run_id: str) -> "Admission":
        """It never waits for its thread, since it would then drop turns that its sender had not seen."""
        if not job.thread or job.delay:
            raise InvalidJobError("A job that replaces a message needs a thread, and cannot have a delay.")
        on_busy = "interrupt" if job.on_busy == "interrupt" else "reject"
        admission = cls.of(job.model_copy(update={"on_busy": on_busy}), run_id, may_answer=False)
        admission.go_back(Rewind(replace=job.replace))
        return admission


_SUBMISSION_ONLY = Submission.model_fields.keys() - Job.model_fields.keys()


def _digest(job: Submission) -> str:
    """A chat's message is known by what the page sent, since the app may add something else to each request."""
    content = job.model_dump(mode="json", exclude={"traceparent", *_SUBMISSION_ONLY}, exclude_defaults=True)
    if page_digest := said_mark(job.metadata).page_digest:
        content |= {"context": None, "metadata": page_digest}
    content |= {"replace": job.replace} if job.replace else {}
    return digest(json.dumps(content, sort_keys=True))


def _encode(job: Job) -> bytes:
    try:
        data = job.__pydantic_serializer__.to_json(job, exclude=_SUBMISSION_ONLY, exclude_none=True)
    except PydanticSerializationError as error:
        raise InvalidJobError(f"The job cannot be written as JSON: {error}") from None
    payload = b'{"t":null,"f":"run_agent","a":[%b],"k":{},"et":%d}' % (data, time.time() * 1000)
    if len(payload) > MAX_JOB_BYTES:
        raise InvalidJobError(too_large(len(payload)))
    return payload


def too_large(size: int) -> str:
    return f"The job is {size:,} bytes, over the limit of {MAX_JOB_BYTES:,}."


@dataclass(slots=True)
class _Outcome:
    outcome: Literal[
        "accepted",
        "mismatch",
        "busy",
        "other_agent",
        "backlog",
        "thread_full",
        "memory",
        "over_budget",
        "forked",
        "going_back",
    ]
    detail: str
    """The run that the outcome is about, or the limit that was reached."""
    is_repeat: bool = False


class _Submitted(Reply):
    outcomes: Sequence[_Outcome] = ()
    interrupted: dict[str, bool] = Field(default_factory=dict)
    """The keys of threads that may have more interrupted runs than one script marks."""


async def admit(
    broker: Broker, admissions: Sequence[Admission], intake: str | None = None, receipt: str | None = None
) -> list[str | RunlaneError]:
    """Give each job's run id, or the error that says why it has none. Safe to repeat."""
    headers, files = [admission.header for admission in admissions], dict[str, str]()
    for place, header in enumerate(headers):
        if "files" in header:
            files |= header["files"]
            headers[place] = {**header, "files": dict.fromkeys(header["files"], "")}
    reply = await _SUBMIT(
        broker,
        *(admission.payload for admission in admissions),
        *map(str.encode, files.values()),
        jobs=headers,
        detached=list(files) or None,
        bytes=sum(admission.size for admission in admissions),
        intake=intake,
        receipt=receipt,
    )
    submitted = _Submitted.model_validate_json(reply)
    for one, admission in zip(submitted.outcomes, admissions, strict=True):
        admission.is_repeat = one.is_repeat
    with suppress(RedisError):  # the jobs are in, and workers mark what is left
        for key in submitted.interrupted:
            await _INTERRUPT.until_done(broker, thread_key=key)
    return [
        one.detail if one.outcome == "accepted" else _refusal(one.outcome, one.detail, admission.header)
        for one, admission in zip(submitted.outcomes, admissions, strict=True)
    ]


def in_batches(admissions: Sequence[Admission]) -> Iterator[list[Admission]]:
    """Keep each script call short, since Redis does nothing else meanwhile."""
    batch: list[Admission] = []
    size = 0
    for admission in admissions:
        batch.append(admission)
        size += admission.size
        if len(batch) == _BATCH_JOBS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def still_active(run_id: str) -> str:
    return (
        f"The thread has an active run, {run_id}, so no message can be replaced. "
        'Wait for it to end, or send on_busy="interrupt".'
    )


def _refusal(outcome: str, detail: str, header: Header) -> RunlaneError:
    if outcome == "mismatch":
        error = KeyReusedError(f"This idempotency key was used for a different job, which became run {detail}.")
        error.run_id = detail
        return error
    if outcome == "busy" and "rewind" in header:
        return ConflictError(still_active(detail))
    if outcome == "busy":
        return ConflictError(f'The thread has an active run, {detail}, and on_busy is "reject".')
    if outcome == "other_agent":
        return ConflictError(
            f"The thread's active run, {detail}, is waiting for the answer to another agent's question. "
            "Send the answer to that agent, or cancel the run."
        )
    if outcome == "forked":
        return ConflictError("Another fork, retry or turn of the thread came or went at the same moment. Try again.")
    if outcome == "going_back":
        return ConflictError(f"The thread's replacement or retry {detail} has not ended. Wait for it, or cancel it.")
    if outcome == "over_budget":
        return OverBudgetError(f"The tenant has reached its {detail} spend cap, so new runs are refused.")
    if outcome == "thread_full":
        return OverloadedError(f"The thread is at its limit of {int(detail):,} unfinished runs. Try again later.")
    if outcome == "backlog":
        return OverloadedError(
            f"The queue {header['queue']} is at its limit of {int(detail):,} ready runs. Try again later."
        )
    return OverloadedError("Redis is near its maxmemory, so new runs are refused. Try again later.")
