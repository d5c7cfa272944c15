"""Keep what middleware has not seen out of the journal, and what it has removed out of Redis.

A run's hash names the kinds of hook that guard it. So a holder with no middleware, such as a client that cancels the
run, also knows what it may not record.
"""

from collections.abc import Container, Sequence

import orjson

from runlane.broker.queue.enqueue import Admission, read_job
from runlane.broker.queue.files import encode_files
from runlane.broker.runs import ops
from runlane.broker.runs.calls import record_result
from runlane.broker.runs.journal import Journal
from runlane.schemas.base import digest
from runlane.schemas.events import InputReceived, ToolFinished
from runlane.schemas.messages import Content, File, Image, files_among, files_in, text_of
from runlane.schemas.requests import Decision
from runlane.schemas.state.calls import Call
from runlane.schemas.state.conversation import WITHHELD
from runlane.schemas.thread import ThreadEntry


def declare_hooks(journal: Journal, kinds: frozenset[str]) -> None:
    """Note that hooks of these kinds guard the run from now on. Version 1 workers, which have none, then leave it."""
    claim = journal.claim
    if not kinds <= claim.hooks:
        claim.hooks, claim.v = claim.hooks | kinds, max(claim.v, 2)
        journal.attach(ops.DeclareHooks(" ".join(sorted(claim.hooks)), claim.v))


def receive_result(journal: Journal, call: Call, result: ToolFinished) -> None:
    """Record the result that a call waited for, or set it aside for `around_tool`."""
    if "around_tool" in journal.claim.hooks:
        journal.unscreened[call.key] = result
    else:
        record_result(journal, call, result)


async def receive_decision(journal: Journal, call: Call, received: InputReceived) -> None:
    """Record a person's decision, or set it aside for `on_input` if it has an end user's words."""
    is_from_staff = call.request and call.request.kind == "approval"
    if "on_input" in journal.claim.hooks and received.content and not is_from_staff:
        journal.unscreened[call.key] = received
        await _blank_answering_job(journal)
    else:
        journal.emit(received)


def record_decision(journal: Journal, received: InputReceived, content: Content) -> None:
    """Record a decision that was set aside, with other words, and put those in the inbox too."""
    del journal.unscreened[received.call]
    images, files = [part for part in content if isinstance(part, Image)], files_in(content)
    screened = received.model_copy(update={"text": text_of(content), "images": images or None, "files": files or None})
    replace_files(journal, received.files or [], files, journal.state.files)
    journal.emit(screened, *([] if screened == received else [_rewriting(journal, received, screened)]))


def withhold(journal: Journal) -> None:
    """Settle what was set aside for hooks that will not see it, because the run is ending."""
    for key, arrived in journal.unscreened.items():
        if isinstance(arrived, ToolFinished):
            record_result(journal, call := journal.state.calls[key], call.withheld(arrived))
        else:
            journal.attach(_rewriting(journal, arrived, Decision(verdict=arrived.verdict, by=arrived.by)))
            replace_files(journal, arrived.files or [], [], journal.state.files)
    journal.unscreened.clear()


def replace_input(journal: Journal, input: Content) -> None:
    """Change the input of the run's stored job, and its preview."""
    claim = journal.claim
    if claim.job and input != claim.job.input:
        replace_files(journal, files_in(claim.job.input), files_in(input))
        claim.job = claim.job.model_copy(update={"input": input})
        admission = Admission.of(claim.job, claim.id, may_answer=False)
        journal.attach(ops.ReplaceInput(admission.payload.decode(), admission.header["preview"]))


def replace_entry(journal: Journal, position: int, entry: ThreadEntry, log: Sequence[ThreadEntry]) -> None:
    """Store an entry of the run's thread again, now that its messages have been screened."""
    entry.screened = True
    stored = entry.as_stored()
    journal.attach(ops.ReplaceEntry(position, entry.run_id, stored.model_dump_json(exclude_none=True)))
    if entry.files != stored.files:
        named = {file.id for one in log for file in files_among([*one.messages, *(one.compacted or ())])}
        replace_files(journal, entry.files or [], stored.files or [], named, of_thread=True)


def replace_files(
    journal: Journal, old: list[File], new: list[File], needed: Container[str] = (), *, of_thread: bool = False
) -> None:
    """Store the files that a hook added, and delete those that it removed unless they are `needed` elsewhere."""
    if old != new:
        dropped = [file.id for file in old if file not in new and file.id not in needed]
        journal.attach(ops.PutFiles(encode_files(file for file in new if file not in old), dropped, of_thread))
        journal.state.has_files = True


def was_rewritten_from(stored: str, decision: Decision) -> bool:
    """Whether a decision in an inbox is what middleware made of `decision`."""
    return bool(orjson.loads(stored).get("original") == _digest_of(decision))


def _rewriting(journal: Journal, original: InputReceived, decision: Decision) -> ops.ReplaceInInbox:
    stored = decision.substance | {"by": decision.by, "metadata": decision.metadata, "original": _digest_of(original)}
    return ops.ReplaceInInbox(journal.claim.id, f"got:{original.id}", orjson.dumps(stored).decode())


def _digest_of(decision: Decision) -> str:
    return digest(orjson.dumps(decision.substance, option=orjson.OPT_SORT_KEYS))


async def _blank_answering_job(journal: Journal) -> None:
    """A message that answers a question is also kept whole, in the family's first run, for its context alone."""
    claim, broker = journal.claim, journal.writer.broker
    root = claim.lineage[0] if claim.lineage else claim.id
    keys = await broker.keyspace()
    payload = await broker.call("HGET", keys.INBOX + root, "job")
    if (job := read_job(payload)) and job.input != WITHHELD:
        stored = orjson.dumps({"a": [orjson.Fragment(job.model_copy(update={"input": WITHHELD}).model_dump_json())]})
        journal.attach(ops.ReplaceInInbox(root, "job", stored.decode(), payload.decode()))
