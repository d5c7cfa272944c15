"""Runs that depend on each other, on different workers."""

import asyncio

import pytest

from runlane.producers import Client
from runlane.schemas import ConflictError
from tests.chaos.leftovers import leftovers
from tests.chaos.scripts import call, script
from tests.crashes.steps import PATIENT, completes, outcomes, submit, until_asked, until_done
from tests.support.runs import events_of, eventually, until_event


@pytest.mark.parametrize("on_busy", ["queue", "reject", "interrupt"])
async def test_two_messages_reach_one_thread_at_once(rig, on_busy):
    for _ in range(2):
        await rig.worker(lease=PATIENT)
    async with Client(rig.url) as other:
        sent = await asyncio.gather(
            *(
                client.submit("clerk", script(name, call("look", name, until="go")), thread="chat", on_busy=on_busy)
                for name, client in {"a": rig.client, "b": other}.items()
            ),
            return_exceptions=True,
        )
    names = {run.id: name for run, name in zip(sent, "ab", strict=True) if not isinstance(run, ConflictError)}
    rig.ledger.raise_flag("go")
    results = {run_id: await rig.client.get_run(run_id).result(30) for run_id in names}

    order = (await rig.client.get_thread("chat")).runs
    expected = {"queue": ["completed", "completed"], "reject": ["completed"], "interrupt": ["cancelled", "completed"]}
    assert [results[run_id].status for run_id in order] == expected[on_busy]
    *earlier, last = (names[run_id] for run_id in order)
    assert [asked.earlier for asked in rig.model.asked[last]] == [tuple(earlier)] * 2
    assert not rig.model.rejected


async def test_a_parent_is_cancelled_while_its_child_runs_on_another_worker(rig, redis_server):
    first = await rig.worker(lease=PATIENT, drain=60)
    task = script("child", call("pay", "bill"), call("pay", "never"), hold=2)
    parent = await submit(rig, "parent", call("helper", input=task), hold=1)
    await until_asked(rig, "parent", 1)
    first.stop()  # it finishes the parent's turn, and takes nothing new
    second = await rig.worker(lease=PATIENT)
    rig.model.relent("parent")
    await until_asked(rig, "child", 2)
    child = rig.client.get_run((await until_event(parent, "tool.started")).child)

    assert await parent.cancel()
    result = await parent.result(30)
    rig.model.relent("child")

    assert [(await events_of(run, "run.started"))[0].worker for run in (parent, child)] == [first.name, second.name]
    assert (result.status, outcomes(result)) == ("cancelled", [("pay", "ok")])
    assert (await child.result(30)).status == "cancelled"
    assert (rig.model.steps("parent"), rig.model.steps("child")) == ([1], [1, 2])
    assert not leftovers(redis_server.redis)


async def test_a_parent_that_dies_after_starting_its_child_does_not_start_another(rig):
    doomed = await rig.process()
    turn = [call("helper", input=script("child", call("pay", "bill"))), call("look", "page", until="after")]
    parent = await submit(rig, "parent", turn)
    child = rig.client.get_run((await until_event(parent, "tool.started", tool="helper")).child)
    await completes(child, "child")
    doomed.kill()
    rig.ledger.raise_flag("after")
    await rig.worker()

    assert outcomes(await completes(parent, "parent")) == [("pay", "ok")]
    assert rig.model.steps("child") == [1, 2]
    assert len((await rig.client.runs()).runs) == 2


async def test_a_message_is_not_spent_on_the_question_of_a_run_that_is_being_cancelled(rig):
    await rig.worker(lease=PATIENT)
    turn = [call("ask_user", question="Which?"), call("pay", "bill", until="go")]
    asker = await submit(rig, "asker", turn, job={"thread": "chat"})
    await until_done(rig, "bill")
    await eventually(asker.pending)
    await asker.cancel()
    following = await submit(rig, "following", job={"thread": "chat"})
    rig.ledger.raise_flag("go")

    await completes(following, "following")
