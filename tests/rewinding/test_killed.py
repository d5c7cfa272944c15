"""A real worker is killed in a run that has gone back."""

import asyncio
import signal

import pytest

from runlane.producers import Client
from runlane.worker.testing import embedded
from tests.rewinding.fragile import make_app
from tests.rewinding.shop import asked, outcomes


@pytest.mark.parametrize("how,kind", [("replace", "confirmation"), ("fork", "approval")])
async def test_one_refund_is_left_when_the_model_rewords_it_after_a_takeover(
    redis_server, start_worker, tmp_path, how, kind
):
    url, app = redis_server.url, make_app(tmp_path)
    (tmp_path / "steps").write_text("broken")
    async with Client(url) as client:
        async with embedded(app, redis=url):
            first = await client.submit("agent", "Refund it", thread="t")
            await first.result(30)
        (tmp_path / "steps").write_text("broken,notify,broken,it broke")
        (tmp_path / "doomed").touch()
        doomed = start_worker("tests.rewinding.fragile:app", url, env={"FRAGILE_FOLDER": str(tmp_path)}, lease=1)

        if how == "fork":
            run = await first.fork(1)
        else:
            run = await client.submit("agent", "Refund it", thread="t", replace=f"{first.id}:0")

        assert await asyncio.to_thread(doomed.process.wait, 30) == -signal.SIGKILL
        async with embedded(app, redis=url):
            request = await asked(run)
            assert (request.kind, request.earlier[0].arguments) == (kind, {"why": "broken"})
            await run.reject(request.id)
            assert [outcome for _, outcome in await outcomes(run)] == ["duplicate", "unknown", "duplicate", "refused"]

        assert [message.role for message in (await client.get_thread("t")).messages].count("user") == 1
    assert (tmp_path / "refunds").read_text() == "broken\n"


async def test_a_replacement_does_not_repeat_the_call_in_which_a_forks_worker_died(
    redis_server, start_worker, tmp_path
):
    url, app = redis_server.url, make_app(tmp_path)
    (tmp_path / "steps").write_text("first")
    async with Client(url) as client:
        async with embedded(app, redis=url):
            first = await client.submit("agent", "Refund it", thread="t")
            await first.result(30)
        (tmp_path / "steps").write_text("notify")
        (tmp_path / "doomed").touch()
        doomed = start_worker("tests.rewinding.fragile:app", url, env={"FRAGILE_FOLDER": str(tmp_path)}, lease=3)
        fork = await first.fork(1)
        assert await asyncio.to_thread(doomed.process.wait, 30) == -signal.SIGKILL

        run = await client.submit("agent", "Refund it", thread="t", replace=f"{first.id}:0")
        async with embedded(app, redis=url):
            assert await outcomes(run) == [("notify", "refused")]
            assert await outcomes(fork) == [("notify", "unknown")]
