"""Released and current clients and workers share one Redis, as they do during a rolling upgrade.

Each test runs twice, with `one` and `other` as the two versions in either order. To cover a new feature, take
`released` and `current` by name, and show that the released side reads its runs or leaves them alone.
"""

import asyncio
import json
from urllib.request import Request, urlopen

import pytest

from runlane.producers import Client
from runlane.schemas.messages import UserMessage
from runlane.worker import Agent, App, Blocked, ask_user
from runlane.worker.models import ModelError
from runlane.worker.testing import ScriptedModel, call, embedded
from tests.support.processes import RedisServer, wait_until
from tests.upgrade.ledger import Ledger
from tests.upgrade.plans import delegate, payment, plan
from tests.upgrade.receiver import receiving
from tests.upgrade.versions import RemoteError, Version, assert_includes
from tests.worker.middleware.support import Redact, hooks


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    return Ledger(tmp_path_factory.mktemp("ledger"))


@pytest.fixture(scope="module")
def released(released_tree, server, ledger):
    with Version("released", server.url, ledger) as version:
        yield version


@pytest.fixture(scope="module")
def current(server, ledger):
    with Version("current", server.url, ledger) as version:
        yield version


@pytest.fixture(autouse=True)
def clean_slate(server, ledger):
    server.redis.flushall()
    ledger.clear()


@pytest.fixture(params=["released first", "current first"])
def one(request, released, current):
    return released if request.param == "released first" else current


@pytest.fixture
def other(one, released, current):
    return current if one is released else released


def submit(version, *steps, agent="clerk", **options):
    return version.client.submit(agent, plan(*steps), tenant="acme", **options)


def outcomes(result):
    return [effect["outcome"] for effect in result["effects"]]


def approve(run, **options):
    [request] = wait_until(run.pending)
    run.approve(request["id"], by="dana", **options)


def test_both_clients_read_the_same(one, other, released, current, ledger):
    ledger.trouble.touch()
    options = {"thread": "chat", "metadata": {"ticket": 7}, "context": {"customer": 7}, "stream": True}
    with other.working():
        runs = [
            submit(one, {"look": {"order": "A"}}, delegate({"pay": payment("A")}), "Paid.", **options),
            submit(one, {"ship": {"order": "lost"}}),
            submit(one, "fail"),
            submit(one, {"pay": {"order": "invalid"}, "no_such_tool": {}}),
            submit(one, {"refund": payment("B")}),
            one.client.submit("instalments", "C", tenant="acme"),
        ]
        statuses = [run.wait()["status"] for run in runs[:5]]
        wait_until(lambda: runs[5].info()["status"] == "waiting")
    assert statuses == ["completed", "escalated", "failed", "completed", "waiting"]
    assert runs[0].result()["output"] == "Paid."

    def read(version):
        client, mine = version.client, [version.run(run) for run in runs]
        listed = client.runs()["runs"]
        histories = [client.get_run(run["id"], tenant="acme").history() for run in listed]
        return {
            "listed": [run | {"note": None} for run in listed],
            "histories": histories,
            "events": mine[0].events(after=2),
            "results": [run.result() for run in mine[:4]],
            "results group": client.results(version.name, take=5),
            "requests group": client.requests(version.name, take=1),
            "traces": client.traces(
                take=sum(event["type"] not in ("model.delta", "model.reasoning") for run in histories for event in run)
            ),
            "pending": client.pending(),
            "thread": client.get_thread("chat", tenant="acme"),
            "unknown keys": client.unknown_keys(),
            "tenants": client.fleet.tenants(),
        }

    by_the_release = read(released)
    assert all(by_the_release.values())
    assert_includes(read(current), by_the_release)


def test_a_client_settles_each_request_of_the_others_worker(one, other, ledger):
    asks = {"refund": payment("A"), "donate": payment("B"), "ask_user": {"question": "Which order?"}}
    with other.working():
        run = submit(one, asks, {"refund": payment("C")})
        wait_until(lambda: len(run.pending()) == 3)
        requests = {request["kind"]: request["id"] for request in run.pending()}
        run.approve(requests["approval"], by="dana", arguments={"amount": "7"})
        other.run(run).approve(requests["approval"], by="dana", arguments={"amount": "7"})  # the same decision
        with pytest.raises(RemoteError, match="ConflictError"):
            other.run(run).reject(requests["approval"])
        run.confirm(requests["confirmation"])
        run.answer(requests["question"], "Order D")
        [last] = wait_until(run.pending)
        run.reject(last["id"], "Too much.")
        output = run.result()["output"]
    assert [words for words in ["A: 7.50", "B: 20.40", "Order D", "Too much."] if words not in output] == []
    assert sorted(entry["order"] for entry in ledger.entries()) == ["A", "B"]


