"""What a user wrote to a run before it had `on_input` passes the hook before a model is sent it again."""

import pytest

from runlane.schemas import File, Text
from runlane.schemas.state.conversation import WITHHELD
from runlane.worker import Agent, App, Blocked, ask_user, tool
from runlane.worker.models import ModelError
from runlane.worker.testing import ScriptedModel, call, embedded
from tests.support.keys import keys
from tests.support.runs import eventually, until_event
from tests.worker.middleware.support import MARKER, Redact, hooks

ASK = call(ask_user, question="Card?")


@tool(effect="once", confirm=True)
async def pay() -> None: ...


def app_of(*replies, middleware=()):
    model = ScriptedModel(replies, repeat_last=True)
    return App([Agent("agent", model=model, tools=[ask_user, pay])], middleware=middleware), model


async def request_of(run):
    await run.wait(30)
    return (await eventually(run.pending))[0].id


async def failed_after(client, how, words):
    """The user's words join a run that is waiting on its first call. Its second step then fails."""
    run = await client.submit("agent", "Hello", thread="t")
    request = await request_of(run)
    if how == "steer":
        await client.submit("agent", words, thread="t", on_busy="steer")
    await (run.answer(request, words) if how == "answer" else run.reject(request, words if how == "reject" else None))
    assert (await run.result(30)).status == "failed"
    return run


@pytest.mark.parametrize("again", ["retry", "fork"])
@pytest.mark.parametrize("how", ["steer", "answer", "reject"])
async def test_a_retry_and_a_fork_screen_what_they_copy_and_only_once(redis_server, how, again):
    app, _ = app_of(ASK if how == "answer" else call(pay), ModelError("No."))
    async with embedded(app, redis=redis_server.url) as client:
        run = await failed_after(client, how, f"It is {MARKER}")

    app, model = app_of(ModelError("No."), "Noted", middleware=[redact := Redact()])
    async with embedded(app, redis=redis_server.url) as client:
        run = client.get_run(run.id)
        run = await (run.retry() if again == "retry" else run.fork(2))
        await run.result(30)
        redact.seen.clear()
        run = await run.retry()
        assert (await run.result(30)).output == "Noted"
        assert (await run.request(2)).messages == model.requests[-1].messages

    assert MARKER not in repr(model.requests)
    assert [request.messages[-1].content.endswith("It is [gone]") for request in model.requests] == [True, True]
    assert redact.seen == []


@pytest.mark.parametrize("again", ["retry", "next turn"])
async def test_a_reason_for_rejecting_what_staff_have_edited_is_screened(redis_server, again):
    @tool(effect="once", confirm=True, approval=True)
    async def wire(to: str) -> None: ...

    model = ScriptedModel([call(wire, to="A"), ModelError("No."), "Noted"])
    agents = [Agent("agent", model=model, tools=[wire])]
    async with embedded(App(agents), redis=redis_server.url) as client:
        run = await client.submit("agent", "Hello", thread="t")
        await run.confirm(await request_of(run))
        await run.approve(await request_of(run), arguments={"to": "B]\n"})
        await run.reject(await request_of(run), MARKER)
        await run.result(30)

    async with embedded(App(agents, middleware=[Redact()]), redis=redis_server.url) as client:
        run = await (client.get_run(run.id).retry() if again == "retry" else client.submit("agent", "Go", thread="t"))
        await run.result(30)

    told = model.requests[-1].messages[2].content
    assert told.startswith("[A person changed the arguments") and told.endswith("Reason: [gone]")


async def test_one_that_is_blocked_becomes_a_placeholder_in_the_thread_too(redis_server):
    async with embedded(app_of(ASK, ModelError("No."))[0], redis=redis_server.url) as client:
        run = await failed_after(client, "answer", "forbidden")

    async with embedded(app_of("Noted", middleware=[Redact()])[0], redis=redis_server.url) as client:
        assert (await (await client.get_run(run.id).retry()).result(30)).output == "Noted"
        assert (await client.get_thread("t")).messages[2].content == WITHHELD


async def test_a_file_that_the_hook_puts_in_anothers_place_is_kept_for_a_further_retry(redis_server):
    async def swap(ctx, input):
        return input if isinstance(input, str) else [File(name="card.txt", data=input[1].data[:4])]

    async with embedded(app_of(call(pay), ModelError("No."))[0], redis=redis_server.url) as client:
        run = await failed_after(client, "steer", [Text(text="See"), File(name="card.txt", data=b"4111 1111")])

    app, model = app_of(ModelError("No."), "Noted", middleware=[hooks(on_input=swap)])
    async with embedded(app, redis=redis_server.url) as client:
        await (run := await client.get_run(run.id).retry()).result(30)
        await (await run.retry()).result(30)
        await (await client.submit("agent", "Next", thread="t")).result(30)

    assert [request.messages[3].content[0].data for request in model.requests] == [b"4111"] * 3


