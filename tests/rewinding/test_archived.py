"""Going back works as well once runs and threads have left Redis."""

import pytest

from runlane.producers import Client
from runlane.schemas import NotFoundError
from runlane.schemas.errors import ArchiveError, ArchiveUnavailableError
from runlane.worker.models import ModelError
from runlane.worker.service import worker
from runlane.worker.testing import call, embedded
from tests.archive.support import gone
from tests.rewinding.shop import Shop, asked, ended, outcomes, refund
from tests.support.residue import in_archive, in_redis
from tests.support.runs import eventually


@pytest.fixture(autouse=True)
def _archive_without_delay(monkeypatch):
    monkeypatch.setattr(worker, "ARCHIVE_INTERVAL", 0.02)


@pytest.mark.parametrize("archive_url", ["sqlite"], indirect=True)
async def test_a_new_archive_keeps_the_list_of_forks_from_expiring(redis_server, archive_url):
    shop = Shop()
    async with embedded(shop.app, redis=redis_server.url) as shop.client:
        await ended(await (await shop.ended("hello", refund(), thread="t")).fork(1))
    [forks] = redis_server.redis.keys("*runlane:forks:*")
    assert redis_server.redis.ttl(forks) > 0
    async with embedded(shop.app, redis=redis_server.url, archive=archive_url, keep_hot=0):
        await gone(redis_server)
    assert redis_server.redis.ttl(forks) == -1


async def test_archived_runs_and_threads_go_back_and_erasure_finds_their_forks_on_a_new_redis(
    redis_server, archive_url
):
    shop, settings = Shop(), {"redis": redis_server.url, "archive": archive_url, "keep_hot": 0}
    async with embedded(shop.app, **settings) as shop.client:
        run = await shop.ended("my-private-words", refund(), call("invoice"), thread="t")
        await gone(redis_server)
        shop.plans["my-private-words"] = refund(), call("invoice"), call("ship", order="A")
        fork = await ended(await run.fork(2))
        assert await outcomes(fork) == [("refund", "ok"), ("invoice", "duplicate"), ("ship", "ok")]
        await gone(redis_server)

        again = await shop.ended("again", call("ship", order="A"), call("invoice"), thread="t", replace=f"{run.id}:0")
        await gone(redis_server)
        assert shop.deeds == ["refund A", "invoice", "ship A"]
        assert (await again.request(3)).messages == (sent := shop.model.requests[-1].messages)
        assert sent[-1].files[0].data == b"9 euros"

    redis_server.redis.flushall()
    async with embedded(shop.app, **settings) as client:
        await client.erase(thread="t")
        with pytest.raises(NotFoundError):
            await client.get_run(fork.id).info()
    assert not in_redis(redis_server.redis, "private-words") and not await in_archive(archive_url, "private-words")


@pytest.mark.parametrize("how", ["replace", "fork", "retry"])
async def test_what_an_archived_fork_did_is_not_repeated_on_a_new_redis(redis_server, archive_url, how):
    shop, settings = Shop(), {"redis": redis_server.url, "archive": archive_url, "keep_hot": 0}
    async with embedded(shop.app, **settings) as shop.client:
        run = await shop.ended("help", ModelError("Down."), thread="t")
        shop.plans["help"] = [refund()]
        await ended(await run.fork(1))
        await gone(redis_server)

    redis_server.redis.flushall()
    async with embedded(shop.app, **settings) as client:
        run = client.get_run(run.id)
        if how == "replace":
            again = await client.submit("agent", "help", thread="t", replace=f"{run.id}:0")
        else:
            again = await (run.fork(1) if how == "fork" else run.retry())
        assert (await outcomes(again), shop.deeds) == ([("refund", "duplicate")], ["refund A"])


async def test_nor_is_what_a_retry_did_after_the_first_fork(redis_server, archive_url):
    shop, settings = Shop(), {"redis": redis_server.url, "archive": archive_url, "keep_hot": 0}
    async with embedded(shop.app, **settings) as shop.client:
        run = await shop.ended("help", ModelError("Down."))
        fork = await ended(await run.fork(1))
        shop.plans["help"] = [refund()]
        await ended(await run.retry())
        await gone(redis_server)

    redis_server.redis.flushall()
    async with embedded(shop.app, **settings) as client:
        assert await outcomes(await client.get_run(fork.id).fork(1)) == [("refund", "duplicate")]


@pytest.mark.parametrize("archive_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_client_without_the_archive_does_not_go_back_past_forks(redis_server, archive_url, is_lost):
    shop, settings = Shop(), {"redis": redis_server.url, "archive": archive_url}
    async with embedded(shop.app, **settings, keep_hot=0) as shop.client:
        first = await shop.ended("help", refund(), thread="t")
        await ended(await first.fork(1))
        await gone(redis_server)
    if is_lost:
        redis_server.redis.flushall()
    async with embedded(shop.app, **settings, keep_hot=600) as shop.client, Client(redis_server.url) as client:
        run = client.get_run((await shop.ended("more", ModelError("Down."), thread="t")).id)
        for attempt in (run.retry, lambda: run.fork(1)):
            with pytest.raises(ArchiveError, match="has an archive"):
                await attempt()


@pytest.mark.parametrize("archive_url", ["sqlite"], indirect=True)
async def test_a_list_of_forks_is_kept_as_long_as_the_archive_keeps_them(redis_server, archive_url):
    shop, redis = Shop(), redis_server.redis
    settings = {"redis": redis_server.url, "archive": archive_url, "keep_hot": 0, "keep_archive": 3600}
    async with embedded(shop.app, **settings) as shop.client:
        run = await shop.ended("help")
        await ended(await run.fork(1))
        await gone(redis_server)
        [forks] = redis.keys("*runlane:forks:*")
        assert 3000 < redis.ttl(forks) <= 3600

    async with embedded(shop.app, **settings | {"keep_hot": 600}) as client:
        earlier = await ended(await client.get_run(run.id).fork(1))
        shop.plans["help"] = [call("wire", order="A")]
        await asked(await earlier.fork(1))
    async with embedded(shop.app, **settings):
        await eventually(lambda: not redis.keys(f"*runlane:events:{earlier.id}"))
        assert redis.ttl(forks) == -1


@pytest.mark.parametrize("archive_url", ["postgresql"], indirect=True)
async def test_going_back_waits_out_an_outage_of_the_archive(redis_server, archive_url, postgres_server):
    async def is_waiting():
        return "archive" in ((await again.info()).note or "")

    shop = Shop()
    async with embedded(shop.app, redis=redis_server.url, archive=archive_url, keep_hot=600) as shop.client:
        run = await shop.ended("help", refund(), thread="t")
        postgres_server.kill()
        try:
            with pytest.raises(ArchiveUnavailableError):
                await run.fork(1)
            again = await shop.client.submit("agent", "help", thread="t", replace=f"{run.id}:0")
            await eventually(is_waiting)
        finally:
            postgres_server.start()
        assert await outcomes(again) == [("refund", "duplicate")]