def test_a_released_workers_request_is_searched_and_its_edits_are_checked(released, current, ledger):
    with released.working():
        run = current.run(submit(released, {"refund": payment("A")}))
        [request] = wait_until(run.pending)
        assert current.client.search_requests(request["background"]["message"][:5], tool="refund")["total"] == 1
        with pytest.raises(RemoteError, match="true is not of type"):
            run.approve(request["id"], arguments={"rate": True})


def test_a_released_worker_carries_on_from_a_refused_edit(released, current, ledger):
    with current.working():
        run = submit(released, {"refund": payment("A")})
        [request] = wait_until(run.pending)
        run.approve(request["id"], arguments={"amount": True})  # which a released client does not check
        [again] = wait_until(run.pending)
        run.wait()
    with released.working():
        run.approve(again["id"])
        assert "A: 20.40" in run.result()["output"]
    assert len(ledger.entries()) == 1


async def test_a_run_that_a_current_worker_declines_goes_to_a_released_one(released, server, ledger):
    without_tools = App([Agent("clerk", model=ScriptedModel([]))])
    with released.working(concurrency=2):
        run = submit(released, {"refund": payment("A")})
        run.wait()
        async with embedded(without_tools, redis=server.url, concurrency=1000):
            await asyncio.sleep(0.1)
            await asyncio.to_thread(approve, run)
            assert (await asyncio.to_thread(run.result))["status"] == "completed"
    assert len(ledger.entries(order="A")) == 1


async def test_the_released_side_reads_a_run_under_middleware_and_leaves_it_alone(released, server):
    async def block(ctx, request, call_next):
        reply = await call_next(request.replace(messages=[*request.messages, UserMessage("Be brief.")]))
        if reply.tool_calls:
            return reply
        raise Blocked("Not here.")

    model = ScriptedModel([call(ask_user, question="Which?"), "That one."])
    app = App([Agent("clerk", model=model, tools=[ask_user])], middleware=[Redact(), hooks(around_model=block)])
    async with embedded(app, redis=server.url):
        run = submit(released, "Never.", thread="chat")
        await asyncio.to_thread(run.wait)
    with released.working():
        run.answer(run.pending()[0]["id"], "This")
        wait_until(lambda: "newer release" in (run.info()["note"] or ""))
    async with embedded(app, redis=server.url):
        result = await asyncio.to_thread(run.result)
    assert (result["status"], result["reason"], result["message"]) == ("escalated", "refusal", "Not here.")
    assert [event["type"] for event in run.history()][-2:] == ["model.retried", "run.finished"]
    assert released.client.get_thread("chat", tenant="acme")["messages"][-1]["content"] == "This"


async def test_a_released_worker_leaves_the_retry_of_a_run_that_was_screened_midway(released, server):
    model = ScriptedModel([call(ask_user, question="Which?"), ModelError("No.")])
    agents = [Agent("clerk", model=model, tools=[ask_user])]
    async with embedded(App(agents), redis=server.url) as client:
        await (run := await client.submit("clerk", "Hello")).wait(30)
    async with embedded(App(agents, middleware=[Redact()]), redis=server.url) as client:
        run = client.get_run(run.id)
        await run.answer((await run.pending())[0].id, "This")
        await run.result(30)
    async with Client(server.url) as client:
        retry = released.client.get_run((await client.get_run(run.id).retry()).id)
    with released.working():
        info = wait_until(lambda: ((now := retry.info())["note"] or now["finished_at"]) and now)
    assert "newer release" in (info["note"] or "")


def test_a_client_cancels_the_others_runs_in_each_state(one, other, ledger):
    ledger.trouble.touch()
    with other.working():
        delayed = submit(other, "Never.", delay=600)
        parked = submit(other, {"pay": payment("A")}, {"refund": payment("B")}, thread="chat")
        parent = submit(other, delegate({"refund": payment("C")}))
        running = submit(other, {"look": {"order": "stuck"}})
        wait_until(lambda: parked.pending() and parent.pending() and ledger.entries(order="stuck"))
        for run in (delayed, parked, parent, running):
            assert one.run(run).cancel("Changed my mind.")
            assert run.result()["status"] == "cancelled"
        wait_until(lambda: len(other.client.runs(status="cancelled")["runs"]) == 5)
        assert "tool: transfer A" in submit(other, "recall", thread="chat").result()["output"]
    assert (outcomes(parked.result())[0], other.client.pending()) == ("ok", [])


