import asyncio
import multiprocessing
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from inspect import signature
from itertools import islice

import pytest
import redis

from runlane.producers import Client, Delivery, Run, SyncClient, SyncDelivery, SyncRun
from runlane.producers.fleet import Fleet
from runlane.producers.sync import SyncFleet
from runlane.schemas import ConflictError, DefinitionError, InvalidJobError, KeyReusedError, NotFoundError
from runlane.worker import Agent, ask_user
from runlane.worker.testing import ScriptedModel, call
from tests.support.processes import free_port
from tests.support.runs import eventually


def parrot(name="parrot"):
    return Agent(name, model=ScriptedModel([lambda request: request.messages[-1].content], repeat_last=True))


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


def test_importing_the_client_does_not_import_the_worker():
    check = (
        "import sys, runlane.producers; print([m for m in ('runlane.worker', 'arq', 'aiohttp') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"input": ""}, "input"),
        ({"agent": "a b"}, "agent"),
        ({"contxt": {}}, "contxt"),
        ({"tenant": "a\nb"}, "tenant"),
        ({"limits": {"steps": 0}}, "limits.steps"),
        ({"delay": -1}, "delay"),
        ({"context": nested(100)}, "limit of 64 levels"),
        ({"context": {"a": object()}}, "JSON"),
        ({"context": {"a": object()}, "idempotency_key": "k"}, "JSON"),
        ({"input": "\ud800"}, "input"),
        ({"metadata": {"a": "\ud800"}}, "JSON"),
        ({"input": "x" * 9_000_000}, "over the limit"),
    ],
)
async def test_a_bad_job_names_its_cause_and_queues_nothing(client, job, cause):
    good = {"agent": "a", "input": "Hi"}
    with pytest.raises(InvalidJobError, match=cause):
        await client.submit_many([good, good | job])
    assert (await client.runs()).runs == []


async def test_any_text_stays_text(serve):
    client = await serve(parrot())
    for text in ['a:b/c\\"*{}%s', "Ünï 😀 \u2028", "1e5"]:
        run = await client.submit("parrot", f"{text}\n\t\x00", tenant=text, thread=text, idempotency_key=text)
        result = await run.result()
        assert (result.output, result.tenant, result.thread) == (f"{text}\n\t\x00", text, text)
        assert [(info.id, info.thread) for info in (await client.runs(tenant=text)).runs] == [(run.id, text)]


async def test_an_idempotency_key_gives_one_run_per_tenant(serve):
    client = await serve(parrot())
    runs = await asyncio.gather(
        *(client.submit("parrot", "Hi", idempotency_key="k", context={"a": 1, "b": 2}) for _ in "12345")
    )
    await runs[0].result()
    runs.append(await client.submit("parrot", "Hi", idempotency_key="k", context={"b": 2, "a": 1}))
    assert len({run.id for run in runs}) == len((await client.runs()).runs) == 1
    assert sorted(run.is_repeat for run in runs) == [False, *[True] * 5]
    with pytest.raises(ConflictError, match="different job") as refused:
        await client.submit("parrot", "Bye", idempotency_key="k")
    assert refused.value.run_id == runs[0].id
    assert (await client.submit("parrot", "Bye", idempotency_key="k", tenant="other")).id != runs[0].id


async def test_metadata_that_only_shares_the_chat_routers_name_tells_jobs_apart(serve):
    client = await serve(parrot())
    options = {"idempotency_key": "k", "metadata": {"chat_message": "Hi"}}
    await client.submit("parrot", "Hi", context={"customer": 1}, **options)
    with pytest.raises(KeyReusedError):
        await client.submit("parrot", "Hi", context={"customer": 2}, **options)


async def test_a_batch_keeps_its_order_and_says_what_was_refused(serve):
    client = await serve(parrot())
    runs = await client.submit_many({"agent": "parrot", "input": str(number)} for number in range(260))
    assert [(await run.result()).output for run in runs] == [str(number) for number in range(260)]
    with pytest.raises(ConflictError) as refusal:
        await client.submit_many(
            {"agent": "parrot", "input": text, "idempotency_key": text[0]} for text in ("a", "aa", "b")
        )
    assert [type(run) for run in refusal.value.accepted] == [Run, type(None), Run]


async def test_a_delayed_run_waits_and_says_so(serve):
    client = await serve(parrot())
    late = await client.submit("parrot", "Hi", delay=timedelta(hours=1))
    soon = await client.submit("parrot", "Hi", delay=0.3)
    await soon.result()
    info = await soon.info()
    assert info.started_at - info.created_at >= 0.299
    assert "Delayed" in (await late.info()).note
    with pytest.raises(TimeoutError):
        await late.result(timeout=0.01)
    assert (await late.info()).status == "queued"


async def test_a_job_that_expires_in_the_queue_fails_and_an_empty_fleet_fails_nothing_else(client, serve):
    expiring, patient = await client.submit("parrot", "Hi", expires=0.05), await client.submit("parrot", "Hi")
    await asyncio.sleep(0.1)
    assert (await patient.info()).note == "No worker serves its queue."
    await serve(parrot(), agent_grace=0.01)
    assert "expired" in (await expiring.result()).error
    assert (await patient.result()).status == "completed"


async def test_a_run_for_an_agent_that_nobody_has_says_so_and_then_fails(serve):
    client = await serve(parrot(), agent_grace=1)
    run, elsewhere = await client.submit("parot", "Hi"), await client.submit("parot", "Hi", queue="other")
    assert 'has the agent "parot"' in (await run.info()).note
    result = await run.result()
    assert result.status == "failed"
    assert "They have: parrot" in result.error
    assert (await elsewhere.info()).status == "queued"


