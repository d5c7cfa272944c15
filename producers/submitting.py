"""Check what a caller submits, and hand it to Redis together with the jobs of other callers."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from runlane.broker.connection.batching import Batcher
from runlane.broker.errors import UnconfirmedError
from runlane.broker.queue.enqueue import Admission, admit, in_batches
from runlane.broker.runs.history import History
from runlane.broker.runs.replication import MAY_EXIST, Replicas, unconfirmed
from runlane.broker.runs.rewinding import replacing
from runlane.producers.run import Run
from runlane.schemas.base import explain
from runlane.schemas.errors import InvalidJobError, OverloadedError, RunlaneError
from runlane.schemas.job import Job, Submission
from runlane.schemas.messages import File, Image, Text
from runlane.schemas.text.json_values import check_json

Outcome = str | RunlaneError
"""A job's run id, or the error that says why it has none."""

_MOST_SHARED = 25
"""Few enough that Redis works on one batch while the next is being made."""
_LARGEST_SHARED = 64 * 1024


def prepare(namespace: str, job: Job | Mapping[str, Any], label: str = "The job") -> Admission:
    return Admission.submitted(_checked(job, label), namespace)


def is_replacement(job: Job | Mapping[str, Any]) -> bool:
    return bool(job.get("replace") if isinstance(job, Mapping) else getattr(job, "replace", None))


async def prepare_replacement(history: History, job: Job | Mapping[str, Any], label: str = "The job") -> Admission:
    """As `prepare`, for a job that has to be checked against its thread."""
    submission = await replacing.with_thread_files(history, _checked(job, label))
    admission = Admission.submitted(submission, history.broker.namespace)
    await replacing.check(history, admission, submission.replace or "")
    return admission


def _checked(job: Job | Mapping[str, Any], label: str) -> Submission:
    try:
        return job if isinstance(job, Submission) else Submission.model_validate(_with_text_input(job, label))
    except ValidationError as error:
        raise InvalidJobError(f"{label} is malformed: {explain(error)}") from None


def _with_text_input(job: Job | Mapping[str, Any], label: str) -> dict[str, Any]:
    """A typed input travels as text, so that the job is one that every release can read."""
    fields = dict(job)
    given = fields.get("input")
    if (isinstance(given, BaseModel) or is_dataclass(given)) and not isinstance(given, Text | Image | File):
        try:
            fields["input"] = to_json(check_json(given), by_alias=True, round_trip=True).decode()
        except ValueError as error:
            raise InvalidJobError(f"{label} is malformed: its input cannot be stored: {error}") from None
    return fields


async def send(replicas: Replicas, admissions: Sequence[Admission]) -> list[Outcome]:
    """Admit jobs, and wait for Redis's replicas to have them. A small job that comes alone joins other callers'."""
    if len(admissions) > 1 or admissions[0].size > _LARGEST_SHARED:
        return await replicas.acknowledge(_admitting(replicas, admissions), MAY_EXIST, _run_ids)
    outcome = await _SHARED.ask(replicas, admissions[0])
    if isinstance(outcome, UnconfirmedError):
        raise outcome
    return [outcome]


async def send_many(
    replicas: Replicas, admissions: Sequence[Admission], handle: Callable[[Admission, str], Run]
) -> list[Run]:
    """Admit jobs in batches, until a queue or Redis is full. An error's `accepted` says which were queued."""
    runs: list[Run | None] = []
    refusals: list[RunlaneError] = []
    for batch in in_batches(admissions):
        try:
            outcomes = await send(replicas, batch)
        except UnconfirmedError as error:
            refusals = [error]
            break
        for admission, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, RunlaneError):
                refusals.append(outcome)
                runs.append(None)
            else:
                runs.append(handle(admission, outcome))
        if any(isinstance(refusal, OverloadedError) for refusal in refusals):
            break
    if refusals:
        refusals[0].accepted = runs + [None] * (len(admissions) - len(runs))
        raise refusals[0]
    return [run for run in runs if run]


async def _admit_shared(replicas: Replicas, admissions: Sequence[Admission]) -> list[Outcome]:
    """Tell each caller of its own run alone."""
    outcomes, cause = await replicas.replicate(_admitting(replicas, admissions), _run_ids)
    return [unconfirmed(cause, MAY_EXIST, [one]) if cause and isinstance(one, str) else one for one in outcomes]


def _admitting(replicas: Replicas, admissions: Sequence[Admission]) -> Callable[[str | None], Awaitable[list[Outcome]]]:
    return lambda receipt: admit(replicas.server.broker, admissions, receipt=receipt)


def _run_ids(outcomes: Sequence[Outcome]) -> list[str]:
    return [one for one in outcomes if isinstance(one, str)]


_SHARED = Batcher(_admit_shared, _MOST_SHARED)