@pytest.mark.parametrize("retried_by", ["one", "other"])
def test_a_failed_run_is_retried_on_the_other_worker(one, other, ledger, retried_by):
    ledger.trouble.touch()
    with one.working():
        run = submit(one, {"pay": payment("A")}, "fail", thread="chat")
        assert run.result()["status"] == "failed"
    ledger.trouble.unlink()
    retry = {"one": one, "other": other}[retried_by].run(run).retry()
    with other.working():
        assert retry.result()["output"] == "transfer A: 20.40 to Malmö"
    assert one.run(run).retry().id == other.run(run).retry().id == retry.id
    assert ledger.versions(order="A") == [one.name]


def test_an_idempotency_key_names_one_run_for_both_clients(one, other):
    options = {"idempotency_key": "ticket-7", "context": {"b": 1, "a": 2.5}, "limits": {"steps": 3}, "thread": "chat"}
    assert submit(one, "Hello.", **options).id == submit(other, "Hello.", **options).id
    with pytest.raises(RemoteError, match="ConflictError"):
        submit(other, "Goodbye.", **options)


def test_a_consumer_group_is_shared(one, other):
    with one.working():
        ids = [submit(other, "Done.").result()["run_id"] for _ in range(3)]
    taken = one.client.results("billing", take=1) + one.client.results("billing", take=1, ack=False)
    taken += other.client.results("billing", reclaim_after=0, take=2)
    seen = [result["run_id"] for result in taken]  # one is reclaimed only after a millisecond, so it may come last
    assert (seen[:2], sorted(seen[2:])) == (ids[:2], sorted(ids[1:]))


def test_a_parked_run_passes_back_and_forth(one, other, ledger):
    with one.working():
        run = submit(other, {"pay": payment("A")}, {"refund": payment("B")}, {"refund": payment("C")})
        run.wait()
    approve(run)
    with other.working():
        run.wait()
    approve(run)
    with one.working():
        result = run.result()
    assert (result["status"], outcomes(result), result["usage"]["cost"]) == ("completed", ["ok"] * 3, 4 * 0.25)
    assert ledger.versions() == [one.name, other.name, one.name]


def test_a_thread_passes_back_and_forth(one, other, ledger):
    def say(version, *steps):
        with version.working():
            return submit(version, *steps, agent="forgetful", thread="chat").result()

    ledger.trouble.touch()
    say(one, {"look": {"order": "A"}, "pay": payment("lost")}, "Early words. " * 200)
    say(other, {"look": {"order": "B"}, "pay": payment("lost")}, "Middle words.")
    recalled = say(one, {"pay": payment("lost")}, "recall")["output"]

    assert "A summary of the early turns." in recalled
    assert "assistant: Middle words." in recalled
    assert "Early words." not in recalled
    assert ledger.versions(order="lost") == [one.name]
    thread = other.client.get_thread("chat", tenant="acme")
    assert (thread["state"], len(thread["runs"])) == ({"A": "seen", "B": "seen"}, 3)


def test_threads_are_listed_whoever_served_them_and_the_release_continues_an_imported_one(released, current):
    def listed():
        return [thread["name"] for thread in current.client.threads(tenant="acme")["threads"]]

    current.client.put_thread("imported", [{"role": "user", "content": "Imported words."}], tenant="acme")
    assert listed() == ["imported"]
    with current.working():
        submit(released, "recall", thread="by its client").result()
    with released.working():
        submit(released, "recall", thread="by both").result()
        assert listed() == ["by both", "by its client", "imported"]
        assert "Imported words." in submit(released, "recall", thread="imported").result()["output"]
    assert listed() == ["imported", "by both", "by its client"]
    released.client.delete_thread("by both", tenant="acme")
    assert listed() == ["imported", "by its client"]


def test_a_message_answers_or_waits_behind_the_others_run(one, other):
    with one.working():
        asking = submit(one, {"ask_user": {"question": "Which order?"}}, thread="chat")
        asking.wait()
    assert other.client.submit("clerk", "Order A", tenant="acme", thread="chat").id == asking.id
    behind = submit(other, "recall", thread="chat")
    with other.working():
        assert "assistant: Order A" in behind.result()["output"]


