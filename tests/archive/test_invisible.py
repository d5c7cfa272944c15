"""What has left Redis reads as it did while it was there."""

import asyncio
import json
from contextlib import aclosing
from functools import partial

import aiohttp
import pytest
from typer.testing import CliRunner

from runlane.cli.main import app as command_line
from runlane.producers import Client, SyncClient
from runlane.schemas import ArchiveError, ConflictError, NotFoundError
from runlane.web import GatewaySettings, serving
from runlane.worker.testing import embedded
from tests.archive import shop
from tests.archive.support import finished, gone, stored
from tests.support.runs import eventually, until_event


async def everything_about(client, run):
    events = await run.history()
    requests = [await client.find_request(event.id) for event in events if event.type == "input.requested"]
    return {
        "info": await run.info(),
        "waited": await run.wait(),
        "result": await run.result(),
        "events": [event for event in events if event.type != "model.delta"],
        "sent": (await run.request(1)).model_dump(),
        "requests": [request.model_dump(exclude={"at"}) for request in requests],
        "pending": await run.pending(),
        "cancelled": await run.cancel(),
        "tenant": (await client.find_run(run.id)).tenant,
    }


async def test_runs_and_threads_read_the_same_after_they_have_left(archiving, redis_server):
    async with archiving(keep_hot=600) as client:
        chat = {"thread": "chat", "tenant": "acme", "stream": True}
        runs = [await finished(client, text, **chat) for text in ("één \0", "two", "fail")]
        runs.append(await client.submit("agent", "delegate"))
        await runs[-1].wait(30)
        [request] = await runs[-1].pending()
        await runs[-1].approve(request.id, by="Kim")
        await runs[-1].result(30)
        runs.append(client.get_run(request.run_id))
        before = [await everything_about(client, run) for run in runs]
        thread, listed = await client.get_thread("chat", tenant="acme"), await client.runs()
        live = await runs[1].history()

    async with archiving() as client:
        await gone(redis_server)
        runs = [client.get_run(run.id, tenant=run.tenant) for run in runs]
        for run, expected in zip(runs, before, strict=True):
            assert await everything_about(client, run) == expected
        assert await client.get_thread("chat", tenant="acme") == thread
        assert await client.runs() == listed

        assert any(event.type == "model.delta" for event in live)
        for cursor in live:
            rest = [event for event in live if event.seq > cursor.seq and event.type != "model.delta"]
            assert [event async for event in runs[1].events(cursor.cursor)] == rest

        await runs[3].approve(request.id)
        with pytest.raises(ConflictError, match="already approved by Kim"):
            await runs[4].reject(request.id)
        with pytest.raises(NotFoundError):
            await runs[0].approve(request.id)
        for stranger in (None, "other"):
            with pytest.raises(NotFoundError):
                await client.get_run(runs[0].id, tenant=stranger).result()
            with pytest.raises(NotFoundError):
                await client.get_thread("chat", tenant=stranger)


async def test_a_thread_comes_back_for_its_next_message(archiving, redis_server):
    async with archiving() as client:
        for text in ("a", "b", "c"):
            run = await finished(client, text, thread="chat")
            await gone(redis_server)
        assert (await run.result()).output == "I heard a and b and c"
        assert len((await client.get_thread("chat")).runs) == 3
        assert redis_server.redis.xlen("runlane:results") == 0


async def test_a_list_pages_across_both_stores_while_runs_move(archiving, redis_server):
    async with archiving() as client:
        ids = [(await finished(client, "old", tenant=f"t{number % 2}")).id for number in range(7)]
        await gone(redis_server)
    async with archiving(keep_hot=600) as client:
        ids += [(await finished(client, "new", tenant=f"t{number % 2}")).id for number in range(7, 14)]
        ids.append((await client.submit("agent", "later", tenant="t0", delay=600)).id)
        await stored(client)
        assert [run.id for run in (await client.runs(tenant="t1")).runs] == ids[1::2][::-1]
        assert [run.id for run in (await client.runs(status="queued")).runs] == ids[-1:]
        exported = [json.loads(journal.splitlines()[0])["run_id"] async for journal in client.fleet.journals()]
        assert exported == ids[:-1]
        page = await client.runs(limit=3)
    async with archiving() as client:
        await gone(redis_server)
        listed = page.runs
        while page.cursor:
            page = await client.runs(limit=3, cursor=page.cursor)
            listed += page.runs
        assert [run.id for run in listed] == ids[::-1]
        between = await client.runs(since=listed[5].created_at, until=listed[2].created_at)
        assert between.runs == listed[3:6]


