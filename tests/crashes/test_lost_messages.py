"""A connection drops just before Redis sees a request, or just after it has carried one out."""

import asyncio
from contextlib import closing

import pytest
import redis
import uvloop

from runlane.producers import Client
from tests.chaos.leftovers import leftovers
from tests.chaos.proxy import Proxy
from tests.chaos.scripts import call, script
from tests.crashes.steps import PATIENT, completes, outcomes, published, submit, takeovers, until_requeued
from tests.support.keys import keys
from tests.support.runs import events_of, eventually


@pytest.fixture
def proxy(rig, redis_server):
    return rig.proxy(redis_server)


@pytest.mark.parametrize("lose", ["lose_request", "lose_reply"])
@pytest.mark.parametrize("event", ["tool.started", "tool.finished", "run.finished"])
async def test_a_commit_fails_once(rig, proxy, redis_server, lose, event):
    worker = await rig.worker(proxy.url, lease=PATIENT)
    lost = getattr(proxy, lose)(event.encode())
    run = await submit(rig, "run", call("refund", "order"))

    assert outcomes(await completes(run, "run")) == [("refund", "ok")]
    # The result is out before the last commit's reply is lost, and before the worker sends that commit again.
    await eventually(lambda: lost.is_set() and not worker.fetcher.tasks)
    assert [asked.results for asked in rig.model.asked["run"]] == [(), ("refund did order",)]
    assert len(rig.ledger.deeds()) == 1
    history = await run.history()
    assert [one.seq for one in history] == list(range(1, len(history) + 1))
    assert [one.type for one in history].count(event) == 1
    assert published(redis_server) == [run.id]


async def test_the_reply_to_a_commit_that_starts_a_sub_agent_is_lost(rig, proxy, redis_server):
    await rig.worker(proxy.url, lease=PATIENT)
    lost = proxy.lose_reply(to=b'"spawn"')
    run = await submit(rig, "parent", call("helper", input=script("child", call("pay", "bill"))))

    assert outcomes(await completes(run, "parent")) == [("pay", "ok")]
    await eventually(lost.is_set)
    assert rig.model.steps("child") == [1, 2]
    assert len(published(redis_server)) == 2


async def test_the_reply_to_a_claim_is_lost(rig, proxy, redis_server):
    await rig.worker(proxy.url, lease=PATIENT)
    lost = proxy.lose_reply(containing=b"run_agent")
    run = await submit(rig, "run", call("pay", "bill"))

    await completes(run, "run")
    assert lost.is_set()
    assert (rig.model.steps("run"), await takeovers(run)) == ([1, 2], 0)
    assert not leftovers(redis_server.redis)


async def test_the_reply_to_taking_a_business_key_is_lost(rig, proxy):
    await rig.worker(proxy.url, lease=PATIENT)
    lost = proxy.lose_reply(containing=b"taken")
    run = await submit(rig, "run", call("refund", "order"))

    assert outcomes(await completes(run, "run")) == [("refund", "ok")]
    assert lost.is_set()


async def test_a_key_that_a_dead_worker_took_and_never_used_blocks_nobody(rig, proxy):
    doomed = await rig.process(proxy.url)
    lost = proxy.lose_reply(containing=b"taken", then_block=True)
    first = await submit(rig, "first", call("refund", "order"))
    await eventually(lost.is_set)
    doomed.kill()
    await rig.worker(queue="another")
    await until_requeued(first)
    second = await submit(rig, "second", call("refund", "order"), job={"queue": "another"})
    assert outcomes(await completes(second, "second")) == [("refund", "ok")]
    await rig.worker()
    assert outcomes(await completes(first, "first")) == [("refund", "duplicate")]
    assert len(rig.ledger.deeds()) == 1


async def test_the_replies_to_a_client_are_lost(rig, proxy, redis_server):
    """With no worker running, so that a cancel has to end the run by itself."""
    async with Client(proxy.url) as client:
        lost = [proxy.lose_reply(to=b"run_agent")]
        run = await client.submit("clerk", script("run"))
        lost.append(proxy.lose_reply(containing=b"yours"))
        assert await run.cancel()

        assert all(one.is_set() for one in lost)
        assert [(info.id, info.status) for info in (await client.runs()).runs] == [(run.id, "cancelled")]
    assert not leftovers(redis_server.redis)


async def test_a_cancelling_client_is_cut_off_for_longer_than_its_lease(rig, proxy, redis_server):
    run = await submit(rig, "run")
    async with Client(proxy.url) as client:
        lost = proxy.lose_request(b"run.finished", then_block=True)
        cancelling = asyncio.create_task(client.get_run(run.id).cancel())
        await eventually(lost.is_set)
        [holder] = (name for name in redis_server.redis.zrange(keys.LEASES, 0, -1) if name.startswith(b"client"))
        redis_server.redis.zadd(keys.LEASES, {holder: 0})  # as if its ten seconds had passed
        await rig.worker()
        assert (await run.result(30)).status == "cancelled"
        proxy.unblock()
        assert await cancelling
    assert published(redis_server) == [run.id]


async def test_busy_tasks_do_not_starve_the_others_of_a_connection(rig):
    run, order = await submit(rig, "run"), []

    async def ask_often(number):
        for _ in range(20):
            await run.info()
            order.append(number)

    await asyncio.gather(*(run.info() for _ in range(50)))  # opens the connections
    await asyncio.gather(*map(ask_often, range(50)))
    assert len(set(order[:500])) == 50


def test_a_connection_that_was_reset_a_moment_ago_is_dialled_again(redis_server):
    """On uvloop, which workers use, writing to it raises a RuntimeError."""

    async def ask_between_resets(proxy):
        async with Client(proxy.url) as client:
            for _ in range(6):
                assert (await client.runs()).runs == []
                proxy.drop_connections()
                await asyncio.sleep(0.01)

    with closing(Proxy(redis_server.port)) as proxy:
        uvloop.run(ask_between_resets(proxy))


async def test_the_approving_client_goes_straight_after_its_write(rig, proxy):
    await rig.worker(lease=PATIENT)
    run = await submit(rig, "run", call("wire", "rent"))
    await run.wait(30)
    [request] = await run.pending()

    async with Client(proxy.url) as approver:
        lost = proxy.lose_reply(to=request.id.encode(), then_block=True)
        with pytest.raises(redis.ConnectionError):
            await approver.get_run(run.id).approve(request.id, by="ann")

    assert lost.is_set()
    assert outcomes(await completes(run, "run")) == [("wire", "ok")]
    assert [event.by for event in await events_of(run, "input.received")] == ["ann"]