def test_business_keys_hold_across_workers(one, other, ledger):
    ledger.trouble.touch()
    with one.working():
        submit(one, {"ship": {"order": "A"}}, {"ship": {"order": "lost"}}).result()
    with other.working():
        result = submit(other, {"ship": {"order": "A"}}, {"ship": {"order": "lost"}}).result()
    assert outcomes(result) == ["duplicate", "refused"]
    assert "ship A" in result["output"]
    assert ledger.versions() == [one.name] * 2


def test_a_child_ends_on_one_worker_and_its_parent_on_the_other(one, other, ledger):
    ledger.trouble.touch()
    with one.working():
        parent = submit(one, delegate({"refund": payment("stuck")}), {"pay": payment("after")})
        parent.wait()
    approve(other.run(parent))
    with other.working():
        wait_until(ledger.entries)
        one.client.fleet.pause()  # so that this worker ends the child, and cannot take the parent
        ledger.trouble.unlink()
        wait_until(lambda: parent.info()["status"] == "queued")
    other.client.fleet.resume()
    with one.working():
        result = parent.result()
    assert (result["status"], outcomes(result), result["usage"]["cost"]) == ("completed", ["ok", "ok"], 5 * 0.25)
    assert ledger.versions() == [other.name, one.name]


def test_a_killed_workers_runs_are_taken_over(one, other, ledger):
    ledger.trouble.touch()
    with one.worker_process(lease=1):
        once = submit(other, {"pay": payment("stuck-once")})
        flow = other.client.submit("fulfil", "flow", tenant="acme")
        wait_until(lambda: ledger.entries(order="stuck-once") and ledger.entries(order="stuck-flow"))
    ledger.trouble.unlink()
    with other.working(lease=1):
        approve(one.run(flow))
        assert outcomes(flow.result()) == ["ok"] * 4
        assert once.result()["reason"] == "unknown_outcome"

    orders = ["stuck-once", "flow-paid", "flow-shipped", "stuck-flow", "flow-refunded"]
    by = [[one.name]] * 3 + [[one.name, other.name], [other.name]]
    assert [ledger.versions(order=order) for order in orders] == by
    assert len({entry["key"] for entry in ledger.entries(order="stuck-flow")}) == 1


def test_both_workers_share_a_queue(released, current, ledger):
    """Neither has the slots for all the calls that hang, so each must take its share."""
    ledger.trouble.touch()
    with released.working(concurrency=4), current.working(concurrency=4):
        for version in (released, current):
            assert len(version.client.fleet.workers()) == 2
        runs = [
            submit(version, {"pay": payment(f"stuck-{number}")}, delegate({"ship": {"order": f"shared-{number // 2}"}}))
            for number, version in enumerate([released, current] * 12)
        ]
        wait_until(lambda: len(ledger.entries()) == 8)
        assert sorted(ledger.versions()) == ["current"] * 4 + ["released"] * 4
        ledger.trouble.unlink()
        assert {run.result()["status"] for run in runs} == {"completed"}

    orders = [f"stuck-{number}" for number in range(24)] + [f"shared-{number}" for number in range(12)]
    assert sorted(entry["order"] for entry in ledger.entries()) == sorted(orders)
    for version in (released, current):
        fleet = version.client.fleet
        assert (fleet.queue()["ready"], fleet.tenant("acme")["running"]) == (0, 0)


def test_a_gateway_serves_the_others_runs(one, other, server):
    with receiving(200) as (hook, received), one.gateway(webhooks=[hook], api_key="key") as url, other.working():
        wait_until(lambda: server.redis.exists("runlane:results") and server.redis.xinfo_groups("runlane:results"))
        job = {"agent": "clerk", "input": plan("Served."), "tenant": hook["tenant"]}
        request = Request(f"{url}/v1/runs?wait=30", json.dumps(job).encode(), {"Authorization": "Bearer key"})
        with urlopen(request) as response:
            assert json.load(response)["result"]["output"] == "Served."
        wait_until(lambda: received)
    assert [body["data"]["output"] for body in received.values()] == ["Served."]