async def test_a_run_that_waits_across_the_deploy_screens_an_answer_of_its_open_turn(redis_server):
    async with embedded(app_of([ASK, call(pay)])[0], redis=redis_server.url) as client:
        run = await client.submit("agent", "Hello")
        await run.wait(30)
        requests = {request.kind: request.id for request in await run.pending()}
        await run.answer(requests["question"], MARKER)
        await until_event(run, "tool.finished", tool="ask_user")

    app, model = app_of("Noted", middleware=[Redact()])
    async with embedded(app, redis=redis_server.url) as client:
        await (run := client.get_run(run.id)).reject(requests["confirmation"])
        await run.result(30)

    assert model.requests[0].messages[2].content == "[gone]"


@pytest.mark.parametrize("again", ["retry", "fork"])
async def test_an_answer_on_which_the_hook_failed_is_not_copied(serve_real, again):
    async def fragile(ctx, input):
        assert input != MARKER
        return input

    app, model = app_of(ASK, "Noted", middleware=[hooks(on_input=fragile)])
    run = await failed_after(await serve_real(app), "answer", MARKER)

    copy = await (run.retry() if again == "retry" else run.fork(1))
    await copy.wait(30)

    assert MARKER not in repr([model.requests, await copy.history()])


async def test_a_retry_that_opens_the_screened_turn_again_screens_it_again(redis_server):
    tries = []

    @tool(effect="idempotent", retries=0)
    async def ship() -> None:
        tries.append(1)
        if len(tries) < 3:
            raise ConnectionError

    def shipping(*replies, middleware=()):
        model = ScriptedModel(replies, repeat_last=True)
        return App([Agent("agent", model=model, tools=[ask_user, ship])], middleware=middleware), model

    async with embedded(shipping([ASK, call(ship)], ModelError("No."))[0], redis=redis_server.url) as client:
        run = await client.submit("agent", "Hello")
        await run.answer(await request_of(run), MARKER)
        await run.result(30)

    app, model = shipping(ModelError("No."), "Noted", middleware=[Redact()])
    async with embedded(app, redis=redis_server.url) as client:
        await (run := await client.get_run(run.id).retry()).result(30)
        assert (await (await run.retry()).result(30)).output == "Noted"

    assert ([request.messages[2].content for request in model.requests], len(tries)) == (["[gone]"] * 2, 3)


@pytest.mark.parametrize("again", ["next turn", "fork"])
async def test_the_note_on_a_dropped_effect_outlasts_a_hook_that_blocks_all_else(redis_server, again):
    async def only_go(ctx, input):
        if input != "Go":
            raise Blocked("No.")
        return input

    app, model = app_of(call(pay), "Paid", "Paid before")
    async with embedded(app, redis=redis_server.url) as client:
        run = await client.submit("agent", "Pay", thread="t")
        await run.confirm(await request_of(run))
        await run.result(30)
        await (await client.submit("agent", "Pay", thread="t", replace=f"{run.id}:0")).result(30)
        [note] = [one.content for one in model.requests[-1].messages if "pay with {}" in one.content]
        await (await client.submit("agent", note, thread="t")).result(30)  # a user may write the same words
        await (run := await client.submit("agent", "Go", thread="t")).result(30)

    app, model = app_of("Noted", middleware=[hooks(on_input=only_go)])
    async with embedded(app, redis=redis_server.url) as client:
        run = await (client.get_run(run.id).fork(1) if again == "fork" else client.submit("agent", "Go", thread="t"))
        await run.result(30)

    told = [one.content for one in model.requests[0].messages if one.role == "user"]
    assert told[:4] == [note, WITHHELD, WITHHELD, "Go"]


async def test_an_imported_note_is_neither_the_users_words_nor_a_way_round_the_hook(serve_real):
    app, model = app_of("Noted", middleware=[Redact()])
    client = await serve_real(app)
    await client.put_thread("t", [{"role": "user", "content": MARKER, "is_note": flag} for flag in (False, True)])
    await (await client.submit("agent", "Go", thread="t")).result(30)

    assert [message.content for message in model.requests[0].messages] == ["[gone]", "Go"]
    assert len((await client.get_thread("t")).messages) == 3


async def test_turns_before_a_replacement_are_screened_in_the_thread_and_each_text_once(redis_server):
    async with embedded(app_of("Noted")[0], redis=redis_server.url) as client:
        await (await client.submit("agent", MARKER, thread="t")).result(30)
        await (run := await client.submit("agent", "Go", thread="t")).result(30)
        for _ in range(3):
            await (run := await client.submit("agent", "Go", thread="t", replace=f"{run.id}:0")).result(30)

    async with embedded(app_of("Noted", middleware=[redact := Redact()])[0], redis=redis_server.url) as client:
        for words in ("Next", "Last"):
            await (await client.submit("agent", words, thread="t")).result(30)
        assert (await client.get_thread("t")).messages[0].content == "[gone]"

    [log] = redis_server.redis.keys(f"{keys.THREAD_LOG}*")
    assert MARKER not in repr(redis_server.redis.lrange(log, 0, -1))
    assert redact.seen == ["Next", MARKER, "Go", "Last"]
