"""Go back to one of a thread's messages: check that a job may, and gather what it leaves behind."""

from collections.abc import Sequence

from runlane.broker.keys import thread_key
from runlane.broker.queue.claims import Claim
from runlane.broker.queue.enqueue import Admission, still_active
from runlane.broker.queue.files import check_given
from runlane.broker.runs.history import History
from runlane.broker.runs.queries import read_unfinished
from runlane.broker.runs.rewinding import actions, forks
from runlane.schemas.errors import ConflictError, InvalidJobError, NotFoundError, RunlaneError
from runlane.schemas.job import Submission
from runlane.schemas.messages import File, files_in, with_files, with_placeholders
from runlane.schemas.result import Action
from runlane.schemas.state.actions import distinct, not_among
from runlane.schemas.thread import ThreadEntry, find_message, place_of, without_replaced


async def with_thread_files(history: History, job: Submission) -> Submission:
    """Fetch the bytes of files that a job only names, so that a thread's message can be sent as it was read."""
    if not (job.thread and (files := files_in(job.input))):
        return job
    key, whole = thread_key(job.tenant, job.thread), list[File]()
    for file in files:
        whole.append(file if file.data is not None else await history.thread_file(key, file.id) or file)
        check_given(whole)  # at each one, so that no more is read than a message may have
    return job.model_copy(update={"input": with_files(with_placeholders(job.input), whole)})


async def check(history: History, admission: Admission, message_id: str) -> None:
    """Raise if the message is not one that the job can replace, unless the job has been admitted before."""
    if problem := await _problem(history, admission, message_id):
        keys = await history.broker.keyspace()
        if not await history.broker.call("EXISTS", keys.RUN + admission.header["id"]):
            raise problem


async def _problem(history: History, admission: Admission, message_id: str) -> RunlaneError | None:
    header = admission.header
    unfinished = await read_unfinished(history.broker, header["thread_key"])  # first, so that no run is missed
    if unfinished and header["on_busy"] != "interrupt":
        return ConflictError(still_active(unfinished[0]))
    shown = without_replaced(await history.thread_log(header["thread_key"]))
    role: str | None = None
    if found := find_message(shown, message_id):
        role = shown[found[0]].messages[found[1]].role
    elif (named := place_of(message_id)) and named[0] in unfinished:
        role = await _role_so_far(history, header.get("tenant"), *named)
    if role is None:
        return NotFoundError(_missing(message_id))
    if role != "user":
        return InvalidJobError(f"Only a user's message can be replaced. The role of {message_id!r} is {role}.")
    return None


async def _role_so_far(history: History, tenant: str | None, run_id: str, place: int) -> str | None:
    if place == 0:
        return "user"
    messages = actions.fold(await history.journal(run_id, tenant)).conversation.added
    return messages[place].role if place < len(messages) else None


async def go_back(history: History, claim: Claim, log: Sequence[ThreadEntry], message_id: str) -> list[Action]:
    """Stop the thread's unfinished fork, and return the side effects after a message, in the thread and its forks.

    The fork gives way, since it may wait on staff for days. No other is admitted until `claim` has ended.
    The message may have been replaced since the job was checked. The job then replaces what took its place.
    """
    if not (found := find_message(log, message_id)):
        raise NotFoundError(_missing(message_id))
    assert claim.thread_key
    key, tenant, (position, place) = claim.thread_key, claim.tenant, found
    await forks.stop(history.broker, key, f"The run {claim.id} replaced a message of its thread.")
    dropped = await actions.of_entries(history, tenant, log[position:], kept=place)
    in_forks = await forks.actions_of(history, tenant, await forks.every(history, tenant, key))
    shown = actions.recorded_in(without_replaced(log, message_id))
    return distinct([*dropped, *not_among(in_forks, shown)])


def _missing(message_id: str) -> str:
    return f"The thread has no message {message_id!r} for this tenant. It may have been replaced already."
