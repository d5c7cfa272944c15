"""The official `ai` and `@ag-ui/client` packages drive a real server, and end up with the thread that it stored."""

import asyncio
import json
import secrets
from base64 import b64encode
from dataclasses import replace
from itertools import pairwise

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from runlane.schemas.messages import files_in, text_of
from runlane.web import chat_router
from tests.web.chat import app
from tests.web.chat.support import saying, who

PROTOCOLS = ["ai-sdk", "ag-ui"]
OUTCOMES = {"output-available": "result", "output-denied": "declined", "output-error": "failed"}


class Page:
    """One tab. `await page.send("Hi")` and the like start something, and `settled` and `shows` wait for it."""

    def __init__(self, node, site, protocol, at="/chat"):
        self.node, self.site, self.protocol, self.at, self.name = node, site, protocol, at, secrets.token_hex(4)

    def __getattr__(self, action):
        return lambda *values: asyncio.to_thread(self.node, self.name, action, *values)

    async def load(self, resumes=True):
        await self.open(self.protocol, self.site.url + self.at, {"x-user": "ada"}, self.protocol, resumes)
        return self

    async def reload(self):
        await self.close()
        await self.load()

    async def does(self, action, *values):
        await getattr(self, action)(*values)
        state = await self.settled()
        assert (state["error"], state["warnings"]) == (None, [])
        return state

    async def loses(self, action, *values, knows_its_id=False):
        """The connection drops before any of the reply. AG-UI's second event gives the page its message's stored id."""
        await self.loseAfter(2 if knows_its_id and self.protocol == "ag-ui" else 0)
        await getattr(self, action)(*values)
        await self.settled()

    async def other_tab(self):
        other = await Page(self.node, self.site, self.protocol, self.at).load(resumes=False)
        await other.settled()
        return other

    async def thread(self):
        return await self.site.client.get_thread(f"shop:ada/{self.protocol}")

    async def transcript(self):
        return plain((await self.settled())["messages"], self.protocol)

    async def stored(self):
        """Worked out here from the thread itself, with none of the router's code."""
        lines = []
        for one in (await self.thread()).messages:
            if one.role == "user":
                lines += [*(("file", file.name) for file in files_in(one.content)), ("user", text_of(one.content))]
            elif one.role == "assistant":
                lines += [("assistant", one.text), *(("call", call.name, call.arguments) for call in one.tool_calls)]
            else:
                failure = "declined" if one.mark and one.mark.kind == "declined" else "failed"
                lines.append((failure, None) if one.is_error else ("result", one.content.partition("\n[")[0]))
        return lines

    async def assert_equals_stored(self):
        assert await self.transcript() == await self.stored()
        shown = [one["id"] for one in lasting((await self.settled())["messages"]) if "id" in one]
        stored = (await self.thread()).messages
        if self.protocol == "ai-sdk":  # one message holds all that follows the user's
            stored = [one for before, one in pairwise(stored) if (before.role, one.role) == ("user", "assistant")]
        assert shown == [one.id for one in stored]
        await self.assert_equals_reloaded()

    async def assert_equals_reloaded(self):
        """Field for field, ids included."""
        other = await self.other_tab()
        live, loaded = [lasting((await page.settled())["messages"]) for page in (self, other)]
        assert live == loaded


def plain(messages, protocol):
    lines = []
    for message in messages:
        if protocol == "ag-ui":
            lines += plain_ag_ui(message)
        else:
            lines += plain_ai_sdk(message)
    return lines


def plain_ag_ui(message):
    role, content = message["role"], message.get("content")
    if role == "tool":
        outcome = message["metadata"]["outcome"]
        yield ("result", content) if outcome == "ok" else (outcome, None)
    elif isinstance(content, list):
        yield from ((role, one["text"]) if "text" in one else ("file", one["metadata"]["filename"]) for one in content)
    elif role != "reasoning":
        yield (role, content)
    for call in message.get("toolCalls", ()):
        yield ("call", call["function"]["name"], json.loads(call["function"]["arguments"]))


def plain_ai_sdk(message):
    results = []
    for part in message["parts"]:
        if part["type"] == "step-start":
            yield from results
            results = []
        elif part["type"] == "text":
            yield (message["role"], part["text"])
        elif part["type"] == "file":
            yield ("file", part["filename"])
        elif part["type"].startswith("tool-"):
            yield ("call", part["type"].removeprefix("tool-"), part["input"])
            kind, output = OUTCOMES.get(part["state"], "open"), part.get("output")
            results.append((kind, json.dumps(output, separators=",:") if isinstance(output, dict) else output))
    yield from results


