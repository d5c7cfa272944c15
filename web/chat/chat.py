"""Do what a page asks on one of its user's threads.

No id from the page is given to Redis as it came. Each is looked for among what the thread itself has, and only what is
found there is used.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic_core import to_json

from runlane.producers import Client, Run
from runlane.schemas.base import digest
from runlane.schemas.errors import ConflictError, InvalidJobError, KeyReusedError, NotFoundError
from runlane.schemas.job import CHAT_MESSAGE, SubmitOptions
from runlane.schemas.messages import Content, File, Part, Text, check_amount
from runlane.schemas.requests import run_of_request
from runlane.schemas.thread import Thread, ThreadToolMessage, ThreadUserMessage, place_of
from runlane.web.chat.caller import ChatCaller
from runlane.web.chat.matching import (
    IS_ANSWER,
    IS_BEHIND,
    digest_of,
    find_answer,
    find_original,
    has_other_under_way,
    is_current,
    page_id_of,
    repeats,
)
from runlane.web.chat.protocol import Decision, Message, Output, Posted
from runlane.web.chat.transcript import View, files_of, is_users
from runlane.web.chat.translator import Ask, Translator

_MOVED_ON = "They sent another message instead."
_STOP_SECONDS = 30
_MOST_TRIES = 20
"""How often one message is given to middleware that blocks it or fails on it."""
_RECENT_TURNS = 50
"""How far back a message is looked for, if the page does not say that it has sent it before."""
_LOADING_SECONDS = 30
"""The longest that a page is expected to take between reading its messages and resuming."""


@dataclass(slots=True)
class Cue:
    """Where a response is to begin."""

    translator: Translator
    ticket: str | None = None
    """Of the page's message, if that waits for the run to take it in."""
    question: str | None = None
    """The one to which the page's message became the answer."""

    @property
    def is_reached(self) -> bool:
        if self.question:
            return not self.translator.is_asking(self.question)
        return self.translator.has_taken(self.ticket) if self.ticket else bool(self.translator.seq)


