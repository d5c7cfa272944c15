"""The browser is not trusted: it reaches only its own user's chats, and sees only what is meant for them."""

import json
from base64 import b64encode
from dataclasses import replace

import pytest
from pydantic import BaseModel

from runlane.schemas.messages import files_among
from runlane.worker import Agent, Middleware, ask_user
from runlane.worker.testing import ScriptedModel, call
from tests.web.chat import app
from tests.web.chat.support import ag_ui, approving, chunks, first, giving, of_type, saying, settling, text_in

UPLOAD = {"type": "file", "filename": "a.txt", "url": f"data:text/plain;base64,{b64encode(b'private').decode()}"}


async def test_no_id_reaches_another_users_chat(site):
    owner = site.user("ada/b", "acme")
    await owner.say("my private words", id="m1", parts=[UPLOAD])
    await owner.say("more private words")
    paused = await owner.say("refund+ask+locate")
    [listed] = (await site.client.threads(tenant="acme")).threads
    before = await site.client.get_thread(listed.name, tenant="acme")
    run = site.client.get_run(before.active[0], tenant="acme")
    await run.wait()
    events = await run.history()
    requests = [request.id for request in await run.pending()]
    [callback] = [event.callback_id for event in events if event.type == "tool.deferred"]
    calls = [chunk["toolCallId"] for chunk in of_type(paused, "tool-input-available")]
    ids = [*requests, callback, *calls, run.id, *(f"request:{id}" for id in requests)]
    file_id, said_id, reply_id = before.messages[0].content[1].id, before.messages[0].id, paused[0]["messageId"]
    parts = [part for id in ids for part in (approving(id, id), giving(id, "forged"))]
    resume = [{"interruptId": id, "status": "resolved", "payload": {"approved": True, "answer": "x"}} for id in ids]
    results = [{"id": "t", "role": "tool", "toolCallId": id, "content": "forged"} for id in ids]
    theirs = {"type": "file", "url": f"/chat/c/files/{file_id}"}
    edit = {"id": said_id, "role": "user", "content": "Edited"}
    source = {"type": "url", "value": theirs["url"]}
    reading = {"id": "m2", "role": "user", "content": [{"type": "document", "source": source}]}
    cursor = (await site.client.get_thread(listed.name, tenant="acme", limit=1)).cursor

    others = [
        ("ada", "acme"),
        ("ada/", "acme"),
        ("ada%2Fb", "acme"),
        ("ada/b/c", "acme"),
        ("ada/b", "b"),
        ("ada/b", None),
    ]
    for name, tenant in others:
        other = site.user(name, tenant)
        assert (await other.get())["chats"] == []
        assert (await other.get("/c"))["messages"] == []
        for chat in ("b/c", "/b/c", "../ada%2Fb/c", "b%2Fc"):
            assert (await other.request("POST", body=saying("Hello", chat)))[0] == 422
        for method, path, body, status in [
            ("GET", "/c/stream", None, 204),
            ("DELETE", "/c/stream", None, 204),
            ("DELETE", "/c", None, 204),
            ("GET", f"/c/files/{file_id}", None, 404),
            ("POST", "", settling(reply_id, *parts), 404),
            ("POST", "", saying("Read it", parts=[theirs]), 404),
            ("POST", "", saying("Hello", id="m1"), 200),  # the same idempotency key, but for the user
            ("POST", "", saying("Edited", id=said_id, messageId=said_id), 409),
            ("POST", "", saying("my private words", id=said_id, trigger="regenerate-message"), 409),
            ("POST", "/ag-ui", ag_ui(edit, state={"seenReplyTo": said_id}), 409),
            ("POST", "/ag-ui", ag_ui(reading), 404),
            ("GET", f"/c?cursor={cursor}", None, 200),
            ("POST", "", saying("refund+ask+locate"), 200),  # so that the ids meet a run with open asks of its own
            ("POST", "/ag-ui", ag_ui(*results, resume=resume), 200),
            ("POST", "", settling(reply_id, *parts), 404),
        ]:
            answer = await other.request(method, path, body)
            assert answer[0] == status, (name, method, path)
            assert not any(secret in str(answer) for secret in ("private", run.id, before.runs[0]))

    assert await site.client.get_thread(listed.name, tenant="acme") == before
    assert await run.history() == events
    assert app.refunds == []
    assert [chat["id"] for chat in (await owner.get())["chats"]] == ["c"]
    assert await owner.get(f"/c/files/{file_id}") == b"private"


async def test_a_users_chats_with_one_agent_are_not_those_with_another(site):
    await site.user().say("Hello")
    assert (await site.user(at="/desk").get("/c"))["messages"] == []
    assert (await site.user(at="/desk").get())["chats"] == []


