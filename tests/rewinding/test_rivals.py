"""Two runs that go back in one thread are never at work together, since each could do the same new thing."""

import asyncio

import pytest

from runlane.broker.runs.rewinding import copying
from runlane.schemas import ConflictError
from runlane.worker import App, Middleware
from runlane.worker.models import ModelError
from runlane.worker.testing import call
from tests.rewinding.shop import Shop, asked, ended, outcomes, refund

WIRE = call("wire", order="B")


def regenerate(shop, run, *plan):
    return shop.submit("again", *plan, thread="t", replace=f"{run.id}:0")


async def test_a_replacement_cancels_a_fork_that_waits_and_is_told_what_it_did(shop):
    run = await shop.ended("help", thread="t")
    shop.plans["help"] = refund(), WIRE, call("invoice")
    request = await asked(fork := await run.fork(1))

    again = await ended(await regenerate(shop, run, refund(), call("invoice")))

    assert await outcomes(again) == [("refund", "duplicate"), ("invoice", "ok")]
    with pytest.raises(ConflictError):
        await fork.approve(request.id)
    result = await fork.result(30)
    assert (result.status, again.id in result.error) == ("cancelled", True)
    assert shop.deeds == ["refund A", "invoice"]


@pytest.mark.parametrize("step", [refund(), call("helper", input="pay")])
async def test_a_fork_at_work_begins_no_side_effect_once_a_replacement_has_begun(serve_real, step):
    reached, may_go_on = asyncio.Event(), asyncio.Event()

    class Hold(Middleware):
        async def around_tool(self, ctx, call, call_next):
            if call.name == "refund" and not reached.is_set():
                reached.set()
                await may_go_on.wait()
            return await call_next(call)

    shop = Shop()
    shop.client = await serve_real(App(shop.app.agents.values(), middleware=[Hold()]))
    run = await shop.ended("help", thread="t")
    shop.plans |= {"help": [step], "pay": [refund()]}
    fork = await run.fork(1)
    await reached.wait()

    await ended(await regenerate(shop, run, refund()))
    may_go_on.set()

    assert ((await fork.result(30)).status, shop.deeds) == ("cancelled", ["refund A"])


@pytest.mark.parametrize("is_retried", [False, True])
async def test_no_fork_starts_or_is_retried_while_its_thread_is_going_back(shop, is_retried):
    run = await shop.ended("help", ModelError("Down."), thread="t")
    failed = None if is_retried else await ended(await run.fork(1))
    again = await regenerate(shop, run, ModelError("Down.") if is_retried else WIRE)
    if is_retried:
        await ended(again)
        shop.plans["again"] = [WIRE]
        again = await again.retry()
    request = await asked(again)

    with pytest.raises(ConflictError, match=f"{again.id} has not ended"):
        await run.fork(1)
    if failed:
        with pytest.raises(ConflictError, match=f"{again.id} has not ended"):
            await failed.retry()

    await again.approve(request.id)
    await again.result(30)
    shop.plans["help"] = [WIRE]
    assert await outcomes(await ended(await (failed.retry() if failed else run.fork(1)))) == [("wire", "duplicate")]


async def test_no_fork_starts_while_a_retry_waits_its_turn_in_the_thread(shop):
    first = await shop.ended("hello", thread="t")
    failed = await shop.ended("help", ModelError("Down."), thread="t")
    request = await asked(turn := await shop.submit("more", WIRE, thread="t"))
    shop.plans["help"] = shop.plans["hello"] = [refund()]
    retry = await failed.retry()

    with pytest.raises(ConflictError, match=f"{retry.id} has not ended"):
        await first.fork(1)

    await turn.approve(request.id)
    await retry.result(30)
    assert await outcomes(await ended(await first.fork(1))) == [("refund", "duplicate")]


async def test_the_retry_of_a_fork_knows_what_the_thread_has_done_since(shop):
    run = await shop.ended("help", ModelError("Down."), thread="t")
    failed = await ended(await run.fork(1))
    await ended(await regenerate(shop, run, refund()))
    shop.plans["help"] = [refund()]

    assert await outcomes(await failed.retry()) == [("refund", "duplicate")]


async def test_a_fork_is_refused_if_a_whole_replacement_passes_while_it_is_prepared(shop, monkeypatch):
    run, start = await shop.ended("help", thread="t"), copying.start
    shop.plans["help"] = [refund()]

    async def start_late(*arguments):
        await ended(await regenerate(shop, run, refund()))
        return await start(*arguments)

    monkeypatch.setattr(copying, "start", start_late)
    with pytest.raises(ConflictError, match="at the same moment"):
        await run.fork(1)


async def test_a_fork_and_the_threads_ordinary_turns_leave_each_other_alone(shop):
    run = await shop.ended("help", thread="t")
    request = await asked(turn := await shop.submit("more", WIRE, thread="t"))
    shop.plans["help"] = [call("wire", order="C")]
    approval = await asked(fork := await run.fork(1))
    await turn.approve(request.id)
    await (await shop.submit("and more", thread="t")).result(30)

    await fork.approve(approval.id)

    assert await outcomes(fork) == [("wire", "ok")]
