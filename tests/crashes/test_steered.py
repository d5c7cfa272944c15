"""Real workers are killed around the moment at which a run takes a steering message."""

import os
import signal

from runlane.producers import Client
from runlane.worker import Agent, App, Middleware
from runlane.worker.testing import ScriptedModel, embedded
from tests.crashes.steps import LEASE, exit_code, takeovers
from tests.support.processes import WorkerProcess

MESSAGES = ["m0", "m1", "m2", "m3", "m4"]


def passes(point):
    if point == os.environ.get("DIE_AT"):
        os.kill(os.getpid(), signal.SIGKILL)


class Guard(Middleware):
    async def on_input(self, ctx, input):
        passes(f"screening {input}")
        return input


def reply(request):
    passes("replying")
    return " ".join(message.content for message in request.messages if message.role == "user")


app = App([Agent("agent", model=ScriptedModel([reply], repeat_last=True))], middleware=[Guard()])


async def test_each_message_is_in_the_thread_once_and_in_order(redis_server, tmp_path):
    async def send(*texts):
        return [await client.submit("agent", text, thread="t", on_busy="steer") for text in texts]

    async def work_until(point):
        """Return the messages that the run had taken when its worker died."""
        worker = WorkerProcess(f"{__name__}:app", redis_server.url, tmp_path / "log", {"DIE_AT": point}, lease=LEASE)
        try:
            assert await exit_code(worker) == -signal.SIGKILL
        finally:
            worker.kill()
        return [event.input for event in await sent[0].history() if event.type == "run.steered"]

    async with Client(redis_server.url) as client:
        sent = await send("m0", "m1", "m2")
        assert await work_until("screening m2") == ["m1"]
        sent += await send("m3")
        assert await work_until("replying") == ["m1", "m2", "m3"]
        sent += await send("m4")

        async with embedded(app, redis=redis_server.url):
            assert {(await one.result(30)).output for one in sent} == {" ".join(MESSAGES)}

        assert [one.content for one in (await client.get_thread("t")).messages if one.role == "user"] == MESSAGES
        assert await takeovers(sent[0]) == 2