async def test_listing_filters_and_pages(serve):
    client = await serve(parrot("a"), parrot("b"))
    jobs = [{"agent": "ab"[n % 2], "input": str(n), "tenant": "xyz"[n % 3], "delay": 3600 * (n > 8)} for n in range(12)]
    for run in (await client.submit_many(jobs))[:9]:
        await run.result()

    async def listed(**filters):
        found, cursor = [], None
        while True:
            page = await client.runs(cursor=cursor, limit=2, **filters)
            found += [int(info.preview) for info in page.runs]
            if not (cursor := page.cursor):
                return found

    assert await listed() == list(range(11, -1, -1))
    assert await listed(status="queued") == [11, 10, 9]
    assert await listed(status="completed", agent="a", tenant="x") == [6, 0]
    assert await listed(since=timedelta(hours=1), tenant="z") == [11, 8, 5, 2]
    assert await listed(until=timedelta(hours=1)) == []


async def test_retention_leaves_nothing_of_a_run(redis_server, serve_real):
    client = await serve_real(parrot(), keep_runs=0.1, keep_threads=0.1)
    run = await client.submit("parrot", "Hi", tenant="acme", thread="t")
    unfinished = await client.submit("parrot", "Hi", delay=3600)
    await run.result()
    store = redis_server.redis

    def is_gone():
        names = set(store.scan_iter()) - {b"runlane:threads:upkeep"}  # a bookmark, which names no thread
        mentions = [key for key in names if run.id.encode() in key or b"acme" in key or b"thread" in key]
        return not (mentions or store.xlen("runlane:results") or store.xlen("runlane:traces"))

    await eventually(is_gone)
    assert store.zrange("runlane:index:all", 0, -1) == [unfinished.id.encode()]


async def test_only_a_finished_run_can_be_deleted(client):
    run = await client.submit("parrot", "Hi")
    with pytest.raises(ConflictError):
        await run.delete()
    await run.cancel()
    await run.delete()
    with pytest.raises(NotFoundError):
        await run.history()
    assert (await client.runs()).runs == []


async def test_a_wrong_address_fails_rather_than_hangs():
    async with Client(f"redis://127.0.0.1:{free_port()}") as client:
        with pytest.raises(redis.ConnectionError):
            await client.get_run("x").result()


@pytest.mark.parametrize(
    "url", ["redis://:hunter/2@host", "redis://:123/hunter@host", "redis://:hunter@host?foo=1", "http://:hunter@host"]
)
def test_a_malformed_url_is_refused_without_quoting_it(url):
    with pytest.raises(DefinitionError, match="Redis URL") as refusal:
        Client(url)
    assert "hunter" not in str(refusal.value)


@pytest.mark.parametrize(
    ("asynchronous", "blocking"), [(Client, SyncClient), (Run, SyncRun), (Fleet, SyncFleet), (Delivery, SyncDelivery)]
)
def test_the_sync_client_has_the_same_methods_with_the_same_parameters(asynchronous, blocking):
    def members(kind):
        public = {name: member for name, member in vars(kind).items() if name[0] != "_"}
        methods = {name: list(signature(one).parameters) for name, one in public.items() if callable(one)}
        return methods, {name for name, one in public.items() if isinstance(one, property)}

    assert members(blocking) == members(asynchronous)


async def test_the_sync_client_forks_once_for_a_key(serve_real, redis_server):
    client = await serve_real(Agent("a", model=ScriptedModel(["Hello"], repeat_last=True)))
    run = await client.submit("a", "Hi")
    await run.result(timeout=30)

    def fork_twice():
        with SyncClient(redis_server.url) as blocking:
            return {blocking.get_run(run.id).fork(1, idempotency_key="once").id for _ in range(2)}

    assert len(await asyncio.to_thread(fork_twice) - {run.id}) == 1


def test_the_sync_client_reads_a_batch_in_the_callers_thread(redis_url):
    rows = sqlite3.connect(":memory:").execute("select 'a' union select 'b'")
    with SyncClient(redis_url) as client:
        runs = client.submit_many({"agent": "a", "input": text} for (text,) in rows)
        assert [run.info().preview for run in runs] == ["a", "b"]


async def test_the_sync_client_follows_and_steers_from_many_threads(serve, redis_url):
    def ask_then_repeat(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else call(ask_user, question="Well?")

    await serve(Agent("a", model=ScriptedModel([ask_then_repeat], repeat_last=True), tools=[ask_user]))

    def converse(client, text):
        run = client.submit("a", "Hi", tenant="acme")
        run.wait()
        run.answer(run.pending()[0].id, text)
        assert list(run.events())[-1].output == text
        return run.result().output

    def use():
        with SyncClient(redis_url) as client, ThreadPoolExecutor(4) as threads:
            assert list(threads.map(converse, [client] * 4, "abcd")) == list("abcd")
            assert next(client.traces()).type == "run.started"
            deliveries = list(islice(client.results("g"), 4))
            for delivery in deliveries:
                delivery.ack()
            return sorted(delivery.result.output for delivery in deliveries)

    assert await asyncio.to_thread(use) == list("abcd")


def test_the_sync_client_survives_a_fork(redis_server):
    with SyncClient(redis_server.url) as client:
        client.submit("a", "parent")
        child = multiprocessing.get_context("fork").Process(target=client.submit, args=("a", "child"))
        child.start()
        child.join(30)
        assert [info.preview for info in client.runs().runs] == ["child", "parent"]


def test_a_blocking_submit_says_whether_it_is_a_repeat(redis_server):
    with SyncClient(redis_server.url) as client:
        runs = [client.submit("parrot", "Hi", idempotency_key=key) for key in ("a", "a", "b", None)]
    assert [run.is_repeat for run in runs] == [False, True, False, False]
