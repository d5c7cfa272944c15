"""Threads are listed across both stores, and storing one never shortens it."""

import random

import pytest

from runlane.archive import threads
from runlane.broker.keys import thread_key
from runlane.producers import Client
from runlane.schemas import ArchiveError, ConflictError
from tests.archive.support import finished, gone
from tests.support.keys import keys
from tests.support.residue import in_archive, in_redis
from tests.threads.support import listed, names, said, words


async def test_a_listing_has_each_thread_once_as_they_move(archiving, archive_url, redis_server, monkeypatch):
    async with Client(redis_server.url, archive=archive_url) as client:
        for number in range(9):  # from before there is an archive, and with times that repeat
            await client.put_thread(f"user-{number % 2}/{number}", said(f"é {number}", 1 + number // 4), tenant="acme")
        await client.put_thread("user-0/theirs", said("hi", 2))
        everything, first = await listed(client), await client.threads(limit=5)

        async with archiving():
            await gone(redis_server)
        assert in_redis(redis_server.redis, "user-") == []
        assert first.threads + (await client.threads(cursor=first.cursor)).threads == everything
        for few in (0, 2000):
            monkeypatch.setattr(threads, "_FEW_ENOUGH_TO_SORT", few)
            mine = [one for one in everything if one.tenant and one.name.startswith("user-0/")]
            assert await listed(client, 2, tenant="acme", prefix="user-0/") == mine
            assert await names(client, prefix="user-") == ["user-0/theirs"]

        await client.put_thread("user-0/0", said("é 0", 1), tenant="acme")
        with pytest.raises(ConflictError):
            await client.put_thread("user-0/0", said("another"), tenant="acme")
        run = await client.submit("agent", "back", thread="user-0/0", tenant="acme")
        back, *rest = await listed(client, 2)
        assert (back.name, back.status, back.preview) == ("user-0/0", "active", "é 0")
        assert rest == [one for one in everything if one.name != "user-0/0"]
        async with archiving():
            await run.result(30)
            await gone(redis_server)
        assert await listed(client, 3) == [
            back.model_copy(update={"status": "idle", "run_id": None, "preview": "back"}),
            *rest,
        ]

        await client.erase(tenant="acme")
        assert await names(client) == ["user-0/theirs"]
        assert await in_archive(archive_url, "user-1") == []
    async with Client(redis_server.url, archive="") as bare:
        with pytest.raises(ArchiveError, match="has an archive"):
            await bare.threads()


@pytest.mark.parametrize("tenant", ["acme", None])
async def test_the_archive_pages_a_prefix_as_redis_did(archiving, archive_url, redis_server, monkeypatch, tenant):
    rng, prefixes = random.Random(7), ("", "a", "a1", "b")
    async with Client(redis_server.url, archive=archive_url) as client:
        for number in range(200):
            whose = rng.choice([tenant, tenant, tenant, "other"])
            await client.put_thread(f"{rng.choice('aaab')}{number}", said("hi", rng.randint(1, 28)), tenant=whose)
        expected = [await listed(client, tenant=tenant, prefix=prefix) for prefix in prefixes]
        async with archiving():
            await gone(redis_server)

        for few in (0, 12_000):
            monkeypatch.setattr(threads, "_FEW_ENOUGH_TO_SORT", few)
            assert [await listed(client, 3, tenant=tenant, prefix=prefix) for prefix in prefixes] == expected


@pytest.mark.parametrize("archive_url", ["sqlite"], indirect=True)
async def test_an_archived_thread_is_found_by_each_start_of_its_name(archiving, redis_server):
    odd = ["a", "A", "a%", "a_", "a\\", "a b", "é", "e\u0301", "a\U0010ffff", "a\U0010ffffb", "\U0010ffff" * 256]
    async with archiving() as client:
        for name in odd:
            await client.put_thread(name, said("hi", 5))
        await gone(redis_server)
        for prefix in ["\U0010ffff", *odd]:
            assert sorted(await names(client, 3, prefix=prefix)) == sorted(one for one in odd if one.startswith(prefix))


async def test_a_log_that_has_diverged_is_joined_with_the_archives(archiving, redis_server):
    """As when Redis is restored, and a turn ends before any worker has noticed."""
    redis, log = redis_server.redis, keys.THREAD_LOG + thread_key(None, "t")
    async with archiving(keep_hot=600) as client:
        for text in "abc":
            await finished(client, text, thread="t")
    a, b, c = redis.lrange(log, 0, -1)
    for lines in ([a, b], [a, c]):
        redis.delete(log)
        redis.rpush(log, *lines)
        redis.zadd(keys.IDLE_THREADS, {thread_key(None, "t"): 1})
        async with archiving() as client:
            await gone(redis_server)
            thread = await client.get_thread("t")
    assert words(thread.messages[::2]) == ["a", "b", "c"]
