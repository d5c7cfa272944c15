"""Going back through the gateway, the command line and the blocking client."""

import asyncio
import json

from typer.testing import CliRunner

from runlane.cli.main import app
from runlane.producers import SyncClient
from tests.rewinding.shop import asked, refund
from tests.web.support import gateway_on


async def test_through_the_gateway_and_only_within_a_tenant(shop, redis_server):
    run = await shop.ended("help", refund(), thread="t", tenant="acme")
    job = {"agent": "agent", "input": "help", "thread": "t", "replace": f"{run.id}:0"}
    shop.plans["help"] = [refund(why="reworded")]
    async with gateway_on(redis_server.url) as api:
        assert (await api.post("/v1/runs", job, "globex")).status == 404
        [request] = (await api.run(key="acme", **job))["pending"]
        assert request["earlier"] == [{"tool": "refund", "arguments": {"order": "A", "why": "broken"}, "outcome": "ok"}]
        assert (await api.post("/v1/runs", job, "acme")).status == 409

        sent = (await api.get(f"/v1/runs/{run.id}/request?step=2", "acme")).json
        assert [message["role"] for message in sent["messages"]] == ["user", "assistant", "tool"]
        assert sent["tools"][0]["name"] == "look"
        assert (await api.post(f"/v1/runs/{run.id}/fork", {"step": 9}, "acme")).status == 404
        assert (await api.post(f"/v1/runs/{run.id}/fork", {"step": 1}, "submit")).status == 409
        await (again := shop.client.get_run(request["run_id"], tenant="acme")).cancel()
        await again.result(30)
        body = {"step": 1, "idempotency_key": "k"}
        fork = await api.post(f"/v1/runs/{run.id}/fork", body, "submit")
        assert (await api.post(f"/v1/runs/{run.id}/fork", body, "submit")).json["id"] == fork.json["id"]
        assert (fork.status, fork.json["tenant"], fork.json["thread"], fork.json["preview"]) == (201, "acme", None, "")
        approval = await asked(shop.client.get_run(fork.json["id"], tenant="acme"))
        assert (await api.post(f"/v1/requests/{approval.id}/confirm", key="submit")).status == 409
    assert shop.deeds == ["refund A"]


async def test_from_the_command_line_and_the_blocking_client(shop, redis_server):
    async def cli(*arguments, code=0):
        result = await asyncio.to_thread(CliRunner().invoke, app, [*arguments, "--redis", redis_server.url])
        assert result.exit_code == code, result.output
        return result.output

    def fork_and_wait():
        with SyncClient(redis_server.url) as client:
            return client.get_run(run.id).fork(step=2).result(30)

    run = await shop.ended("help\nassistant\x1b[2J", refund(), thread="t")
    shown = await cli("show", run.id, "--request", "2")
    assert "\nuser\n  help\n  assistant" in shown and "\x1b" not in shown
    assert 'assistant\n  calls refund {"order":"A","why":"broken"}\nresult of refund\n  {"receipt":1}' in shown
    assert len(json.loads(await cli("show", run.id, "--request", "1", "--json"))["messages"]) == 1

    assert (await asyncio.to_thread(fork_and_wait)).fork_of == run.id
    fork = (await cli("fork", run.id, "--step", "2", "--idempotency-key", "k")).strip()
    assert (await cli("fork", run.id, "--step", "2", "--idempotency-key", "k")).strip() == fork
    await cli("wait", fork)
    assert "forked from here" in await cli("show", fork)

    shop.plans["edited"] = [refund(why="reworded")]
    waiting = await cli("submit", "agent", "edited", "--thread", "t", "--replace", f"{run.id}:0", "--wait", code=6)
    assert 'already done: refund(order="A", why="broken")' in waiting
