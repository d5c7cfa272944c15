from itertools import pairwise, product
from random import Random

import pytest

from runlane.producers import Client
from runlane.schemas import InvalidQueryError
from runlane.worker import App
from tests.archive.support import app, finished
from tests.support.residue import in_redis
from tests.support.runs import eventually
from tests.threads.support import Guard, listed, names, said


async def test_threads_are_listed_by_their_latest_message_with_how_they_stand(serve):
    client = await serve(app)
    await finished(client, "first", thread="u7/a", tenant="acme")
    waiting = await client.submit("agent", "refund", thread="u7/b", tenant="acme")
    await waiting.wait(30)
    await finished(client, "other user", thread="u77/a", tenant="acme")
    await finished(client, "other tenant", thread="u7/a", tenant="zeta")
    await finished(client, "no tenant", thread="u7/a")
    await finished(client, "é" * 2000, thread="u7/a", tenant="acme")
    queued = await client.submit("agent", "not begun", thread="u7/c", tenant="acme", queue="unserved")

    mine = await listed(client, 2, tenant="acme", prefix="u7/")
    assert [(one.name, one.status, one.run_id, one.preview) for one in mine] == [
        ("u7/c", "active", queued.id, ""),
        ("u7/a", "idle", None, "é" * 60),
        ("u7/b", "waiting", waiting.id, "refund"),
    ]
    assert mine[0].updated_at == pytest.approx((await queued.info()).created_at, abs=0.01)
    assert await names(client, tenant="acme") == ["u7/c", "u7/a", "u77/a", "u7/b"]
    assert [one.tenant for one in await listed(client, 4)] == ["acme", "acme", None, "zeta", "acme", "acme"]
    for prefix in ("u7/", ""):
        assert [one.preview for one in await listed(client, prefix=prefix)] == ["no tenant"]


async def test_pages_agree_with_sorting_everything_as_thousands_of_threads_come_move_and_go(redis_server):
    random, threads, stems = Random(1), {}, ["a/", "a/b", "é", "\U0010ffff", "%_"]

    async def check():
        for tenant, prefix in product([None, "t"], ["", "a", "a/1", "a/b77", "x", *stems]):
            found = await names(client, random.choice([37, 200, 1000]), tenant=tenant, prefix=prefix)
            wanted = [name for whose, name in threads if whose == tenant and name.startswith(prefix)]
            assert sorted(found) == sorted(wanted)
            assert all(threads[tenant, one] >= threads[tenant, other] for one, other in pairwise(found))

    async with Client(redis_server.url) as client:
        for number in range(2400):
            tenant, name = random.choice([None, "t", "t", "t"]), f"{random.choice(stems)}{number}"
            threads[tenant, name] = random.randrange(1, 30)  # so that many have the same time
            await client.put_thread(name, said("hi", threads[tenant, name]), tenant=tenant)
        moved = random.sample(list(threads), 100)
        for at, (tenant, name) in enumerate(moved, 100):
            await client.submit("agent", "again", thread=name, tenant=tenant)
            threads[tenant, name] = at
        await check()

        for tenant, name in [whose for whose in threads if whose not in moved and random.random() < 0.8]:
            await client.delete_thread(name, tenant=tenant)
            del threads[tenant, name]
        await check()


async def test_no_name_outlasts_its_thread_in_a_large_tenant(redis_server):
    async with Client(redis_server.url) as client:
        for number in range(600):
            await client.put_thread(f"{'secret' if number < 590 else 'stays'}-{number}", said("hi"))
        for number in range(590):
            await client.delete_thread(f"secret-{number}")
        assert in_redis(redis_server.redis, "secret-") == []
        assert len(await names(client, prefix="s")) == 10

        for name in await names(client):
            await client.delete_thread(name)
        assert redis_server.redis.keys("*threads:*") == [b"runlane:threads:upkeep"]


async def test_a_preview_has_only_what_on_input_let_through(serve_real, redis_server):
    client = await serve_real(App(app.agents.values(), middleware=[Guard()]))

    async def preview():
        return (await client.threads()).threads[0].preview

    await client.fleet.pause()
    run = await client.submit("agent", "pay with 4111", thread="chat")
    assert await preview() == ""
    await client.fleet.resume()
    await run.result(30)
    assert await preview() == "pay with [card]"
    assert (await finished(client, "forbidden", thread="chat")).id
    assert await preview() == "pay with [card]"
    assert in_redis(redis_server.redis, "with 4111") == in_redis(redis_server.redis, "forbidden") == []


async def test_deletion_erasure_and_expiry_leave_no_name_behind(serve_real, redis_server):
    client = await serve_real(app, keep_threads=0.2)
    await client.submit("agent", "outlasts them", thread="kept", queue="unserved")
    for name in ("deleted", "erased", "expired"):
        await client.put_thread(f"secret-{name}/a", said("hi"), tenant=name)
    await client.delete_thread("secret-deleted/a", tenant="deleted")
    await client.erase(tenant="erased")
    assert in_redis(redis_server.redis, "secret-deleted") == in_redis(redis_server.redis, "secret-erased") == []

    await eventually(lambda: not redis_server.redis.keys("*thread:log:*"))
    assert await names(client) == ["kept"]
    await eventually(lambda: not in_redis(redis_server.redis, "secret-"))


@pytest.mark.parametrize("given", [{"cursor": "12"}, {"prefix": "a\tb"}, {"prefix": "x" * 257}, {"tenant": "\ud800"}])
async def test_a_malformed_listing_is_refused(given):
    async with Client("memory://unused") as client:
        with pytest.raises(InvalidQueryError, match=next(iter(given))):
            await client.threads(**given)
