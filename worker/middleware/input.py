"""Pass what users write through `on_input`, before it is journaled or a model sees it."""

import re
from collections.abc import Iterable
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from runlane.broker.queue.files import check_given
from runlane.broker.runs import screening
from runlane.broker.runs.lifecycle import Past
from runlane.broker.runs.queries import read_thread_log
from runlane.schemas.errors import InvalidJobError
from runlane.schemas.events import InputReceived, InputScreened, Screening
from runlane.schemas.job import Input
from runlane.schemas.messages import (
    Content,
    Message,
    ToolMessage,
    UserMessage,
    files_among,
    files_in,
    text_of,
    with_files,
    with_placeholders,
)
from runlane.schemas.state.calls import REJECTED
from runlane.schemas.state.conversation import EDITED, WITHHELD
from runlane.schemas.state.ending import failed
from runlane.schemas.state.memory import recollect
from runlane.schemas.text.json_values import dump_as_given
from runlane.schemas.thread import Mark, ThreadEntry
from runlane.worker.middleware.base import Hook, input_types
from runlane.worker.middleware.calling import Misuse, apply
from runlane.worker.run.active import ActiveRun
from runlane.worker.run.exits import Decline, End, Exit, Park
from runlane.worker.run.parts import SecretInAddress, addresses_in, recordable_content

_INPUT: TypeAdapter[Content] = TypeAdapter(Input)
_BEFORE_REASON = re.compile(f"(?:{re.escape(EDITED)}.*\n)?Error: The user {re.escape(REJECTED)} Reason: ")


class Opening:
    """Screens the messages that a run starts from, before the event with which its worker takes it up."""

    def __init__(self, run: ActiveRun, past: Past) -> None:
        self._run = run
        self._past = past
        self._input = run.job.input
        self._outcome: Screening | None = None

    async def screen(self) -> Exit | None:
        """Return the exit that the run must take, if any."""
        run, state = self._run, self._run.state
        if state.screening == "withheld":  # its worker died before it could end it
            return End(failed("Its input did not pass the middleware."))
        # A workflow's steps are known by their arguments, so its input must not change once it has some.
        is_due = not (state.screening or any(call.is_step for call in state.calls.values()))
        try:
            await run.become(run.definition)
            if is_due:
                self._input, self._outcome = await _screened(run, run.job.input), "passed"
            elif (task := state.conversation.task) and task.content != run.job.input:  # as in a retry
                await run.load(files_in(task.content))  # it is about to become the job's input, and so `ctx.files`
            if not run.journal.claim.forced_ending:
                await self._screen_thread()
                state.has_unscreened_memory = False
        except End as end:
            if is_due and not self._outcome:
                self._input, self._outcome = WITHHELD, "withheld"
            return end
        except (Decline, Park) as wait:
            return wait
        return None

    def store(self) -> Screening | None:
        """Replace the job's input with what came of it, and return what the next event is to say of that."""
        task = self._run.state.conversation.task
        screening.replace_input(self._run.journal, task.content if task and not self._outcome else self._input)
        return self._outcome

    async def _screen_thread(self) -> None:
        """The run's conversation holds the same message objects as the entries, so it changes with them."""
        if not all(entry.screened for entry in self._past.entries):
            log, known = await self._whole_log(), dict[str, Content]()
            for position, entry in enumerate(log):  # the oldest first, so that an unscreened end means unfinished work
                if not entry.screened:
                    messages = [*entry.messages, *(entry.compacted or ())]
                    await _screen_messages(self._run, enumerate(messages), entry.marks or {}, known)
                    screening.replace_entry(self._run.journal, position, entry, log)
        if not self._past.memory.screened and (memory := recollect(self._past.events)):  # in a fork
            messages = self._past.memory.messages[: len(memory.messages)]
            await _screen_messages(self._run, enumerate(messages), {}, {})
            screening.replace_files(
                self._run.journal, files_among(memory.messages), files_among(messages), self._run.state.files
            )
            self._past.screened = memory.as_recollection().model_copy(update={"messages": messages, "screened": True})

    async def _whole_log(self) -> list[ThreadEntry]:
        """A run reads its thread only from the latest compaction, but the thread's readers see the turns before it."""
        journal, entries = self._run.journal, self._past.entries
        key, unread = journal.claim.thread_key, (self._past.thread_entries or 0) - len(entries)
        if not (key and unread):
            return [*entries]
        log, _ = await journal.writer.retry(lambda: read_thread_log(journal.writer.broker, key, 0))
        return [*log[:unread], *entries]


