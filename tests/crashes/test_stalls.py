"""Workers that are slow, blocked, frozen or cut off, and yet alive."""

import asyncio

from tests.chaos.leftovers import leftovers
from tests.chaos.scripts import call
from tests.crashes.steps import (
    completes,
    freeze,
    outcomes,
    published,
    submit,
    takeovers,
    thaw,
    until_asked,
    until_done,
    until_requeued,
)
from tests.support.runs import eventually, until_event

SHORT_LEASE = 1.5


async def test_tools_that_outlast_three_leases_or_block_the_loop_run_once(rig):
    busy = await rig.process(lease=SHORT_LEASE)
    slow = await submit(rig, "slow", call("pay", "slow", until="unblocked"))
    await until_done(rig, "slow")
    blocking = await submit(rig, "blocking", call("block", "blocking", seconds=3 * SHORT_LEASE))
    await until_done(rig, "blocking")
    await rig.worker()

    assert outcomes(await completes(blocking, "blocking")) == [("block", "ok")]
    rig.ledger.raise_flag("unblocked")
    assert outcomes(await completes(slow, "slow")) == [("pay", "ok")]
    assert [deed.action for deed in rig.ledger.deeds()] == ["slow", "blocking"]
    assert [await takeovers(run) for run in (slow, blocking)] == [0, 0]
    assert "block" in [entry["tool"] for entry in busy.log("loop.blocked")]


async def test_a_frozen_worker_that_wakes_after_a_takeover_does_nothing_more(rig, redis_server):
    sleeper = await rig.process()
    turns = {
        "pay": [call("look", "1", until="go"), call("pay", "pay")],
        "refund": [call("look", "2", until="go"), call("refund", "refund")],
        "wire": [call("look", "3", until="go"), call("wire", "wire")],
        "answer": [call("look", "4", until="go")],
    }
    runs = {name: await submit(rig, name, *turns[name]) for name in turns}
    for run in runs.values():
        await until_event(run, "tool.started")
    for tool in ("pay", "look"):  # the model's reply will be waiting for it when it wakes
        runs[f"then-{tool}"] = run = await submit(rig, f"then-{tool}", call(tool, f"then-{tool}"), hold=1)
        await until_event(run, "model.requested")
        await until_asked(rig, f"then-{tool}", 1)

    freeze(sleeper)
    rig.ledger.raise_flag("go")
    rig.model.relent("then-pay")
    rig.model.relent("then-look")
    await rig.worker()
    await runs["wire"].wait(30)
    await runs["wire"].approve((await runs["wire"].pending())[0].id)
    for name, run in runs.items():
        await completes(run, name)
    journals = [await run.history() for run in runs.values()]
    deeds, asked = rig.ledger.deeds(), [rig.model.steps(name) for name in runs]

    thaw(sleeper)
    await eventually(lambda: len(sleeper.log("run.lost")) == len(runs))
    assert [await run.history() for run in runs.values()] == journals
    assert rig.ledger.deeds() == deeds
    assert [rig.model.steps(name) for name in runs] == asked
    assert len(published(redis_server)) == len(runs)
    assert not leftovers(redis_server.redis)


async def test_a_stale_worker_is_refused_though_nobody_has_written_since(rig, redis_server):
    """Its `seq` is still right, so only the owner token tells that the run is no longer its own."""
    sleeper = await rig.process()
    run = await submit(rig, "run", call("pay", "bill"), hold=1)
    await until_event(run, "model.requested")
    await until_asked(rig, "run", 1)
    freeze(sleeper)
    rig.model.relent("run")
    await rig.worker(queue="another")
    await until_requeued(run)
    thaw(sleeper)
    assert outcomes(await completes(run, "run")) == [("pay", "ok")]
    assert len(sleeper.log("run.lost")) == 1
    assert rig.model.steps("run") == [1, 1, 2]
    assert len(rig.ledger.deeds()) == 1


async def test_a_worker_cut_off_from_redis_does_not_race_its_successor(rig, redis_server):
    proxy = rig.proxy(redis_server)
    await rig.worker(proxy.url)
    run = await submit(rig, "run", call("look", "first", until="go"), call("look", "second"))
    await until_event(run, "tool.started")
    proxy.block()
    await rig.worker()
    await eventually(lambda: takeovers(run))
    rig.ledger.raise_flag("go")
    await completes(run, "run")

    await asyncio.sleep(0.2)  # time for the first worker to do harm
    proxy.unblock()
    assert rig.model.steps("run") == [1, 2, 3]
    assert len(rig.ledger.deeds("second")) == 1