def lasting(messages):
    """Leave out what a thread does not keep: reasoning, confirmations, and what `useChat` makes of a user's message."""
    kept = [message for message in messages if message["role"] != "reasoning"]
    for message in kept:
        if "parts" in message:
            message["parts"] = [part for part in message["parts"] if part["type"] != "reasoning"]
            for part in message["parts"]:
                part.pop("url", None)
                if part.get("state") != "output-denied":
                    part.pop("approval", None)
            if message["role"] == "user":
                del message["id"]
    return kept


@pytest.fixture(params=PROTOCOLS)
async def page(request, node, site):
    page = await Page(node, site, request.param).load()
    await page.settled()
    return page


async def test_confirmations_questions_and_browser_tools(page):
    state = await page.does("send", "look then refund then ask then locate")
    assert state["asks"] == [["refund", {"amount": 5, "notify": True}, None]]
    assert app.refunds == []
    assert (await page.does("reply", True))["asks"] == [["ask_user", {"question": "Which one?"}, None]]
    state = await page.does("reply", "The blue one")

    results = [line[1] for line in await page.transcript() if line[0] == "result"]
    assert results == ['{"total":39}', "Refunded 5", "The blue one", "Oslo"]
    assert "Thinking it over." in json.dumps(state["messages"])
    await page.assert_equals_stored()

    await page.does("send", "crash then refund")
    await page.does("reply", False)
    assert app.refunds == [5]
    await page.assert_equals_stored()


async def test_a_retry_takes_back_its_text_and_a_reload_picks_up_where_the_run_is(page):
    await page.send("flaky one")
    await page.shows("A false")
    app.gate("one").touch()
    assert await page.transcript() == [("user", "flaky one"), ("assistant", "You said flaky one")]
    assert json.dumps((await page.settled())["messages"]).count("Thinking") == 1
    await page.assert_equals_stored()

    await page.send("slow two")
    await page.shows("First")
    await page.reload()
    await page.shows("First")
    app.gate("two").touch()
    assert (await page.transcript())[2:] == [("user", "slow two"), ("assistant", "First half, second half.")]

    await page.does("send", "refund")
    await page.reload()
    assert len((await page.settled())["asks"]) == 1
    await page.does("reply", True)
    assert app.refunds == [5]
    await page.assert_equals_stored()


async def test_a_run_that_ends_while_the_page_loads_is_not_missed(node, site, monkeypatch):
    user = site.user()
    async with user.stream("POST", body=saying("slow gate", "ai-sdk")) as response:
        page = await Page(node, site, "ai-sdk").load(resumes=False)
        app.gate("gate").touch()
        await response.read()
    for _ in range(2):  # the second time, the page has the reply already
        await page.does("resume")
        await page.assert_equals_stored()

    monkeypatch.setattr("runlane.web.chat.chat._LOADING_SECONDS", -1)
    assert (await user.request("GET", "/ai-sdk/stream"))[0] == 204


async def test_regenerating_and_editing_replace_the_turn_and_repeat_no_refund(page):
    await page.does("send", "Hello", [{"name": "a.txt", "type": "text/plain", "data": b64encode(b"hi").decode()}])
    await page.does("regenerate")
    await page.assert_equals_stored()
    await page.reload()
    await page.settled()
    await page.does("regenerate")
    thread = await page.thread()
    assert len(thread.runs) == 3
    assert thread.messages[0].content[0].name == "a.txt"

    await page.does("send", "reword")
    await page.does("reply", True)
    [[_, arguments, warning]] = (await page.does("regenerate"))["asks"]
    assert arguments["amount"] == 6
    assert '"amount":5' in warning
    await page.does("reply", False)
    assert app.refunds == [5]
    await page.assert_equals_stored()

    await page.does("edit", "Goodbye")
    said = [line[1] for line in await page.transcript()]
    assert said == ["a.txt", "Hello", "You said Hello", "Goodbye", "You said Goodbye"]
    await page.assert_equals_stored()


async def test_an_earlier_turn_that_refunded_is_regenerated_and_then_again(page):
    await page.does("send", "refund")
    await page.does("reply", True)
    await page.does("send", "Thanks")
    for runs in (3, 4):
        assert (await page.does("regenerate", 0))["asks"] == []
        await page.assert_equals_stored()
        thread = await page.thread()
        assert (len(thread.runs), len(thread.turns), app.refunds) == (runs, 1, [5])


@pytest.mark.parametrize("page", ["ag-ui"], indirect=True)
async def test_an_app_keeps_its_own_state_as_the_guide_says(page):
    await page.keepState()
    await page.setState({"cart": 1})
    await page.send("slow gate")
    await page.shows("First")
    await page.setState({"cart": 2})
    app.gate("gate").touch()
    await page.settled()
    await page.does("regenerate")
    assert ((await page.getState())["cart"], len((await page.thread()).runs)) == (2, 2)