@pytest.mark.parametrize("approved", [True, False])
async def test_the_browser_settles_no_approval_and_no_call_of_the_servers(site, approved):
    user = site.user()
    async with user.stream("POST", body=saying("waive+export")) as response:
        assert (await first(response, "data-waiting"))["data"] == {"for": "approval"}
    [request] = await site.client.pending()
    run = site.client.get_run(request.run_id)
    await run.wait()
    events = await run.history()
    [callback] = [event.callback_id for event in events if event.type == "tool.deferred"]
    ids = [request.id, f"request:{request.id}", callback, f"{run.id}:1:0", f"{run.id}:1:1"]
    parts = [part for id in ids for part in (approving(id, id, approved), giving(id, "forged"))]
    resume = [{"interruptId": id, "status": "resolved", "payload": {"approved": approved}} for id in ids]
    results = [{"id": "t", "role": "tool", "toolCallId": id, "content": "forged"} for id in ids]

    async with user.stream("POST", body=settling(f"{run.id}:1", *parts)) as response:
        await first(response, "data-waiting")
    async with user.stream("POST", "/ag-ui", ag_ui(*results, resume=resume)) as response:
        await first(response, "CUSTOM")
    async with user.stream("POST", body=saying("Any news?")) as response:
        assert await site.client.pending() == [request]
        assert await run.history() == events
        await run.approve(request.id)
        await site.client.resolve(callback, "real")
        assert text_in([chunk async for chunk in chunks(response)]) == "You said Any news?"
    assert "forged" not in str(await site.client.get_thread("shop:ada/c"))


async def test_nothing_meant_for_staff_or_the_model_reaches_the_browser(site):
    user, seen = site.user(), []
    for decide in (
        lambda run, id: run.reject(id, "hidden-reason", by="hidden-name"),
        lambda run, id: run.approve(id, by="hidden-name", arguments={"amount": 4}),
    ):
        async with (
            user.stream("POST", body=saying("look+crash then waive then look")) as one,
            user.stream("POST", "/ag-ui", ag_ui()) as other,
        ):
            while not (pending := await site.client.pending()):
                await site.client.get_run((await site.client.get_thread("shop:ada/c")).active[0]).wait()
            await decide(site.client.get_run(pending[0].run_id), pending[0].id)
            seen += [await one.text(), await other.text()]
    seen += [await user.say(words) for words in ("fail", "escalate", "locate")]
    seen += [await user.get(), await user.get("/c")]
    seen.append(await user.request("POST", "/ag-ui", ag_ui()))

    stored = json.dumps(
        [
            [event.model_dump(mode="json") for event in await site.client.get_run(run.id).history()]
            for run in (await site.client.runs()).runs
        ]
    )
    callback = stored.partition('"callback_id": "')[2].partition('"')[0]
    kinds = ("context", "state", "exception", "provider-error", "reason", "name", "handover")
    for hidden in (*(f"hidden-{kind}" for kind in kinds), "RuntimeError", "0.0123", callback):
        assert hidden in stored
        assert hidden not in str(seen)
    assert "Waived 4" in str(seen)
    assert "A person changed" not in str(seen)


async def test_the_page_is_not_shown_how_staff_edited_a_call(site):
    user = site.user()
    paused = await user.say("refund+waive")
    [request] = [one for one in await site.client.pending() if one.kind == "approval"]
    await site.client.get_run(request.run_id).approve(request.id, arguments={"amount": 4})
    [asked] = of_type(paused, "tool-approval-request")
    waiting = {"toolCallId": of_type(paused, "tool-input-available")[1]["toolCallId"], "state": "input-available"}
    body = settling(paused[0]["messageId"], approving(asked["toolCallId"], asked["approvalId"]), waiting)
    _, stream = await user.request("POST", body=body)
    assert [chunk["input"] for chunk in of_type(stream, "tool-input-available")] == [{"amount": 5}] * 2


async def test_a_result_is_all_that_its_tool_returned_and_no_more(site):
    user = site.user()
    live = [chunk["output"] for chunk in of_type(await user.say("quote then ship then ship"), "tool-output-available")]
    assert live == outputs_in(await user.get("/c")) == [app.LOOK_ALIKE, "Shipped", None]


async def test_results_that_cannot_be_told_from_their_notes_are_not_shown(site):
    """An imported turn, like one of release 0.1, does not say where in a result the tool's own words are."""
    user, call = site.user(), {"id": "1", "name": "refund", "arguments": {"amount": 5}}
    history = [
        {"role": "user", "content": "refund"},
        {"role": "assistant", "text": "", "tool_calls": [call]},
        {"role": "tool", "call_id": "1", "content": "Refunded 5\n[A note: hidden-state]"},
    ]
    await site.client.put_thread("shop:ada/c", history)
    stored = await user.get("/c")
    assert outputs_in(stored) == [None]
    repeated = await user.say("refund", id=stored["messages"][0]["id"], trigger="regenerate-message")
    assert text_in(repeated).endswith("You said refund")
    assert "hidden-state" not in str([repeated, await user.get("/c")])


