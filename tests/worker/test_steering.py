"""A steering message joins its thread's active run, or else runs next. It is never lost or doubled."""

import asyncio
import itertools
import json
import random
from contextlib import suppress

import pytest
from pydantic import BaseModel

from runlane.broker.fleet import rate_limits
from runlane.broker.queue.claims import reap
from runlane.broker.runs.history import History
from runlane.producers import Client, SyncClient
from runlane.schemas import ConflictError, File, Limits, NotFoundError, Rate, Text
from runlane.schemas.messages import text_of
from runlane.worker import Agent, App, Blocked, Middleware, ToolContext, tool, workflow
from runlane.worker.agents.steering import MAX_MESSAGES
from runlane.worker.models import ModelError
from runlane.worker.testing import ScriptedModel, call
from tests.support.keys import connect, keys
from tests.support.manual import run_page
from tests.support.processes import ROOT
from tests.support.residue import in_redis
from tests.support.runs import assert_paired, events_of, eventually


def said(messages):
    return [text_of(message.content) for message in messages if message.role == "user"]


def heard(request):
    return " + ".join(said(request.messages))


class Gate:
    """A step of a script that holds the model's reply back until it is opened."""

    def __init__(self, step=heard):
        self.reached, self.opened, self.step = asyncio.Event(), asyncio.Event(), step

    async def __call__(self, request):
        self.reached.set()
        await self.opened.wait()
        return self.step(request) if callable(self.step) else self.step


class Passing(Middleware):
    async def around_model(self, ctx, request, call_next):
        return await call_next(request)


async def steer(client, text, agent="agent", **options):
    run = await client.submit(agent, text, thread="chat", on_busy="steer", **options)
    await run.info()  # a round trip, in which the worker hears of it
    return run


async def at_work(serve, steps, job=None, text="One", **options):
    """Start a run, and return when it has reached the gate that is its first step."""
    model = ScriptedModel([*steps, heard], repeat_last=True)
    client = await serve(Agent("agent", model=model, **options))
    run = await client.submit("agent", text, thread="chat", **job or {})
    await steps[0].reached.wait()
    return client, run, model


@tool(effect="read")
async def look(ctx: ToolContext) -> str:
    return f"{sorted(ctx.secrets)} {ctx.secrets.get('token')}"


@tool(effect="once", approval=True)
async def pay() -> str:
    return "paid"


@pytest.mark.parametrize("reply", [heard, call(look)], ids=["answer", "call"])
async def test_messages_reach_the_next_model_call_in_order(serve, reply):
    client, run, model = await at_work(serve, [gate := Gate(reply)], tools=[look])
    steered = [await steer(client, text) for text in ("Two", "Three")]
    assert [one.id for one in steered] == [run.id] * 2
    gate.opened.set()

    assert (await steered[0].result()).output == (await run.result()).output == "One + Two + Three"
    assert (len(model.requests), (await steered[1].answering()).id) == (2, run.id)
    assert_paired(model.requests[1].messages)
    assert said((await run.request(2)).messages) == ["One", "Two", "Three"]
    thread = await client.get_thread("chat")
    assert (thread.runs, [one.id for one in (await client.runs()).runs]) == ([run.id], [run.id])
    assert [one.id for one in thread.messages] == [f"{run.id}:{place}" for place in range(len(thread.messages))]


@pytest.mark.parametrize("middleware", [[], [Passing()]], ids=["plain", "around_model"])
async def test_it_reaches_a_call_that_waits_for_a_rate_limit_and_keeps_its_turn(serve_real, monkeypatch, middleware):
    book, gate, turns = rate_limits.book, Gate(None), []

    async def slowly(broker, identity, rate, tickets, correction):
        turns.extend(tickets)
        await gate(None)
        return await book(broker, identity, rate, tickets, correction)

    monkeypatch.setattr(rate_limits, "book", slowly)
    model = ScriptedModel([heard], repeat_last=True)
    agent = Agent("agent", model=model, middleware=middleware)
    client = await serve_real(App([agent], rates={model.name: Rate(requests=6000)}))
    run = await client.submit("agent", "One", thread="chat")
    await gate.reached.wait()
    await steer(client, "Two")
    gate.opened.set()

    assert (await run.result(20)).output == "One + Two"
    assert (len(model.requests), len(turns)) == (1, 1)
    assert "model.retried" not in [event.type for event in await run.history()]


@pytest.mark.parametrize("reads", [0, 1])
async def test_a_reader_sees_it_once_though_it_is_taken_in_mid_read(serve_real, monkeypatch, reads):
    client, run, _ = await at_work(serve_real, [first := Gate(), second := Gate()])
    await steer(client, "Two")
    journal, count = History.journal, itertools.count()

    async def then_take(*arguments):
        events = await journal(*arguments)
        if next(count) == reads:
            first.opened.set()
            await second.reached.wait()
        return events

    monkeypatch.setattr(History, "journal", then_take)
    assert said((await client.get_thread("chat")).messages) == ["One", "Two"]
    second.opened.set()
    await run.result(20)


