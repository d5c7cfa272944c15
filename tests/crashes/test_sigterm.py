"""SIGTERM: a worker finishes what it can, hands back the rest, and exits."""

import signal

from tests.chaos.scripts import call
from tests.crashes.steps import (
    PATIENT,
    completes,
    exit_code,
    outcomes,
    submit,
    takeovers,
    until_asked,
    until_done,
)
from tests.support.runs import eventually, until_event


async def test_runs_finish_within_the_drain_and_no_new_one_is_taken(rig):
    worker = await rig.process(lease=PATIENT, drain=60)
    run = await submit(rig, "old", call("pay", "bill", until="go"))
    await until_done(rig, "bill")
    worker.signal(signal.SIGTERM)
    await eventually(lambda: worker.log("worker.draining"))
    new = await submit(rig, "new")
    rig.ledger.raise_flag("go")

    assert outcomes(await completes(run, "old")) == [("pay", "ok")]
    assert await exit_code(worker) == 0
    assert (await new.info()).status == "queued"


async def test_the_rest_are_handed_back_at_no_cost(rig):
    """The lease is long, so nothing here can be waiting for it to run out."""
    worker = await rig.process(lease=PATIENT, drain=0)
    runs = {
        "asking": await submit(rig, "asking", call("pay", "before"), hold=2),
        "reading": await submit(rig, "reading", call("look", "page", until="go")),
        "paying": await submit(rig, "paying", call("pay", "bill", until="go")),
        "retrying": await submit(rig, "retrying", call("put", "file", until="go", flaky=True)),
    }
    await until_done(rig, "page", "bill", "file")
    await until_asked(rig, "asking", 2)
    worker.signal(signal.SIGTERM)
    await eventually(lambda: len(worker.log("run.handed_back")) == 2)
    rig.ledger.raise_flag("go")
    rig.model.relent("asking")
    assert await exit_code(worker) == 0

    await rig.worker()
    for name, run in runs.items():
        assert all(outcome == "ok" for _, outcome in outcomes(await completes(run, name)))
        assert await takeovers(run) == 0
    assert [len(rig.ledger.deeds(action)) for action in ("before", "bill")] == [1, 1]
    assert [rig.model.steps(name) for name in runs] == [[1, 2, 2], [1, 2], [1, 2], [1, 2]]


async def test_a_worker_exits_though_redis_is_away_and_a_thread_is_stuck(rig, redis_server):
    proxy = rig.proxy(redis_server)
    worker = await rig.process(proxy.url, drain=0)
    run = await submit(rig, "stuck", call("look_in_thread", "page", seconds=3600))
    await until_event(run, "tool.started")
    proxy.block()
    worker.signal(signal.SIGTERM)
    assert await exit_code(worker) == 0