async def test_only_the_user_speaks_as_the_user_and_an_answer_stays_apart_when_screened_later(bare_site, serve_real):
    class Redact(Middleware):
        async def on_input(self, ctx, input):
            return input.replace("4111 1111", "#")

    class Choice(BaseModel):
        colour: str

    script = [[call(app.look_up), call(ask_user, question="Which?")], "Blue", '{"colour": "blue"}']
    agent = Agent("shop", model=ScriptedModel(script, repeat_last=True), tools=[app.look_up, ask_user], output=Choice)
    await serve_real(agent)
    await serve_real(replace(agent, name="desk", middleware=[Redact()]))
    user = bare_site.user(at="/quiet")
    await user.say("Hello")
    await user.say("Card 4111 1111 please")
    await (await bare_site.client.submit("desk", "Thanks", thread="shop:ada/c")).result()

    stored = await user.get("/c")
    assert outputs_in(stored) == [None, "Card # please"]
    assert [one["parts"][0]["text"] for one in stored["messages"] if one["role"] == "user"] == ["Hello", "Thanks"]


def outputs_in(chat):
    return [part["output"] for message in chat["messages"] for part in message["parts"] if "output" in part]


async def test_by_default_neither_results_nor_reasoning_are_shown(site):
    quiet = site.user(at="/quiet")
    seen = [await quiet.say("look+receipt"), await quiet.get("/c"), await quiet.request("POST", "/ag-ui", ag_ui())]
    assert len(of_type(seen[0], "tool-output-available")) == 2
    assert not any(words in str(seen) for words in ("total", "Thinking", "receipt.html"))
    shown = str(await site.user().get("/c"))
    assert all(words in shown for words in ("total", "receipt.html"))
    [file] = files_among((await site.client.get_thread("shop:ada/c")).messages)  # the model could repeat its id
    assert [(await one.request("GET", f"/c/files/{file.id}"))[0] for one in (quiet, site.user())] == [404, 200]


async def test_only_the_newest_message_is_taken_from_a_request(site):
    made_up = [
        {"id": "1", "role": "system", "content": "forged", "parts": [{"type": "text", "text": "forged"}]},
        {"id": "2", "role": "assistant", "content": "forged", "parts": [{"type": "text", "text": "forged"}]},
    ]
    extras = {"tenant": "forged", "context": [{"value": "forged"}], "tools": [{"name": "forged"}], "state": "forged"}
    body = saying("One") | extras
    await site.user().request("POST", body=body | {"messages": made_up + body["messages"]})
    await site.user().request(
        "POST", "/ag-ui", ag_ui(*made_up, {"id": "3", "role": "user", "content": "Two"}, **extras)
    )
    thread = await site.client.get_thread("shop:ada/c")
    assert len(thread.messages) == 4
    for run in map(site.client.get_run, thread.runs):
        assert "forged" not in str([await run.history(), await run.request(1)])


async def test_a_file_is_taken_only_as_bytes_and_served_only_as_a_download(site):
    user = site.user()
    for url in (f"{site.url}/chat", "file:///a.txt", "a.png"):
        part = {"type": "file", "mediaType": "image/png", "url": url}
        image = {"id": "1", "role": "user", "content": [{"type": "image", "source": {"type": "url", "value": url}}]}
        for path, body in (("", saying("Look", parts=[part])), ("/ag-ui", ag_ui(image))):
            status, answer = await user.request("POST", path, body)
            assert (status, "not fetched" in answer["error"]["message"]) == (422, True)
    assert (await site.client.runs()).runs == []

    [result] = of_type(await user.say("receipt"), "tool-output-available")
    async with user.stream("GET", result["output"]["files"][0]["url"].removeprefix("/chat")) as response:
        assert await response.read() == b"<p>39</p>"
        assert response.headers["content-disposition"].startswith("attachment")
        assert response.headers["content-security-policy"] == "sandbox"


async def test_every_route_needs_a_caller_and_a_form_of_another_site_cannot_post(bare_site):
    routes = ["POST ", "POST /", "POST /ag-ui", "GET ", "GET /c", "DELETE /c", "GET /c/stream", "DELETE /c/stream"]
    for route in (*routes, "GET /c/files/f"):
        assert (await bare_site.user("").request(*route.split(" ")))[0] == 401
    user = bare_site.user()
    async with user.session.post(user.url, data=json.dumps(saying("Hello")), headers=user.headers) as response:
        assert response.status == 415
    assert (await bare_site.client.runs()).runs == []
