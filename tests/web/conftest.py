from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import pytest

from runlane.web import GatewaySettings, serving
from tests.web.support import KEYS, Api, obedient_app


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture
def gateway(redis_url):
    """`async with gateway(**settings) as api` serves on a real socket, in this process."""

    @asynccontextmanager
    async def gateway(**settings):
        defaults = {"redis": redis_url, "port": 0, "api_key": "admin-secret", "api_keys": KEYS}
        async with AsyncExitStack() as stack:
            session = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
            served = await stack.enter_async_context(serving(GatewaySettings(**defaults | settings)))
            yield Api(session, served.url)

    return gateway


@pytest.fixture
async def bare_api(gateway):
    """A gateway with no worker."""
    async with gateway() as api:
        yield api


@pytest.fixture
async def api(bare_api, serve):
    """A gateway, and a worker whose agent does as its input says."""
    await serve(obedient_app())
    return bare_api
