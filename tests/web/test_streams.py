import asyncio
import socket
from contextlib import AsyncExitStack

import aiohttp

from runlane.schemas import parse_event, streamed_text
from runlane.worker import Agent
from runlane.worker.models import ModelError
from runlane.worker.testing import ScriptedModel, embedded
from tests.support.processes import RedisServer
from tests.support.runs import eventually
from tests.web.support import Api, messages, obedient_app


async def open_streams(api):
    metrics = (await api.get("/metrics")).text.splitlines()
    return next(float(line.split()[1]) for line in metrics if line.startswith("runlane_gateway_streams"))


async def test_a_stream_resumes_from_any_id_and_ends_cleanly(api):
    run = await api.run("a\u2028b\n\ndata: c", stream=True)
    address = f"/v1/runs/{run['id']}/events"
    events = await api.events(address)
    assert [event["cursor"] for event in events] == [str(seq) for seq in range(1, len(events) + 1)]
    assert events[-1]["output"] == "You said a\u2028b\n\ndata: c"

    for seen, event in enumerate(events[:-1], 1):
        assert await api.events(f"{address}?after={event['cursor']}") == events[seen:]
        assert await api.events(f"{address}?after=0", headers={"Last-Event-ID": event["cursor"]}) == events[seen:]
    assert (await api.get(address, headers={"Last-Event-ID": events[-1]["cursor"]})).status == 204
    assert (await api.get(address, headers={"Last-Event-ID": "yesterday"})).status == 422


async def test_a_reader_whose_cursor_was_trimmed_is_told_of_the_gap(api, redis_server):
    await api.run("one")
    async with api.open("GET", "/v1/traces") as feed:
        cursor = (await anext(messages(feed)))["cursor"]
    second = await api.run("two")
    redis_server.redis.xtrim("runlane:traces", maxlen=4, approximate=False)

    async with api.open("GET", "/v1/traces", headers={"Last-Event-ID": cursor}) as feed:
        gap, following = await anext(events := messages(feed)), await anext(events)
    assert (gap["type"], gap["missed"]) == ("gap", 3)
    assert (following["type"], following["run_id"]) == ("run.started", second["id"])


async def test_text_rebuilt_from_a_stream_that_dropped_equals_the_answer(bare_api, serve):
    def drop(request):
        for word in range(5):
            request.on_text(f"{word} ")
        return ModelError("The connection dropped.", "transient", retry_after=0.01)

    await serve(Agent("agent", model=ScriptedModel([drop, "The whole answer."])))
    run = (await bare_api.post("/v1/runs", {"agent": "agent", "input": "x", "stream": True})).json
    lines = (await bare_api.get(f"/v1/runs/{run['id']}/events")).text.split("\n")
    events = [parse_event(line[6:].encode()) for line in lines if line.startswith("data: ")]

    assert "model.retried" in [event.type for event in events]
    assert streamed_text(events) == events[-1].output == "The whole answer."


async def test_idle_readers_share_connections_and_hold_up_nothing(api, client, redis_server):
    idle = await client.submit_many([{"agent": "agent", "input": "x", "delay": 3600}] * 50)
    async with AsyncExitStack() as stack:
        readers = [await stack.enter_async_context(api.open("GET", f"/v1/runs/{run.id}/events")) for run in idle * 3]
        assert await open_streams(api) == 150
        assert (await api.run("hello"))["status"] == "completed"
        assert redis_server.redis.info("clients")["connected_clients"] < 40

        await idle[0].cancel()
        for reader in readers[::50]:
            assert [event async for event in messages(reader)][-1]["status"] == "cancelled"

    async def all_gone():
        return await open_streams(api) == 0 and not redis_server.redis.pubsub_channels("runlane:events:*")

    await eventually(all_gone)


async def test_a_reader_that_never_reads_holds_up_no_other(api):
    run = await api.run("x" * 3_000_000)  # in three events: more than the sockets' buffers hold
    address = f"/v1/runs/{run['id']}/events"
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", int(api.url.rpartition(":")[2])))
        stalled.sendall(f"GET {address} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer admin-secret\r\n\r\n".encode())
        await eventually(lambda: open_streams(api))

        assert "run.finished" in (await api.get(address)).text
        assert await open_streams(api) == 1


async def test_a_quiet_stream_is_kept_alive_and_streams_are_limited_by_key(gateway):
    async with gateway(keep_alive=0.02, max_streams=1) as api, api.open("GET", "/v1/traces") as feed:
        assert [await feed.content.readuntil(b"\n\n") for _ in range(3)] == [b": keep-alive\n\n"] * 3
        refused = await api.get("/v1/traces")
        assert (refused.status, refused.message) == (429, "This key is at its limit of 1 open streams.")
        async with api.open("GET", "/v1/traces", "read") as other:
            assert other.status == 200


async def test_stopping_ends_streams_and_answers_long_polls(gateway, client, redis_server):
    run = await client.submit("agent", "x")
    async with aiohttp.ClientSession() as session:
        async with gateway() as served:
            api = Api(session, served.url)
            polling = asyncio.create_task(api.get(f"/v1/runs/{run.id}?wait=300"))
            stream = await api.open("GET", f"/v1/runs/{run.id}/events")
            await eventually(lambda: redis_server.redis.pubsub_channels("runlane:settled:*"))
        assert await stream.read() == b": keep-alive\n\n"
        assert (await polling).json["status"] == "queued"


async def test_the_gateway_and_its_readers_outlast_redis(gateway, tmp_path):
    with RedisServer(tmp_path) as redis:
        async with gateway(redis=redis.url) as api, api.open("GET", "/v1/traces") as feed:
            await eventually(lambda: redis.redis.pubsub_channels("runlane:traces"))
            redis.kill()
            ready, alive, runs, metrics = await asyncio.gather(
                *map(api.get, ("/readyz", "/healthz", "/v1/runs", "/metrics"))
            )
            assert [reply.status for reply in (ready, alive, runs, metrics)] == [503, 200, 503, 200]
            assert runs.headers["retry-after"] == "5"

            redis.start()
            async with embedded(obedient_app(), redis=redis.url):
                run = await api.run("hello")
            assert (await anext(messages(feed)))["run_id"] == run["id"]