def test_a_released_worker_serves_lanes_that_were_set_aside(released, current, server):
    current.client.fleet.set_caps("acme", concurrency=0)
    with current.working():
        run = submit(current, delegate({"refund": payment("A")}), "Done.")
        wait_until(lambda: server.redis.keys("runlane:set-aside:*"))
    released.client.fleet.clear_caps("acme")
    with released.working():
        run.wait()
    approve(run)
    with current.working():
        assert run.result()["status"] == "completed"
    assert not [key for name in ("set-aside", "rotation", "lane") for key in server.redis.keys(f"runlane:{name}:*")]


def test_a_released_worker_leaves_a_run_with_secrets_alone(released, current, server):
    stock = {"agent": "clerk", "input": plan("Done."), "tenant": "acme", "v": 2, "secrets": {"token": "5ec2e7-91"}}
    with released.working():
        server.redis.set("arq:job:stock", json.dumps({"f": "run_agent", "a": [stock]}))
        server.redis.zadd("runlane:queue:default", {"stock": 1})
        run, cancelled = (submit(current, "Done.", secrets=stock["secrets"]) for _ in range(2))
        wait_until(lambda: "newer release" in (run.info()["note"] or ""))
        wait_until(lambda: server.redis.zscore("runlane:queue:default", "stock") != 1)
        assert released.client.get_run(cancelled.id, tenant="acme").cancel()
        assert (run.history(), server.redis.exists("runlane:run:stock")) == ([], 0)
    with current.working():
        wait_until(lambda: server.redis.exists("runlane:run:stock"))
        for run_id, status in ((run.id, "completed"), ("stock", "completed"), (cancelled.id, "cancelled")):
            assert released.client.get_run(run_id, tenant="acme").result()["status"] == status
            assert not server.redis.hexists(f"runlane:run:{run_id}", "secrets")


def test_the_released_side_leaves_a_deferred_call_alone(released, current, server, ledger):
    with current.working():
        runs = [submit(released, {"export": {"order": order}}, agent="exporter") for order in "AB"]
        wait_until(lambda: [run.info()["status"] for run in runs] == ["waiting"] * 2)
    resolved, cancelled = runs
    events = current.client.get_run(resolved.id, tenant="acme").history()
    [callback_id] = [event["callback_id"] for event in events if event["type"] == "tool.deferred"]
    with released.working():
        current.client.resolve(callback_id, "A.csv", tenant="acme")
        cancelled.cancel()
        for run in runs:
            wait_until(lambda run=run: b"newer release" in server.redis.hget(f"runlane:run:{run.id}", "note"))
    with current.working():
        assert resolved.result()["output"] == "A.csv"
        assert cancelled.result()["reason"] == "unknown_outcome"
    assert [event["type"] for event in resolved.history()][: len(events)] == [event["type"] for event in events]
    assert ledger.versions() == ["current"] * 2


def test_a_released_worker_carries_on_a_run_that_reported_progress(released, current):
    with current.working():
        run = submit(released, {"count": {}}, {"refund": payment("A")}, "Done.", agent="exporter")
        run.wait()
    approve(run)
    with released.working():
        assert run.result()["output"] == "Done."


def test_the_releases_runs_are_found_and_erased_and_its_readers_carry_on(released, current):
    current.client.fleet.set_caps("acme", daily_spend=500, monthly_spend=900, refuse=True)
    assert released.client.fleet.tenant("acme")["caps"]["daily_spend"] == 500
    with released.working():
        # In turn, so that the erased run is the oldest in the feed. The release cannot read past a hole in it.
        results = [submit(released, "Hello.", thread=f"chat-{n}", metadata={"customer": n}).result() for n in (7, 8)]
    assert [run["id"] for run in current.client.runs(metadata={"customer": 7})["runs"]] == [results[0]["run_id"]]
    assert current.client.erase(tenant="acme", metadata={"customer": 7}) == {"runs": 1, "threads": 1, "cancelled": 0}
    assert [run["id"] for run in released.client.runs()["runs"]] == [results[1]["run_id"]]
    assert released.client.traces(take=1)[0]["run_id"] == results[1]["run_id"]