async def test_an_export_that_follows_misses_nothing_however_late_it_reads(archiving, redis_server):
    async with archiving() as client, aclosing(client.fleet.journals(status="completed", follow=True)) as journals:
        first = await finished(client, "first")
        assert first.id.encode() in await anext(journals)
        runs = await client.submit_many({"agent": "agent", "input": text} for text in ["fail", *"x" * 120])
        await asyncio.gather(*(run.result(30) for run in runs))
        await gone(redis_server)
        ids = [json.loads((await anext(journals)).splitlines()[0])["run_id"] for _ in range(120)]
        assert sorted(ids) == sorted(run.id for run in runs[1:])
        last = await finished(client, "last")
        assert last.id.encode() in await anext(journals)


@pytest.mark.parametrize("settings", [{}, {"archive": None}], ids=["archive", "none"])
async def test_a_named_export_goes_on_where_it_stopped(archiving, settings):
    async with archiving(**settings) as client:
        for text in ("before", "after"):
            run = await finished(client, text)
            async with aclosing(client.fleet.journals(follow=True, name="warehouse")) as journals:
                assert run.id.encode() in await anext(journals)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(journals), 0.3)


async def test_an_archived_run_has_one_retry(archiving, redis_server):
    async with archiving() as client:
        run = await finished(client, "fail", thread="chat", stream=True)
        await gone(redis_server)
        retries = await asyncio.gather(run.retry(), run.retry())
        await retries[0].result(30)
        await gone(redis_server)
        assert {one.id for one in (*retries, await run.retry())} == {(await run.info()).retried_as}
        assert len((await client.runs()).runs) == 2


async def test_a_damaged_journal_is_not_retried_from_the_archive(archiving, redis_server):
    async with archiving(archive=None) as client:
        run_id = (await finished(client, "fail")).id
    redis_server.redis.xdel(f"runlane:events:{run_id}", "2-0")
    async with archiving() as client:
        await gone(redis_server)
        with pytest.raises(ConflictError):
            await client.get_run(run_id).retry()


async def test_a_key_stops_a_repeat_for_its_time_and_then_overwrites_nothing(archiving, redis_server):
    async with archiving() as client:
        run = await finished(client, "one", idempotency_key="k")
        await gone(redis_server)
        assert (await (await client.submit("agent", "one", idempotency_key="k")).result()).output == "I heard one"
        with pytest.raises(ConflictError):
            await client.submit("agent", "two", idempotency_key="k")
        assert len((await client.runs()).runs) == 1

        assert 86_000 < redis_server.redis.ttl(f"runlane:run:{run.id}") <= 86_400
        redis_server.redis.pexpire(f"runlane:run:{run.id}", 0)
        await finished(client, "two", idempotency_key="k")
        await gone(redis_server)
        assert [(one.id, one.preview) for one in (await client.runs()).runs] == [(run.id, "two"), (run.id, "one")]
        assert (await run.result()).output == "I heard two"


@pytest.mark.parametrize("keep_hot", [0, 600])
async def test_deleting_reaches_both_stores(archiving, redis_server, keep_hot):
    async with archiving(keep_hot=keep_hot) as client:
        run = await client.submit("agent", "delegate", thread="chat", idempotency_key="k")
        await run.wait(30)
        await run.approve((await run.pending())[0].id)
        await run.result(30)
        await (stored(client) if keep_hot else gone(redis_server))
        await run.delete()
        await client.delete_thread("chat")
        assert (await client.runs()).runs == []
        for again in (run.delete, partial(client.delete_thread, "chat"), partial(client.get_thread, "chat")):
            with pytest.raises(NotFoundError):
                await again()
        anew = await finished(client, "anew", thread="chat", idempotency_key="k")
        assert (await anew.result()).output == "I heard anew"


async def test_a_result_stays_until_every_group_has_acknowledged_it(archiving, redis_server):
    async with archiving() as client, aclosing(client.results("billing")) as results:
        delivery = asyncio.ensure_future(anext(results))
        await eventually(lambda: redis_server.redis.exists("runlane:results"))
        runs = [await finished(client, text) for text in ("pending", "unread")]
        await gone(redis_server)
        assert redis_server.redis.xlen("runlane:results") == 2
        for run in runs:
            delivered = await (delivery if run is runs[0] else anext(results))
            assert delivered.result.run_id == run.id
            await delivered.ack()
        await eventually(lambda: redis_server.redis.xlen("runlane:results") == 0)


async def test_a_ticket_still_names_the_question_that_it_answered(archive_url, redis_server):
    async with embedded(shop.app, redis=redis_server.url, archive=archive_url, keep_hot=0) as client:
        asking = await client.submit("agent", "ask_user Which?", thread="chat")
        [question] = await eventually(asking.pending)
        answer = await finished(client, "That one.", thread="chat", on_busy="steer")
        await gone(redis_server)
        assert (await client.get_run(answer.ticket).info()).answered == question.id


