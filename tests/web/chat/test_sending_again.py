"""A page sends a message again after the chat has dropped it, failed to keep it, or stopped it."""

import asyncio
import itertools
from dataclasses import replace

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from runlane.schemas import ConflictError
from runlane.web import chat_router
from runlane.worker import Agent, App
from runlane.worker.testing import embedded
from tests.support.runs import until_event
from tests.web.chat import app
from tests.web.chat.support import ag_ui, approving, chunks, first, of_type, saying, settling, text_in

AGAIN = {"edit": {"messageId": "m2"}, "regenerate": {"trigger": "regenerate-message"}}


async def words_of(user):
    return [message["parts"][0]["text"] for message in (await user.get("/c"))["messages"] if message["role"] == "user"]


@pytest.fixture
def outage(monkeypatch):
    """While this list has an item, `on_input` fails."""

    async def on_input(self, ctx, input):
        if down:
            raise ConnectionError
        return input

    down = []
    monkeypatch.setattr(app.Guard, "on_input", on_input)
    return down


@pytest.mark.parametrize("how", AGAIN)
@pytest.mark.parametrize("edited", [0, 2])
async def test_a_tab_cannot_go_back_to_a_message_that_another_has_dropped(site, edited, how):
    user = site.user()
    await user.say("One", id="m1")
    await user.say("Two", id="m2")
    stored = (await user.get("/c"))["messages"][edited]["id"]
    await user.say("Other", id=stored, messageId=stored)
    before = await user.get("/c")

    status, _ = await user.request("POST", body=saying("Two!" if how == "edit" else "Two", id="m2", **AGAIN[how]))

    assert (status, await user.get("/c")) == (409, before)


@pytest.mark.parametrize("is_kept", [False, True])
async def test_a_message_on_which_middleware_failed_is_tried_afresh(outage, site, is_kept):
    user, again = site.user(), AGAIN["regenerate"] if is_kept else {}
    if is_kept:
        await user.say("Hello", id="m1")
    outage.append(True)
    for _ in range(2):
        assert "went wrong" in text_in(await user.say("Hello", id="m1", **again))
    outage.clear()

    assert text_in(await user.say("Hello", id="m1", **again)) == "You said Hello"
    await user.say("Next")
    assert text_in(await user.say("Hello", id="m1")) == "You said Hello"
    assert await words_of(user) == ["Hello", "Next"]
    assert len((await site.client.runs()).runs) == 4 + is_kept


async def test_a_blocked_message_is_screened_only_so_often(site):
    for _ in range(20):
        assert text_in(await site.user().say("rude", id="m1")) == "Please be polite."
    assert (await site.user().request("POST", body=saying("rude", id="m1")))[0] == 409
    assert len((await site.client.runs()).runs) == 20


@pytest.mark.parametrize("words", ["Large", "Red"])
async def test_an_answer_on_which_middleware_failed_is_tried_afresh_as_a_message(site, outage, words):
    user = site.user()
    await user.say("ask then ask")
    await user.say("Red", id="m1")
    outage.append(True)
    assert "went wrong" in text_in(await user.say(words, id="m2"))
    outage.clear()

    await user.say("Red", id="m1")
    for _ in range(2):
        assert text_in(await user.say(words, id="m2", **AGAIN["regenerate"])) == f"You said {words}"
    assert await words_of(user) == ["ask then ask", words]


@pytest.mark.parametrize("task", ["ask then ask", "delegate then ask"])
async def test_an_answer_that_was_taken_acts_once_and_cannot_be_edited(site, task):
    user = site.user()
    stream = await user.say(task)
    for asked in of_type(stream, "tool-approval-request"):
        reply = settling(stream[0]["messageId"], approving(asked["toolCallId"], asked["approvalId"]))
        await user.request("POST", body=reply)
    assert of_type(await user.say("To be rewritten", id="m2"), "tool-input-available")
    await user.request("DELETE", "/c/stream")

    await user.say("To be rewritten", id="m2")
    assert (await user.request("POST", body=saying("Blue", id="m2", **AGAIN["edit"])))[0] == 409
    assert await words_of(user) == [task]


@pytest.mark.parametrize("task", ["ask then ask", "ask+ask", "delegate-ask then ask"])
async def test_an_answer_that_is_sent_again_leaves_the_next_question_open(site, task):
    user = site.user()
    await user.say(task)
    await user.say("Blue", id="m2")
    run = site.client.get_run((await site.client.get_thread("shop:ada/c")).active[0])
    [question] = await run.pending()

    await user.say("Blue", id="m2")

    assert await run.pending() == [question]