async def test_plain_starlette_serves_the_same_addresses(node, site, listening):
    router = chat_router(site.client, "shop", caller=who, tool_results=True)
    async with listening(Starlette(routes=[Mount("/chat", router)])) as url:
        for protocol in PROTOCOLS:
            page = await Page(node, replace(site, url=url), protocol).load()
            await page.settled()
            await page.does("send", "refund")
            await page.reload()
            await page.settled()
            await page.does("reply", True)
            await page.assert_equals_stored()
    assert app.refunds == [5, 5]


async def test_a_workers_death(node, bare_site, start_worker, redis_server, serve_real):
    worker = await asyncio.to_thread(start_worker, "tests.web.chat.app:app", redis_server.url, lease=1)
    pages = [await Page(node, bare_site, protocol).load() for protocol in PROTOCOLS]
    for page in pages:
        await page.settled()
        await page.send("flaky death")
        await page.shows("A false")
    worker.kill()
    app.gate("death").touch()
    await serve_real(app.app, lease=1)
    for page in pages:
        assert await page.transcript() == [("user", "flaky death"), ("assistant", "You said flaky death")]
        await page.assert_equals_stored()


async def test_several_things_are_asked_at_once_and_by_a_sub_agent(page):
    assert [ask[0] for ask in (await page.does("send", "refund+ask+locate"))["asks"]] == ["refund", "ask_user"]
    await page.does("reply", True, "Red")
    await page.assert_equals_stored()

    assert (await page.does("send", "delegate"))["asks"][0][0] == "refund"
    assert (await page.does("reply", True))["asks"][0][0] == "ask_user"
    await page.does("reply", "Green")
    assert app.refunds == [5, 5]
    assert (await page.transcript())[-1] == ("assistant", "You said delegate")


async def test_runs_that_do_not_complete_end_with_words_for_the_user(page):
    await page.does("send", "escalate")
    await page.send("slow never")
    await page.shows("First")
    assert (await page.site.user().request("DELETE", f"/{page.protocol}/stream"))[0] == 204
    await page.settled()
    await page.send("fail")
    assert (await page.settled())["error"] == "Sorry, something went wrong and I couldn't finish this."
    assert [line[1] for line in await page.transcript() if line[0] == "assistant"] == [
        "One moment.",
        "I can't finish this myself, so I'm handing it to a person.",
        "First half, ",
        "This request was cancelled.",
        "Sorry, something went wrong and I couldn't finish this.",
    ]
    await page.assert_equals_reloaded()


async def test_a_message_in_place_of_a_reply_declines_the_confirmation(page):
    await page.does("send", "refund")
    await page.does("send", "Never mind")
    assert (await page.transcript())[-2:] == [("user", "Never mind"), ("assistant", "You said Never mind")]
    assert app.refunds == []
    unsettled = 4 if page.protocol == "ai-sdk" else 0  # its stream cannot change the message that has the call
    assert (await page.transcript())[unsettled:] == (await page.stored())[unsettled:]

    await page.does("edit", "Forget it")
    assert (await page.transcript())[4:] == [("user", "Forget it"), ("assistant", "You said Forget it")]
    await page.reload()
    assert await page.transcript() == await page.stored()


async def test_a_page_that_loads_while_a_message_waits_gets_its_answer(page):
    await page.send("slow gate")
    await page.shows("First")
    async with page.site.user().stream("POST", body=saying("Be quick", page.protocol)):
        await page.reload()
    await page.shows("First")
    app.gate("gate").touch()
    await page.shows("You said Be quick")
    await page.assert_equals_stored()


LOSSES = pytest.mark.parametrize(
    ("page", "knows_its_id"), [("ai-sdk", False), ("ag-ui", False), ("ag-ui", True)], indirect=["page"]
)


@LOSSES
@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize(
    "action", [("send", "slow gate"), ("edit", "slow gate"), ("regenerate",)], ids=lambda one: one[0]
)
async def test_trying_again_after_a_lost_connection_follows_the_run(page, action, has_ended, knows_its_id):
    app.gate("gate").touch()
    await page.does("send", "slow gate" if action == ("regenerate",) else "Hello")
    app.gate("gate").unlink()
    await page.loses(*action, knows_its_id=knows_its_id)
    [run_id] = (await page.thread()).active
    if has_ended:
        app.gate("gate").touch()
        await page.site.client.get_run(run_id).result()

    await page.retry()
    await page.shows("First")
    app.gate("gate").touch()
    await page.assert_equals_stored()
    thread = await page.thread()
    assert (thread.runs[1:], thread.turns[-1].status) == ([run_id], "completed")