def test_the_release_reads_runs_and_threads_with_files_and_its_workers_leave_them(released, current):
    parts = [{"type": "text", "text": plan("Done.")}, {"type": "file", "name": "a.pdf", "data": "JVBERg=="}]
    with released.working():
        run = current.client.submit("clerk", parts, tenant="acme", thread="t")
        wait_until(lambda: "newer release" in (run.info()["note"] or ""))
    with current.working():
        assert released.client.get_run(run.id, tenant="acme").result()["status"] == "completed"
    started = released.client.get_run(run.id, tenant="acme").history()[0]
    [message, _] = released.client.get_thread("t", tenant="acme")["messages"]
    assert message["content"] == started["job"]["input"]
    assert message["content"][1]["text"].startswith("[file a.pdf (application/pdf)")
    with released.working():
        later = submit(current, "Done.", thread="t")
        wait_until(lambda: "newer release" in (later.info()["note"] or ""))
    with current.working():
        assert later.result()["status"] == "completed"


def test_a_released_worker_beside_an_archive_loses_nothing(released, current, server, tmp_path):
    archive = {"archive": f"sqlite:///{tmp_path}/archive.db", "keep_hot": 0}
    with released.working():
        with current.working(**archive, queue="elsewhere"):
            first = submit(released, "First.", thread="chat")
            wait_until(lambda: not server.redis.exists(f"runlane:run:{first.id}"))
        [log] = server.redis.keys("runlane:thread:log:*")  # it stays while that worker lives
        assert server.redis.ttl(log) == -1
        second = submit(current, "Second.", thread="chat")
        wait_until(lambda: "newer release" in (second.info()["note"] or ""))
    with current.working(**archive):
        wait_until(lambda: not server.redis.keys("runlane:thread:*"))
        submit(released, "recall", thread="chat")
        wait_until(lambda: not server.redis.keys("runlane:thread:*") and not server.redis.keys("runlane:events:*"))

    async def read():
        async with Client(server.url, archive=archive["archive"]) as client:
            thread = await client.get_thread("chat", tenant="acme")
            return thread.runs, [await client.get_run(one, tenant="acme").result() for one in thread.runs]

    runs, results = asyncio.run(read())
    assert runs[:2] == [first.id, second.id]
    assert [result.output for result in results[:2]] == ["First.", "Second."]
    assert "First." in results[2].output
    assert "Second." in results[2].output


def test_a_released_reader_never_takes_reasoning_for_text(released, current):
    with current.working():
        run = submit(released, "Done.", stream=True)
        assert run.result()["output"] == "Done."
    texts = {event["type"]: event.get("text") for event in run.history()}
    assert (texts["model.reasoning"], texts["model.delta"], texts["model.replied"]) == (None, "Done.", "Done.")


def test_a_steering_message_runs_next_where_a_released_worker_has_the_run(released, current, ledger):
    ledger.trouble.touch()
    with released.working():
        first = submit(released, {"pay": payment("stuck")}, "First.", thread="chat")
        wait_until(ledger.entries)
        steered = submit(current, "Second.", thread="chat", on_busy="steer")
        ledger.trouble.unlink()
        assert (steered.id, first.result()["output"]) == (first.id, "First.")
        wait_until(lambda: len(released.client.get_thread("chat", tenant="acme")["runs"]) == 2)
    assert released.client.get_thread("chat", tenant="acme")["messages"][-1]["text"] == "Second."


def test_the_release_reads_a_steered_run(released, current):
    first = submit(released, "First.", thread="chat")
    submit(current, "Second.", thread="chat", on_busy="steer")
    with current.working():
        assert first.result()["status"] == "completed"
    assert "run.steered" in [event["type"] for event in first.history()]
    thread = released.client.get_thread("chat", tenant="acme")
    assert [message["role"] for message in thread["messages"]] == ["user", "user", "assistant"]


def test_the_current_side_goes_back_in_a_released_thread_which_a_released_worker_carries_on(released, current, ledger):
    pay = {"pay": payment("A")}
    with released.working():
        run = submit(released, pay, thread="chat")
        run.result()
        submit(released, "Dropped.", thread="chat").result()
        other = submit(released, {"pay": payment("B")}, thread="other")
        other.result()
        again = submit(current, pay, thread="chat", replace=f"{run.id}:0")
        fork = current.run(other).fork(1)
        wait_until(lambda: all("newer release" in (one.info()["note"] or "") for one in (again, fork)))
    with current.working():
        assert [outcomes(released.run(one).result()) for one in (again, fork)] == [["duplicate"]] * 2
    assert "run.forked" in [event["type"] for event in released.run(fork).history()]
    with released.working():
        recalled = submit(released, "recall", thread="chat").result()["output"]
    assert "have not been undone" in recalled and "Dropped." not in recalled
    assert [len(ledger.entries(order=order)) for order in "AB"] == [1, 1]