@pytest.mark.parametrize("task", ["ask", "delegate-ask"])
async def test_an_answer_that_was_stopped_unread_is_tried_afresh(bare_site, redis_server, task):
    user, unguarded = bare_site.user(), App([Agent("shop", model=app.Obedient(), tools=app.tools)])
    async with embedded(unguarded, redis=redis_server.url):
        await user.say(task)
    answer = {"id": "m2", "parts": [{"type": "file", "filename": "a.txt", "url": "data:text/plain;base64,aGk="}]}
    async with user.stream("POST", body=saying("Blue", **answer)):
        await user.request("DELETE", "/c/stream")

    async with embedded(unguarded, redis=redis_server.url):
        await bare_site.client.get_run((await bare_site.client.runs(agent="shop")).runs[0].id).result(30)
        for _ in range(2):
            assert text_in(await user.say("Blue", **answer)) == "You said Blue"
    assert await words_of(user) == [task, "Blue"]


async def test_an_answer_acts_once_when_its_run_has_gone(site):
    user = site.user()
    await user.say("ask")
    await user.say("To be rewritten", id="m2")
    await site.client.get_run((await site.client.get_thread("shop:ada/c")).runs[0]).delete()

    for how in ({}, AGAIN["regenerate"]):
        await user.say("To be rewritten", id="m2", **how)
    assert (await user.request("POST", body=saying("Red", id="m2", **AGAIN["edit"])))[0] == 409
    assert await words_of(user) == ["ask"]


async def test_a_tab_cannot_regenerate_an_answer_that_another_has_dropped(site):
    user = site.user()
    await user.say("ask", id="m1")
    await user.say("Blue", id="m2")
    await user.say("Hello", id="m1", messageId="m1")
    assert (await user.request("POST", body=saying("Blue", id="m2", **AGAIN["regenerate"])))[0] == 409


async def test_the_edit_of_a_blocked_message_does_not_answer_a_later_question(site):
    user = site.user()
    await user.say("rude", id="m2")
    await user.say("ask")
    before = await user.get("/c")

    status, _ = await user.request("POST", body=saying("Polite", id="m2", **AGAIN["edit"]))

    assert (status, await user.get("/c")) == (409, before)
    await user.say("Blue")
    assert text_in(await user.say("Polite", id="m2", **AGAIN["edit"])) == "You said Polite"


@pytest.mark.parametrize("words", ["Blue", "To be rewritten"])
async def test_the_apps_code_may_repeat_an_answer_that_a_page_gave(site, words):
    user = site.user()
    await user.say("ask then ask")
    run = site.client.get_run((await site.client.get_thread("shop:ada/c")).active[0])
    [question] = await run.pending()
    await user.say(words)

    await run.answer(question.id, words)
    with pytest.raises(ConflictError, match="already answered"):
        await run.answer(question.id, "Red")


async def test_an_edited_message_acts_once_when_it_is_sent_again_after_later_ones(site):
    user = site.user()
    await user.say("One", id="m2")
    await user.say("Two", id="m2", **AGAIN["edit"])
    await user.say("Three")

    assert text_in(await user.say("Two", id="m2")) == "You said Two"
    assert await words_of(user) == ["Two", "Three"]


async def test_blocked_edits_do_not_use_up_the_tries_of_a_message_that_stands(site):
    user = site.user()
    await user.say("One", id="m2")
    for _ in range(20):
        await user.say("rude", id="m2", **AGAIN["edit"])
    assert text_in(await user.say("One", id="m2", **AGAIN["regenerate"])) == "You said One"


@pytest.fixture
def slow_guard(monkeypatch):
    """`on_input` sets this event when it gets "rude", and blocks that a moment later."""

    async def on_input(self, ctx, input):
        if input == "rude":
            reached.set()
            await asyncio.sleep(0.5)
        return await guard(self, ctx, input)

    reached, guard = asyncio.Event(), app.Guard.on_input
    monkeypatch.setattr(app.Guard, "on_input", on_input)
    return reached


@pytest.mark.parametrize("is_edit", [False, True])
async def test_a_message_can_be_edited_while_middleware_is_about_to_block_it(slow_guard, site, is_edit):
    user = site.user()
    if is_edit:
        await user.say("One", id="m2")
    async with user.stream("POST", body=saying("rude", id="m2", **(AGAIN["edit"] if is_edit else {}))):
        await slow_guard.wait()
        assert text_in(await user.say("Polite", id="m2", **AGAIN["edit"])) == "You said Polite"
    assert await words_of(user) == ["Polite"]


async def test_a_reloaded_page_can_edit_a_waiting_message_that_middleware_will_block(site):
    user = site.user()
    async with user.stream("POST", body=saying("slow gate")) as active:
        await first(active, "text-delta")
        async with user.stream("POST", body=saying("rude")):
            stored = (await user.get("/c"))["messages"][-1]["id"]
            assert text_in(await user.say("Polite", id=stored, messageId=stored)) == "You said Polite"
    assert await words_of(user) == ["slow gate", "Polite"]