async def test_on_an_idle_thread_it_starts_a_run_and_a_queued_run_takes_it(redis_server, serve_real):
    with SyncClient(redis_server.url) as client:
        first, second = (client.submit("agent", text, thread="chat", on_busy="steer") for text in ("One", "Two"))
        assert (first.ticket, second.id) == (None, first.id)
        await serve_real(Agent("agent", model=ScriptedModel([heard])))
        assert (await asyncio.to_thread(second.result, 20)).output == "One + Two"
        assert second.answering().id == first.id
        assert [event.job.on_busy for event in first.history() if event.type == "run.started"] == [None]


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
async def test_if_the_run_ends_first_the_next_one_answers(serve_real, ending):
    client, run, _ = await at_work(serve_real, [gate := Gate(ModelError("no credit"))])
    second, third = [await steer(client, text) for text in ("Two", "Three")]
    following = asyncio.gather(third.result(20), third.wait(20), third.answering(20))
    await run.cancel() if ending == "cancelled" else gate.opened.set()

    result, info, answering = await following
    assert (await run.result()).status == ending
    assert (result.output, result.run_id, info.id, answering.id) == ("One + Two + Three", *[second.ticket] * 3)


async def test_it_waits_for_an_approval_and_decides_nothing(serve_real):
    client, run, _ = await at_work(serve_real, [gate := Gate(call(pay))], tools=[pay])
    gate.opened.set()
    await run.wait()
    steered = await steer(client, "Yes, approved")
    assert (await steered.wait()).status == "waiting"
    [request] = await run.pending()
    await run.reject(request.id)
    result = await steered.result()
    assert (result.output, result.effects[0].outcome) == ("One + Yes, approved", "refused")


async def test_it_does_not_pass_a_queued_message(serve_real):
    client, run, _ = await at_work(serve_real, [gate := Gate()])
    queued = await client.submit("agent", "Two", thread="chat")
    steered = await steer(client, "Three")
    gate.opened.set()
    result = await steered.result()
    assert ((await run.result()).output, result.output, result.run_id) == ("One", "One + Two + Three", queued.id)


@pytest.mark.parametrize("terms", [{"context": {"user": 2}}, {"metadata": {"a": 1}}, {"limits": {"steps": 1}}])
async def test_a_message_on_other_terms_gets_a_run_of_its_own(serve_real, terms):
    client, run, _ = await at_work(serve_real, [gate := Gate()], {"context": {"user": 1}})
    same, other = await steer(client, "Two", context={"user": 1}), await steer(client, "Three", **terms)
    gate.opened.set()
    assert [(await one.result()).run_id for one in (same, other)] == [run.id, other.ticket]


async def test_a_workflow_and_another_agent_are_not_steered(serve_real):
    gate = Gate("Done")

    @workflow
    async def flow(flow, text: str) -> str:
        return f"{await gate(None)} {text}"

    client = await serve_real(flow, Agent("agent", model=ScriptedModel([heard])))
    run = await client.submit("flow", "One", thread="chat")
    second, third = await steer(client, "Two", "flow"), await steer(client, "Three")
    gate.opened.set()
    assert [(await one.result()).output for one in (run, second, third)] == [
        "Done One",
        "Done Two",
        "One + Two + Three",
    ]
    assert third.ticket is None


async def test_an_idempotency_key_gives_one_message(redis_server, serve_real):
    client, run, _ = await at_work(serve_real, [gate := Gate()])
    sent = [await steer(client, "Two", idempotency_key="k") for _ in range(2)]
    gate.opened.set()
    await run.result()
    sent.append(await steer(client, "Two", idempotency_key="k"))
    assert [(one.id, (await one.result()).output) for one in sent] == [(run.id, "One + Two")] * 3
    assert 0 < redis_server.redis.ttl(keys.RUN + sent[0].ticket) <= redis_server.redis.ttl(keys.RUN + run.id) + 1
    with pytest.raises(ConflictError):
        await steer(client, "Other", idempotency_key="k")


