import pytest

from runlane.examples.app import Deps, app
from runlane.examples.office import Office
from runlane.examples.store import Store
from runlane.worker.testing import embedded


@pytest.fixture
def deps():
    deps = Deps(Store(), Office())
    yield deps
    deps.store.close()


@pytest.fixture
async def client(redis_server, deps):
    async with embedded(app, deps=deps, redis=redis_server.url) as client:
        yield client