async def screen_earlier(run: ActiveRun) -> None:
    """Screen the steering messages and answers that a run, or the one that it copies, took before it had the hook.

    This comes between turns, when all of them are in the conversation. The events that brought them keep their files.
    """
    conversation = run.state.conversation
    if not (run.state.screening and run.hooks.on_input):
        return
    copies = dict(enumerate(map(copy, conversation.added[1:]), 1))
    await _screen_messages(run, copies.items(), deepcopy(conversation.marks), {})
    changed = {
        place: message.content
        for place, message in copies.items()
        if message.role != "assistant" and message != conversation.added[place]
    }
    files = [file for content in changed.values() for file in files_in(content)]
    screening.replace_files(run.journal, [], [file for file in files if file.id not in run.state.files])
    run.emit(InputScreened(messages=changed or None, files=files or None))


async def screen_decision(run: ActiveRun, received: InputReceived) -> None:
    """Record an end user's answer, or reason for a rejection, as the hooks return it."""
    screening.record_decision(run.journal, received, await _screened(run, received.content))


async def screen_message(run: ActiveRun, content: Content) -> Content | None:
    """Return a steering message as the hooks return it. None if it does not pass, which does the run no harm."""
    try:
        return await _screened(run, content, interrupts=False)
    except End:
        return None


async def _screen_messages(
    run: ActiveRun, messages: Iterable[tuple[int, Message]], marks: dict[int, Mark], known: dict[str, Content]
) -> None:
    """Change messages and their marks in place. Both come with their places.

    `known` gathers what came of each text, since every replacement in a thread holds a copy of the turns before it.
    """
    for place, message in messages:
        if isinstance(message, UserMessage) and not message.is_note:
            message.content = await _screened_once(run, message.content, known)
        elif isinstance(message, ToolMessage) and (start := _start_of_quote(message)) is not None:
            text, quote = message.content, marks.get(place)
            if not (quote and quote.end):
                quote = Mark("said", start, len(text))
            words = text_of(await _screened_once(run, text[quote.start : quote.end], known))
            message.content, quote.end = text[: quote.start] + words + text[quote.end :], quote.start + len(words)


async def _screened_once(run: ActiveRun, content: Content, known: dict[str, Content]) -> Content:
    if not isinstance(content, str):
        return await _screened_or_withheld(run, content)
    if content not in known:
        known[content] = await _screened_or_withheld(run, content)
    return known[content]


async def _screened_or_withheld(run: ActiveRun, content: Content) -> Content:
    """An old message that is blocked must not end every later run of its thread."""
    try:
        return content and await _screened(run, content, interrupts=False)
    except End as end:
        if not end.ending.blocked:
            raise
        return WITHHELD


async def _screened(run: ActiveRun, content: Content, *, interrupts: bool = True) -> Content:
    if files := files_in(content):
        await run.load(files)
        content = with_files(with_placeholders(content), [file for file in files if file.data])  # the rest have expired
    check = partial(_checked, content)
    screened: Content = await apply(
        run, [*map(_typed, run.hooks.on_input)], deepcopy(content), check, interrupts=interrupts
    )
    return screened


def _typed(hook: Hook) -> Hook:
    """Have a hook get an instance where it names the message's type. The next hook gets that instance's JSON."""
    if not (kinds := input_types(getattr(hook.function, "__func__", hook.function))):
        return hook

    async def on_input(ctx: object, content: Content) -> object:
        for kind, adapter in kinds.items() if isinstance(content, str) else ():
            try:
                instance = adapter.validate_json(text := text_of(content))
            except ValidationError:
                continue
            if not isinstance(kept := await hook.function(ctx, instance), kind):
                return kept
            return to_json(dump_as_given(adapter, kept, from_json(text), exclude_unset=True, round_trip=True)).decode()
        return await hook.function(ctx, content)

    return replace(hook, function=on_input)


def _checked(given: Content, value: object) -> Content:
    try:
        content = recordable_content(_INPUT.validate_python(value), addresses_in(given))
        check_given(files := files_in(content))
        return with_files(_INPUT.validate_json(_INPUT.dump_json(with_placeholders(content))), files)
    except SecretInAddress as error:
        raise Misuse(f"returned {error}") from None
    except InvalidJobError as error:
        raise Misuse(f"returned files that cannot be stored. {str(error).rstrip('.')}") from None
    except ValueError:
        raise Misuse("must return the input: text that is not empty, or a list of parts") from None


def _start_of_quote(result: ToolMessage) -> int | None:
    """Where a user's own words begin in a result, if it has any."""
    if result.name == "ask_user":
        return 0
    return lead.end() if (lead := _BEFORE_REASON.match(result.content)) else None