async def test_namespaces_share_nothing_in_one_archive(archiving, redis_server):
    async with archiving(namespace="one") as one, archiving(namespace="two") as two:
        for client, text in ((one, "a"), (two, "b")):
            await finished(client, text, thread="chat", idempotency_key="k")
        await gone(redis_server)
        assert [thread.preview for thread in (await two.threads(prefix="")).threads] == ["b"]
        await one.get_run((await one.runs()).runs[0].id).delete()
        assert [run.preview for run in (await two.runs()).runs] == ["b"]
        assert (await (await finished(one, "c", thread="chat")).result()).output == "I heard a and c"


async def test_every_interface_reads_the_archive(archiving, archive_url, redis_server):
    async with archiving() as client:
        run = await finished(client, "hello", thread="chat")
        await gone(redis_server)

    with SyncClient(redis_server.url, archive=archive_url) as blocking:
        assert blocking.get_run(run.id).result().output == "I heard hello"

    where = ["--redis", redis_server.url, "--archive", archive_url]
    for command in (["show", run.id], ["wait", run.id], ["tail", run.id], ["export"], ["thread", "show", "chat"]):
        done = await asyncio.to_thread(CliRunner().invoke, command_line, [*command, *where])
        assert (done.exit_code, "I heard hello" in done.output) == (0, True), done.output

    settings = GatewaySettings(redis=redis_server.url, archive=archive_url, port=0, api_key="admin-secret")
    async with serving(settings) as gateway, aiohttp.ClientSession(gateway.url) as session:
        for path in (f"runs/{run.id}", f"runs/{run.id}/events", f"runs/{run.id}/timeline", "threads/chat"):
            response = await session.get(f"/v1/{path}", headers={"authorization": "Bearer admin-secret"})
            assert "I heard hello" in await response.text(), path


async def test_a_client_without_the_archive_submits_and_is_told_what_it_cannot_do(archiving, redis_server):
    async with Client(redis_server.url) as bare:
        async with archiving(keep_hot=600):
            run = await bare.submit("agent", "hello", thread="chat")
            await until_event(run, "run.finished")
            for partial_act in (run.delete(), bare.delete_thread("chat"), anext(bare.fleet.journals())):
                with pytest.raises(ArchiveError, match="RUNLANE_ARCHIVE"):
                    await partial_act
        async with archiving():
            await gone(redis_server)
        with pytest.raises(NotFoundError, match="has an archive"):
            await run.result()
        with pytest.raises(ArchiveError, match="has an archive"):
            await bare.get_thread("chat")


async def test_a_callback_is_answered_the_same_after_its_run_has_left(archiving, redis_server):
    async with archiving() as client:
        run = await client.submit("agent", "export", tenant="acme")
        callback_id = (await until_event(run, "tool.deferred")).callback_id
        await client.resolve(callback_id, "done", tenant="acme")
        await run.result(30)
        await gone(redis_server)
        await client.resolve(callback_id, "done", tenant="acme")
        with pytest.raises(ConflictError, match="another outcome"):
            await client.resolve(callback_id, "other", tenant="acme")
        for wrong, tenant in [(callback_id, None), (callback_id[:-1], "acme")]:
            with pytest.raises(NotFoundError):
                await client.resolve(wrong, "done", tenant=tenant)


@pytest.mark.parametrize("keep_hot", [0, 600])
async def test_a_retry_leaves_alone_another_tenants_run_with_the_same_id(archiving, redis_server, keep_hot):
    async def fail_as(client, tenant):
        job = {"f": "run_agent", "a": [{"agent": "agent", "input": "fail", "tenant": tenant}], "k": {}, "et": 1}
        redis_server.redis.delete("runlane:run:job-1", "arq:result:job-1")  # as their time would
        redis_server.redis.set("arq:job:job-1", json.dumps(job | {"t": None}))
        redis_server.redis.zadd("runlane:queue:default", {"job-1": 1})
        await eventually(lambda: redis_server.redis.exists("arq:result:job-1"))

    async with archiving() as client:
        await fail_as(client, "acme")
        await gone(redis_server)
    async with archiving(keep_hot=keep_hot) as client:
        await fail_as(client, "zeta")
        await (stored(client) if keep_hot else gone(redis_server))
        for tenant in ("acme", "zeta"):
            retry = await client.get_run("job-1", tenant=tenant).retry()
            assert (await retry.result(30)).tenant == tenant
            await stored(client)
