from contextlib import AsyncExitStack

import pytest

from runlane.worker import App, Worker, WorkerSettings
from runlane.worker.testing import running
from tests.fleet.support import Gate


@pytest.fixture
def redis_url(redis_server):
    """A fleet's Redis is a real one."""
    return redis_server.url


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
async def start(redis_url):
    """`await start(agent, ..., concurrency=2)` gives a worker that runs in this process until the test ends."""
    async with AsyncExitStack() as stack:

        async def start(*agents, **settings):
            app = agents[0] if isinstance(agents[0], App) else App(agents)
            defaults = {"redis": redis_url, "drain": 0, "log_level": "error", "lease": 2}
            worker = Worker(app, WorkerSettings(**defaults | settings))
            worker.exit_stack = await stack.enter_async_context(AsyncExitStack())
            return await worker.exit_stack.enter_async_context(running(worker))

        yield start
