import asyncio
import subprocess
import sys
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from runlane.schemas import Usage
from runlane.worker import Agent
from runlane.worker.models import Reply
from tests.support.processes import ROOT, require
from tests.support.runs import eventually

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Gate:
    """A model that answers only when it is let through."""

    name = "gate"

    def __init__(self):
        self.seen = []
        self.inside = 0
        self.usage = Usage(cost=0.0)
        self._passes = asyncio.Semaphore(0)
        self.agent = Agent("agent", model=self)

    def let_through(self, count=100_000):
        for _ in range(count):
            self._passes.release()

    async def until_seen(self, count):
        await eventually(lambda: len(self.seen) >= count)

    async def reply(self, request):
        self.seen.append(request.messages[-1].content)
        self.inside += 1
        try:
            await self._passes.acquire()
        finally:
            self.inside -= 1
        return Reply("Done.", usage=self.usage)


async def submit(client, count, agent="agent", input="Hello", **options):
    return await client.submit_many([{"agent": agent, "input": input, **options}] * count)


async def results_of(runs):
    return [await run.result(timeout=60) for run in runs]


async def until_queue(client, name="default", **fields):
    async def matching():
        queue = await client.fleet.queue(name)
        return all(getattr(queue, field) == value for field, value in fields.items()) and queue

    return await eventually(matching)


async def finish(worker):
    """Stop a worker in this process, and wait until it has made its last reports."""
    await worker.exit_stack.aclose()


def get(port, path):
    """The status and body, or (None, "") if nothing listens."""
    try:
        with _DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return None, ""


def samples(text, name, **labels):
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return [sample for sample in found if sample.name == name and labels.items() <= sample.labels.items()]


def total(text, name, **labels):
    return sum(sample.value for sample in samples(text, name, **labels))


def promtool(*arguments, input=None):
    done = subprocess.run([require("promtool"), *arguments], input=input, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr


def command(*arguments):
    return [sys.executable, "-m", "runlane.cli", *arguments]