class Chat:
    """One thread of one caller's, for the length of a request."""

    def __init__(self, client: Client, agent: str, view: View, caller: ChatCaller, name: str, queue: str) -> None:
        self.view = view
        self._client, self._agent, self._caller, self._name, self._queue = client, agent, caller, name, queue
        self._tenant, self._user = caller.get("tenant"), str(caller["user"])
        self._settled: set[str] = set()
        """What this request has replied to, which the run may not have recorded yet."""
        self._files: set[str] | None = None

    async def thread(self, turns: int | None = None, cursor: str | None = None) -> Thread:
        """The whole thread or its last `turns`. A chat exists, empty, before its first message."""
        try:
            return await self._client.get_thread(self._name, tenant=self._tenant, limit=turns, cursor=cursor)
        except NotFoundError:
            return Thread(id=self._name, messages=[], state={}, runs=[], active=[])

    def run(self, run_id: str) -> Run:
        """`run_id` must come from the thread."""
        return self._client.get_run(run_id, tenant=self._tenant)

    async def translate(self, run_id: str) -> Translator:
        translator = Translator(run_id, self.view)
        for event in await self.run(run_id).history():
            translator.apply(event)
        return translator

    async def asks(self, translator: Translator) -> tuple[list[Ask], bool]:
        """What a run waits on the page for, and whether it waits on staff. Neither, while a reply is on its way."""
        pending = await self.run(translator.run_id).pending()
        asks = translator.asks(pending)
        is_moving = translator.awaited() - {one.id for one in pending} or any(ask.id in self._settled for ask in asks)
        return ([], False) if is_moving else (asks, any(one.kind == "approval" for one in pending))

    async def act(self, posted: Posted) -> Cue | None:
        """Carry out a request, and say which run to follow, if any."""
        thread = await self.thread(turns=_RECENT_TURNS if posted.message else 1)
        has_replies = posted.decisions or posted.outputs
        needs_run = thread.active and (has_replies or not posted.message)
        active = await self.translate(thread.active[0]) if needs_run else None
        if active and has_replies:
            await self._settle_all(active, posted)
        if posted.message:
            return await self._send(posted.message, thread)
        if posted.run_id is None or (active and posted.run_id == active.run_id):
            return Cue(active) if active else None
        if posted.run_id not in (*thread.runs, *thread.active):
            raise NotFoundError("The chat has no such message.")
        return Cue(await self.translate(posted.run_id))

    async def resume(self) -> Cue | None:
        """The run to follow after a reload. One that has just ended counts, since the page may have missed its end."""
        thread = await self.thread(turns=1)
        if thread.active:
            return Cue(await self.translate(thread.active[0]))
        if thread.messages and (run_id := thread.messages[-1].run_id):
            with suppress(NotFoundError):  # its journal has expired
                if time.time() - ((await self.run(run_id).info()).finished_at or 0) < _LOADING_SECONDS:
                    return Cue(await self.translate(run_id))
        return None

    async def locate(self, ticket: str) -> Cue:
        """Find the run that has a message which was sent to a busy thread, or that the message waits behind."""
        active = (await self.thread(turns=1)).active
        message = await self.run(ticket).info()
        if message.steers and active and active[0] != ticket:
            return Cue(await self.translate(active[0]), ticket)
        return Cue(await self.translate(message.id), question=message.answered)

    async def decline(self, asks: list[Ask]) -> None:
        """Free a run to read a new message, which stands for the reply to whatever it was asking."""
        for ask in asks:
            await self._settle(ask, Decision(ask.id, reason=_MOVED_ON))

    async def stop(self) -> None:
        await self._cancel(await self.thread(turns=1))

    async def delete(self) -> None:
        await self._cancel_and_wait(await self.thread(turns=1))
        with suppress(NotFoundError):
            await self._client.delete_thread(self._name, tenant=self._tenant)

    async def file(self, file_id: str) -> File:
        """Get one that the page is shown. It is with its run until that ends, and from then on with the thread."""
        if file_id not in await self._shown_files():
            raise NotFoundError("The chat shows no such file.")
        for run_id in (await self.thread(turns=1)).active:
            with suppress(NotFoundError):
                return await self.run(run_id).file(file_id)
        return await self._client.thread_file(self._name, file_id, tenant=self._tenant)

    async def _shown_files(self) -> set[str]:
        if self._files is None:
            thread = await self.thread()
            items = [item for turn in self.view.turns(thread).values() for item in turn]
            if thread.active:  # the thread lacks a result until the rest of its turn is in
                items += (await self.translate(thread.active[0])).items
            self._files = {file.id for item in items for file in files_of(item)}
        return self._files

    async def _settle_all(self, active: Translator, posted: Posted) -> None:
        """What matches no open ask is passed over: it is old, or not the user's to settle."""
        decisions = {one.request_id: one for one in posted.decisions}
        outputs = {one.call_id: one for one in posted.outputs}
        for ask in active.asks(await self.run(active.run_id).pending()):
            decision = decisions.get(ask.id) if ask.kind != "browser" else None
            if reply := decision or (outputs.get(ask.call.id) if ask.kind != "confirmation" else None):
                await self._settle(ask, reply)

    async def _settle(self, ask: Ask, reply: Decision | Output) -> None:
        run, secrets = self.run(ask.run_id), self._caller.get("secrets")
        if isinstance(reply, Decision) and not reply.confirmed and reply.answer is None:
            reply = Output(ask.call.id, error=reply.reason or "")
        with suppress(ConflictError):  # another tab was first, or it has expired; the stream will say what came of it
            match ask.kind, reply:
                case "browser", Output(value=value, error=error):
                    await self._client.resolve(ask.id, value, error=error, tenant=self._tenant)
                case _, Output(error=str(reason)):
                    await run.reject(ask.id, reason or None, by=self._user)
                case "confirmation", Decision(confirmed=True):
                    await run.confirm(ask.id, by=self._user)
                case ("question", Output(value=answer)) | ("question", Decision(answer=str(answer))):
                    text = answer if isinstance(answer, str) else to_json(answer).decode()
                    await run.answer(ask.id, text, by=self._user, secrets=secrets)
                case _:
                    raise InvalidJobError(f"That reply does not fit a {ask.kind}.")
        self._settled.add(ask.id)

    async def _send(self, message: Message, recent: Thread) -> Cue | None:
        content = await self._content(message)
        sent = {"id": message.id, "digest": digest_of(message, content)}
        options = SubmitOptions(
            thread=self._name,
            tenant=self._tenant,
            context=self._caller.get("context"),
            secrets=self._caller.get("secrets"),
            metadata={**(self._caller.get("metadata") or {}), CHAT_MESSAGE: sent},
            queue=self._queue,
            stream=True,
        )
        thread = await self.thread() if message.again or place_of(message.id) else recent
        if old := find_original(message, content, thread):
            if repeats(message, content, old) and not (message.regenerates and is_current(message, thread)):
                return await self._rejoin(old, thread)
            await self._cancel_and_wait(thread)  # as it was then, so that a second click spares the first one's run
            options["replace"] = old.id
        elif answer := find_answer(message, content, thread):
            return await self._rejoin(answer, thread)
        else:
            options["on_busy"] = "steer"
        try:
            run = await self._submit_once(message, content, options)
        except NotFoundError:
            if not (old and old.run_id in thread.active):
                raise
            # Middleware has since kept the old one out, so the chat has no id for it but the page's.
            return await self._send(replace(message, id=page_id_of(old) or old.id), await self.thread())
        if not run.ticket:
            return Cue(await self.translate(run.id))
        cue = await self.locate(run.ticket)
        if cue.ticket and cue.translator.is_waiting and not cue.is_reached:
            # Now, since the page may not stay for the response.
            await self.decline((await self.asks(cue.translator))[0])
        return cue

    async def _submit_once(self, message: Message, content: Content, options: SubmitOptions) -> Run:
        """Every request walks the same chain of idempotency keys, past the tries that left nothing, so two clicks meet.

        A new message's chain begins with its id alone, so that it finds what became of that id in any wording.
        """
        words, replaced = digest_of(message, content), options.get("replace")
        key = digest("chat", self._name, message.id, replaced, replaced and words)
        for _ in range(_MOST_TRIES):
            options["idempotency_key"] = key
            key = digest(key)
            try:
                run = await self._client.submit(self._agent, content, **options)
            except KeyReusedError as error:
                if await self._may_try_afresh(message, error.run_id, replaced):
                    continue
                if message.again:
                    raise ConflictError(IS_ANSWER) from None
                key = digest(key, words)  # the page has used the id twice, so these words get a chain of their own
            else:
                if not (run.is_repeat and await self._may_try_afresh(message, run.ticket or run.id, replaced)):
                    return run
        raise ConflictError(f"The message has been kept out of the chat {_MOST_TRIES} times.")

    async def _may_try_afresh(self, message: Message, earlier_id: str, replaced: str | None) -> bool:
        """Whether an earlier try was kept out. Raise if it got in and is gone, since it may have had effects."""
        info = await self.run(earlier_id).info()
        earlier = await self.translate(info.id)
        if not earlier.has_ended:
            return False
        if any(map(is_users, earlier.items)):
            if earlier.run_id not in (await self.thread()).runs:
                raise ConflictError("The message was withdrawn, or its chat has been deleted.")
            if not info.answered or await self._was_heard(info.answered):
                return False
        if message.again and not replaced and has_other_under_way(message, await self.thread(turns=1)):
            raise ConflictError(IS_BEHIND)  # it would steer or answer a run that the page has dropped
        return True

    async def _was_heard(self, question: str) -> bool:
        """Whether the run that asked, which may be a sub-agent's, got the answer. One that has expired may have."""
        with suppress(NotFoundError):
            return question in (await self.translate(run_of_request(question))).heard
        return True

    async def _rejoin(self, message: ThreadUserMessage | ThreadToolMessage, thread: Thread) -> Cue | None:
        """Follow the run of a message that the page has sent again, having missed what came of it."""
        if message.run_id:
            with suppress(NotFoundError):  # its journal has expired
                if message.run_id in thread.active[1:]:
                    return await self.locate(message.run_id)
                return Cue(await self.translate(message.run_id))
        return None

    async def _content(self, message: Message) -> Content:
        """A message that is sent again names its files, whose bytes the thread has."""
        if not message.parts:
            raise InvalidJobError("The message has neither text nor a file.")
        parts: list[Part] = [*message.parts]
        files: list[File] = []
        for place, part in enumerate(parts):
            if isinstance(part, File):
                parts[place] = whole = part if part.data else await self.file(part.id)
                try:
                    check_amount(files := [*files, whole])  # as they are read, since one could be named many times
                except ValueError as error:
                    raise InvalidJobError(f"The message has {error}.") from None
        return parts[0].text if len(parts) == 1 and isinstance(parts[0], Text) else parts

    async def _cancel(self, thread: Thread) -> None:
        """Cancel the unfinished runs, and keep their messages.

        Those that wait are told first, so that none starts. Then each is ended in its turn, which needs no worker.
        """
        for run_id in (*reversed(thread.active[1:]), *thread.active):
            with suppress(NotFoundError):  # a message that the run ahead of it has just taken
                await self.run(run_id).cancel("The user stopped it.", in_turn=True)

    async def _cancel_and_wait(self, thread: Thread) -> None:
        await self._cancel(thread)
        try:
            for run_id in thread.active:
                with suppress(NotFoundError):
                    await self.run(run_id).result(timeout=_STOP_SECONDS)
        except TimeoutError:
            raise ConflictError("The chat's run has not stopped yet.") from None
