import pytest

from tests.chaos.rig import Rig
from tests.crashes.steps import LEASE


@pytest.fixture
async def rig(redis_server, tmp_path):
    async with Rig(tmp_path, redis_server.url, lease=LEASE) as rig:
        yield rig