async def test_its_files_and_secrets_join_the_run_and_a_retry(redis_server, serve_real):
    steps = [gate := Gate(), ModelError("no credit"), call(look)]
    client, run, model = await at_work(serve_real, steps, tools=[look])
    file, secrets = File(name="a.txt", data=b"words"), {"token": "5ec2e7-91"}
    steered = await steer(client, [Text(text="Two"), file], secrets=secrets)
    gate.opened.set()
    assert (await steered.result()).status == "failed"
    assert model.requests[1].messages[-1].content[1].data == (await run.file(file.id)).data == b"words"
    assert in_redis(redis_server.redis, secrets["token"]) == []

    with pytest.raises(ConflictError, match="token"):
        await run.retry()
    assert (await (await run.retry(secrets=secrets)).result()).output == "One + Two"
    assert said((await client.get_thread("chat")).messages) == ["One", "Two"]
    assert model.requests[2].messages[-1].content[1].data == b"words"


async def test_its_secrets_reach_tools_and_are_masked(serve_real):
    client, run, _ = await at_work(serve_real, [gate := Gate(), call(look)], tools=[look])
    await steer(client, "Two", secrets={"token": "5ec2e7-91"})
    gate.opened.set()
    await run.result()
    assert [event.content for event in await events_of(run, "tool.finished")] == ["['token'] [masked]"]


class Guard(Middleware):
    async def on_input(self, ctx, input):
        if "forbidden" in input:
            raise Blocked("No.")
        return input.replace("4111-1111", "[card]")


async def test_it_passes_on_input_and_one_that_is_blocked_ends_only_itself(redis_server, serve_real):
    client, run, _ = await at_work(serve_real, [gate := Gate()], middleware=[Guard()])
    sent = [await steer(client, text) for text in ("Use 4111-1111", "Something forbidden", "Last")]
    gate.opened.set()
    results = [await one.result() for one in sent]
    assert [(one.output, one.blocked) for one in results] == [
        ("One + Use [card]", False),
        (None, True),
        ("One + Use [card] + Last", False),
    ]
    assert results[0].run_id == run.id
    assert in_redis(redis_server.redis, "4111-1111") == in_redis(redis_server.redis, "forbidden") == []


@pytest.mark.parametrize("middleware", [[], [Guard()]], ids=["plain", "screened"])
async def test_a_message_that_was_to_end_in_its_turn_can_still_be_withdrawn(serve_real, middleware):
    client, run, _ = await at_work(serve_real, [gate := Gate()], middleware=middleware)
    message = client.get_run((await steer(client, "Two")).ticket)
    await message.cancel(in_turn=True)
    await message.cancel()
    assert (await message.result(timeout=10)).status == "cancelled"
    gate.opened.set()
    await run.result()
    assert said((await client.get_thread("chat")).messages) == ["One"]


class Ticket(BaseModel):
    number: int


async def test_it_must_fit_a_typed_input(serve_real):
    client, run, _ = await at_work(serve_real, [gate := Gate()], text=Ticket(number=1), input=Ticket)
    fitting, other = await steer(client, Ticket(number=2)), await steer(client, "Words")
    gate.opened.set()
    assert (await fitting.result()).run_id == run.id
    assert "does not fit" in (await other.result()).error


@pytest.mark.parametrize(("steps", "runs"), [(1, 2), (2, 1)])
async def test_it_gets_all_the_steps_unless_the_run_has_used_them_up(serve_real, steps, runs):
    script = [gate := Gate(), *[call(look)] * (steps - 1)]
    client, _, _ = await at_work(serve_real, script, tools=[look], limits=Limits(steps=steps))
    steered = await steer(client, "Two")
    gate.opened.set()
    assert (await steered.result()).output == "One + Two"
    assert len((await client.get_thread("chat")).runs) == runs


async def test_past_the_limit_messages_go_to_the_next_run(serve_real):
    client, run, _ = await at_work(serve_real, [gate := Gate()])
    texts = [str(number) for number in range(MAX_MESSAGES + 2)]
    job = {"agent": "agent", "thread": "chat", "on_busy": "steer"}
    *_, last = await client.submit_many([job | {"input": text} for text in texts])
    gate.opened.set()
    assert (await last.result()).output == " + ".join(["One", *texts])
    assert len(await events_of(run, "run.steered")) == MAX_MESSAGES


async def test_a_summary_leaves_it_beside_the_message_that_it_corrects(serve_real):
    steps = [gate := Gate(), call(look), call(look), ModelError("too long", "overflow"), "Summary"]
    client, _, _ = await at_work(serve_real, steps, tools=[look])
    steered = await steer(client, "Two")
    gate.opened.set()
    assert (await steered.result()).output.endswith("Summary + One + Two")


async def test_a_waiting_message_can_be_cancelled_by_its_ticket(serve_real):
    client, run, _ = await at_work(serve_real, [gate := Gate()])
    steered = await steer(client, "Two")
    await client.get_run(steered.ticket).cancel()
    gate.opened.set()
    assert ((await run.result()).output, (await steered.result()).status) == ("One", "cancelled")