@LOSSES
@pytest.mark.parametrize("action", ["send", "edit", "steer"])
async def test_trying_again_follows_the_run_though_middleware_rewrote_the_message(page, action, knows_its_id):
    await page.does("send", "refund" if action == "steer" else "Hello")
    await page.loses("edit" if action == "edit" else "send", "slow gate rewritten", knows_its_id=knows_its_id)
    async with asyncio.timeout(20):  # with no page connected
        while (await page.stored())[-1] != ("user", "slow gate rewritten (checked)"):
            await asyncio.sleep(0.01)
    before = await page.thread()

    await page.retry()
    await page.shows("First")
    app.gate("gate").touch()
    assert (await page.transcript())[-1] == ("assistant", "First half, second half.")
    assert (await page.thread()).runs == [*before.runs, *before.active]

    await page.does("edit", "Also rewritten")
    assert (await page.stored())[-2] == ("user", "Also rewritten (checked)")


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_trying_again_follows_the_run_though_the_caller_labels_each_request(node, site, listening, protocol):
    router = chat_router(site.client, "shop", caller=lambda _: {"user": "ada", "metadata": {"id": secrets.token_hex()}})
    async with listening(Starlette(routes=[Mount("/chat", router)])) as url:
        page = await Page(node, replace(site, url=url), protocol).load()
        await page.settled()
        await page.loses("send", "Hello")
        await page.does("retry")
        await page.assert_equals_stored()
        assert len((await page.thread()).runs) == 1


@LOSSES
async def test_trying_again_spares_what_another_tab_has_said_since(page, knows_its_id):
    await page.loses("send", "One", knows_its_id=knows_its_id)
    await page.site.client.get_run((await page.thread()).turns[0].run_id).result()
    other = await page.other_tab()
    await other.send("slow gate")
    await other.shows("First")

    await page.retry()
    await page.shows("You said One")
    app.gate("gate").touch()
    await other.settled()
    assert [line[1] for line in await page.stored()] == ["One", "You said One", "slow gate", "First half, second half."]
    if page.protocol == "ag-ui":
        await page.assert_equals_stored()


async def test_trying_again_spares_a_message_that_joined_a_run(page):
    await page.does("send", "refund")
    await page.loses("send", "Never mind", knows_its_id=True)
    await page.does("retry")
    assert (await page.transcript())[-1] == ("assistant", "You said Never mind")
    assert len((await page.thread()).runs) == 1


async def test_regenerating_in_a_stale_tab_drops_no_turn_that_it_has_not_seen(page):
    await page.does("send", "One")
    await (await page.other_tab()).does("send", "Two")
    before = await page.thread()
    await page.regenerate()
    error = (await page.settled())["error"]
    assert await page.thread() == before
    if page.protocol == "ai-sdk":
        assert "Reload it" in error
    else:
        await page.assert_equals_stored()


async def test_regenerating_in_a_stale_tab_undoes_no_edit(page):
    await page.does("send", "One")
    stale, other = await page.other_tab(), await page.other_tab()
    await other.does("edit", "Two")
    before = await page.thread()
    await stale.regenerate()
    assert "Reload it" in (await stale.settled())["error"]
    assert await page.thread() == before

    await other.does("regenerate")
    assert len((await page.thread()).runs) == 3
    await other.assert_equals_stored()


async def test_a_turn_can_be_regenerated_while_it_asks(page):
    await page.does("send", "refund")
    assert len((await page.does("regenerate"))["asks"]) == 1
    await page.does("reply", True)
    assert (len((await page.thread()).runs), app.refunds) == (2, [5])
    await page.assert_equals_stored()


async def test_the_same_words_are_a_new_message_though_no_reply_was_seen(page):
    await page.loses("send", "Yes")
    await page.site.client.get_run((await page.thread()).turns[0].run_id).result()
    await page.does("send", "Yes")
    assert [line[1] for line in await page.stored()] == ["Yes", "You said Yes"] * 2


async def test_results_are_in_the_order_of_their_calls(page):
    await page.does("send", "refund+look")
    await page.does("reply", True)
    await page.assert_equals_stored()

    await page.send("waive+look")
    await page.shows('"for":"approval"')
    await page.site.user().request("DELETE", f"/{page.protocol}/stream")
    await page.assert_equals_reloaded()


async def test_half_an_emoji_does_not_break_the_chat(page):
    await page.does("send", "cut \ud83d, \ude00, \\ud83d \\\ud83d \U0001f600")
    await page.does("send", "Hello")
    said = [line[1] for line in await page.stored() if line[0] == "user"]
    assert said == ["cut \ufffd, \ufffd, \\ud83d \\\ufffd \U0001f600", "Hello"]
