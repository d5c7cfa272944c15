"""Follow a run for a page, until the run ends or needs the page."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress

from runlane.schemas.thread import Thread
from runlane.web.chat.chat import Chat, Cue
from runlane.web.chat.protocol import Chunk, Writer
from runlane.web.chat.transcript import Item
from runlane.web.chat.translator import Notice, Pause, Translator, Update

_FIRST_LOOK = 0.25
_SLOWEST_LOOK = 1.0


async def follow(chat: Chat, cue: Cue | None, writer: Writer) -> AsyncGenerator[Iterable[Chunk], None]:
    """Give the chunks of a response, in the batches in which they are to be sent."""
    yield writer.open()
    translator = await _reach(chat, cue) if cue else None
    earlier: list[Item] = []
    if writer.needs_thread:
        thread = await chat.thread()
        if translator and translator.has_ended and _is_overtaken(translator.run_id, thread):
            # The chat has moved on since the message that the page repeats, and the page is to have all of it.
            translator = await _reach(chat, Cue(await chat.translate(thread.active[0]))) if thread.active else None
        earlier = _before(chat.view.turns(thread), translator.run_id if translator else None)
    if translator:
        yield writer.catch_up(earlier, translator.items, translator.drafted())
        async with aclosing(_updates(chat, translator)) as updates:
            while not writer.is_done and (update := await anext(updates, None)):
                yield writer.write(update)
    else:
        yield writer.catch_up(earlier, [], [])
    if not writer.is_done:
        yield writer.finish()


async def _reach(chat: Chat, cue: Cue) -> Translator:
    """Wait, saying nothing, until the page's message is in a run's transcript."""
    translator = cue.translator
    async with aclosing(_updates(chat, translator)) as updates:
        while not cue.is_reached and (update := await anext(updates, None)):
            if cue.ticket and isinstance(update, Pause):
                await chat.decline(update.asks)
    if cue.ticket and not cue.is_reached:  # the run ended without it, so it starts the next
        return await _reach(chat, await chat.locate(cue.ticket))
    return translator


def _is_overtaken(run_id: str, thread: Thread) -> bool:
    """A run that left the thread nothing, such as a blocked edit, is not: the page is to hear how it ended."""
    return run_id in thread.runs and thread.turns[-1].run_id != run_id


def _before(turns: dict[str, list[Item]], run_id: str | None) -> list[Item]:
    earlier: list[Item] = []
    for turn, items in turns.items():
        if turn == run_id:
            break
        earlier += items
    return earlier


async def _updates(chat: Chat, translator: Translator) -> AsyncGenerator[Update, None]:
    """A sub-agent's requests are in no event of this run, so while one is at work they are looked for now and then."""
    run, patience, told = chat.run(translator.run_id), _FIRST_LOOK, 0
    while not translator.has_ended:
        is_waiting = translator.is_waiting
        if is_waiting:
            asks, waits_for_staff = await chat.asks(translator)
            if asks:
                yield Pause(translator.next_id, asks)
            elif waits_for_staff and told != translator.seq:
                told = translator.seq
                yield Notice("waiting", {"for": "approval"})
        async with aclosing(run.events(translator.seq)) as events:
            if is_waiting and translator.has_children:
                updates = []
                with suppress(TimeoutError):
                    updates = translator.apply(await asyncio.wait_for(anext(events), patience))
                patience = min(patience * 2, _SLOWEST_LOOK)
                for update in updates:
                    yield update
                continue
            async for event in events:
                for update in translator.apply(event):
                    yield update
                if translator.is_waiting:
                    break
            else:
                return