async def test_ag_ui_is_told_that_middleware_failed_on_an_edit(site, outage):
    user = site.user()
    await user.say("One")
    stored = (await user.get("/c"))["messages"][0]["id"]
    outage.append(True)

    _, stream = await user.request("POST", "/ag-ui", ag_ui({"id": stored, "role": "user", "content": "Two"}))

    assert stream[-1]["type"] == "RUN_ERROR"
    shown = [one["content"] for one in of_type(stream, "MESSAGES_SNAPSHOT")[-1]["messages"]]
    assert shown == ["One", "You said One", stream[-1]["message"]]


@pytest.mark.parametrize("how", [*AGAIN, "retry"])
@pytest.mark.parametrize("versions", [["One"], ["One", "Two"], ["rude", "One", "Two"]], ids="-".join)
async def test_a_deleted_chats_message_is_refused_but_the_chat_can_begin_again(site, versions, how):
    user = site.user()
    for place, words in enumerate(versions):
        await user.say(words, id="m2", **(AGAIN["edit"] if place else {}))
    await user.request("DELETE", "/c")

    words = "Three" if how == "edit" else versions[-1]
    assert (await user.request("POST", body=saying(words, id="m2", **AGAIN.get(how, {}))))[0] == 409
    await user.say("Hello")
    assert await words_of(user) == ["Hello"]


async def test_other_words_under_a_used_id_are_a_message_of_their_own(site):
    user, said = site.user(), [f"Message {number}" for number in range(55)]
    for words in (*said, said[3]):
        assert text_in(await user.say(words, id="m1")) == f"You said {words}"
    thread = await site.client.get_thread("shop:ada/c")
    assert [one.content for one in thread.messages if one.role == "user"] == said


@pytest.mark.parametrize("field", ["context", "metadata"])
async def test_a_message_acts_once_though_the_caller_differs_with_each_request(site, listening, field):
    requests = itertools.count()
    router = chat_router(site.client, "shop", caller=lambda _: {"user": "ada", field: {"request": next(requests)}})
    async with listening(Starlette(routes=[Mount("/chat", router)])) as url:
        user = replace(site, url=url).user()
        for id in ("m1", "m2", "m1"):
            assert text_in(await user.say(id, id=id)) == f"You said {id}"
        assert await words_of(user) == ["m1", "m2"]


@pytest.mark.parametrize("how", ["stop", "edit"])
async def test_messages_that_wait_behind_a_run_outlast_its_stop(site, how):
    user = site.user()
    async with user.stream("POST", body=saying("slow gate")) as active:
        await first(active, "text-delta")
        async with (
            user.stream("POST", body=saying("refund")),
            user.stream("POST", body=saying("Tree", id="m2")) as last,
        ):
            if how == "stop":
                await user.request("DELETE", "/c/stream")
                assert "cancelled" in text_in([chunk async for chunk in chunks(last)])
            assert text_in(await user.say("Three", id="m2", **AGAIN["edit"])) == "You said Three"

    assert await words_of(user) == ["slow gate", "refund", "Three"]
    thread = await site.client.get_thread("shop:ada/c")
    assert [turn.status for turn in thread.turns] == ["cancelled", "cancelled", "completed"]
    assert [one.text for one in thread.messages if one.role == "assistant"] == ["First half, ", "You said Three"]


async def test_a_stop_needs_no_worker(bare_site):
    user = bare_site.user()
    async with user.stream("POST", body=saying("One")), user.stream("POST", body=saying("Two")):
        await user.request("DELETE", "/c/stream")

    assert await words_of(user) == ["One", "Two"]
    assert (await bare_site.client.get_thread("shop:ada/c")).active == []


async def test_a_stop_reaches_a_run_that_has_just_taken_the_waiting_message(site, monkeypatch):
    user, get_thread = site.user(), site.client.get_thread

    async def overtaken(name, **options):
        monkeypatch.setattr(site.client, "get_thread", get_thread)
        thread = await get_thread(name, **options)
        app.gate("one").touch()
        await until_event(site.client.get_run(thread.active[0]), "run.steered")
        return thread

    async with user.stream("POST", body=saying("slow one")) as active:
        await first(active, "text-delta")
        async with user.stream("POST", body=saying("slow two")) as steered:
            monkeypatch.setattr(site.client, "get_thread", overtaken)
            assert (await user.request("DELETE", "/c/stream"))[0] == 204
            assert "cancelled" in text_in([chunk async for chunk in chunks(steered)])