async def test_a_message_that_is_cancelled_in_turn_stays_in_the_thread_unanswered(serve_real):
    client, run, model = await at_work(serve_real, [gate := Gate()])
    steered = await steer(client, "Two")
    await client.get_run(steered.ticket).cancel(in_turn=True)
    gate.opened.set()
    assert ((await run.result()).output, (await steered.result()).status) == ("One", "cancelled")
    assert (said((await client.get_thread("chat")).messages), len(model.requests)) == (["One", "Two"], 1)


@pytest.mark.default_namespace
async def test_a_stock_job_steers_and_shares_the_result(redis_server, serve_real):
    client, run, _ = await at_work(serve_real, [gate := Gate()])
    redis, job = redis_server.redis, {"agent": "agent", "input": "Two", "thread": "chat", "on_busy": "steer"}
    redis.set("arq:job:stock", json.dumps({"f": "run_agent", "a": [job]}))
    redis.zadd("runlane:queue:default", {"stock": 1})
    await eventually(lambda: redis.exists("runlane:run:stock"))
    found = await client.find_run("stock")
    gate.opened.set()
    assert [event async for event in found.events()][-1].run_id == run.id
    assert json.loads(redis.get("arq:result:stock"))["r"]["output"] == "One + Two"
    assert redis.zcard("runlane:queue:default") == 0


@pytest.mark.parametrize("seed", range(3))
async def test_steering_races_finishing_cancelling_and_takeover(redis_server, serve_real, seed):
    rng, redis, broker = random.Random(seed), redis_server.redis, connect(redis_server.url)

    frozen = set()

    async def reply(request):
        await asyncio.sleep(rng.random() / 100)
        weights = [6, 3, 1] if frozen else [0, 1, 0]
        return rng.choices([heard(request), call(freeze), ModelError("no credit")], weights)[0]

    @tool(effect="read")
    async def freeze(ctx: ToolContext) -> None:
        """Takeovers from outside often find no run at work, so some come from within."""
        if ctx.run_id not in frozen and (not frozen or rng.random() < 0.3):
            frozen.add(ctx.run_id)
            await take_over(ctx.run_id)

    class Slow(Middleware):
        async def on_input(self, ctx, input):
            await asyncio.sleep(rng.random() / 300)
            return input

    async def take_over(run_id):
        """End the lease of the run's worker, as if it had frozen. It goes on, and finds its writes refused."""
        if (owner := redis.hget(keys.RUN + run_id, "owner")) and not owner.startswith(b"client"):
            redis.zadd(keys.LEASES, {owner.rpartition(b"/")[0]: 1})
            await reap(broker)

    async def converse(client, thread):
        sent = []
        for number in range(25):
            sent.append(await client.submit("agent", f"m{number}", thread=thread, on_busy="steer"))
            await asyncio.sleep(rng.random() / 60)
            if (luck := rng.random()) < 0.15:
                await client.get_run(sent[-1].id).cancel()
            elif luck < 0.22:
                await take_over(sent[-1].id)
            elif luck < 0.3:
                with suppress(NotFoundError):  # a run has taken it
                    await client.get_run(sent[-1].ticket or sent[-1].id).cancel(in_turn=True)
        results = [await one.result(30) for one in sent]
        messages = (await client.get_thread(thread)).messages
        assert_paired(messages)
        assert said(messages) == [f"m{number}" for number in range(25)]
        assert [one.run_id for one in messages if one.role == "user"] == [result.run_id for result in results]
        for number, result in enumerate(results):
            assert result.status != "completed" or f"m{number}" in result.output.split(" + ")
        return [(one.id, one.ticket, result.run_id) for one, result in zip(sent, results, strict=True)]

    agent = Agent(
        "agent", model=ScriptedModel([reply], repeat_last=True), tools=[freeze], middleware=[Slow()] * (seed % 2)
    )
    for _ in range(2):
        await serve_real(agent)
    async with Client(redis_server.url) as client:
        threads = await asyncio.gather(*(converse(client, f"chat-{number}") for number in range(4)))
        runs = {client.get_run(answered) for sent in threads for _, _, answered in sent}
        endings = {(await run.info()).status for run in runs}
        takeovers = [event for run in runs for event in await events_of(run, "run.resumed") if event.takeover]
    await broker.disconnect()
    assert takeovers and endings >= {"completed", "cancelled"}
    joined = {joined == answered for sent in threads for joined, ticket, answered in sent if ticket}
    assert joined == {True, False}
    assert (redis.zcard(keys.QUEUE + "default"), redis.keys(keys.ARQ_JOB + "?" * 32)) == (0, [])


async def test_the_manuals_example(redis_server, tmp_path):
    await run_page(ROOT / "docs/steering.md", redis_server.url, tmp_path)
