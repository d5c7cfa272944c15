"""Reaching a database, and setting it up."""

import asyncio
import sys
from contextlib import asynccontextmanager

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from runlane.archive import tables
from runlane.archive.database import Database
from runlane.schemas.errors import ArchiveError, ArchiveUnavailableError
from tests.support.databases import PASSWORD
from tests.support.processes import free_port

SET_UP = """
import asyncio, sys
from runlane.archive import migrations
from runlane.archive.database import Database

async def main():
    database = Database(sys.argv[1])
    print(flush=True)
    input()
    print(await database.set_up())
    await database.close()

asyncio.run(main())
"""


@asynccontextmanager
async def opened(url, namespace="default"):
    database = Database(url, namespace)
    try:
        yield database
    finally:
        await database.close()


async def test_the_migrations_make_the_tables_that_the_code_uses(archive_url):
    def differences(connection):
        def is_compared(_, name, *__):
            sqlite_only, postgresql_only = name.startswith("runlane_words"), name == "runlane_runs_by_word"
            return not (sqlite_only or (postgresql_only and database.is_sqlite))

        options = {"version_table": "runlane_version", "include_object": is_compared}
        return compare_metadata(MigrationContext.configure(connection, opts=options), tables.metadata)

    async with opened(archive_url) as database:
        assert await database.identify() is None
        await database.set_up()
        async with database.reading() as connection:
            assert await connection.run_sync(differences) == []


async def test_processes_that_start_at_once_agree_on_one_archive(archive_url):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    command = (sys.executable, "-c", SET_UP, archive_url)
    processes = [await asyncio.create_subprocess_exec(*command, **pipes) for _ in range(4)]
    for process in processes:
        await process.stdout.readline()
    printed = await asyncio.gather(*(process.communicate(b"\n") for process in processes))
    async with opened(archive_url) as database:
        assert {out.decode().strip() for out, _ in printed} == {await database.identify()}


async def test_one_process_sets_up_several_archives_at_once(archive_url, tmp_path):
    async def set_up(url):
        async with opened(url) as database:
            return await database.set_up()

    one, other = (f"sqlite:///{tmp_path}/{name}.db" for name in ("one", "other"))
    ids = await asyncio.gather(set_up(archive_url), set_up(one), asyncio.to_thread(asyncio.run, set_up(other)))
    assert len(set(ids)) == 3


async def test_tables_from_a_newer_release_are_refused(archive_url):
    async with opened(archive_url) as database:
        await database.set_up()
        async with database.writing() as connection:
            await connection.execute(text("UPDATE runlane_version SET version_num = '99'"))
        with pytest.raises(ArchiveError, match="version 99, from a newer release"):
            await database.set_up()


async def test_writers_of_a_namespace_take_turns(archive_url):
    order = []

    async def write(database):
        async with database.writing():
            order.append("in")
            await asyncio.sleep(0.05)
            order.append("out")

    async with opened(archive_url) as one, opened(archive_url) as other:
        await one.set_up()
        await asyncio.gather(write(one), write(other))
    assert order == ["in", "out", "in", "out"]


async def test_a_wrong_url_is_told_from_an_outage_and_shows_no_password(postgres_server, tmp_path):
    (tmp_path / "notes.txt").write_text("These are not the tables that you are looking for. " * 9)
    good = postgres_server.url()
    for url, kind, words in [
        (good.replace("postgresql", "mysql"), ArchiveError, "must be postgresql://"),
        ("sqlite://", ArchiveError, "sqlite:///relative"),
        (f"sqlite:///{tmp_path}/no/such/folder.db", ArchiveError, "unable to open"),
        (f"sqlite:///{tmp_path}/notes.txt", ArchiveError, "not a database"),
        (postgres_server.url("absent"), ArchiveError, '"absent" does not exist'),
        (good.replace(PASSWORD, PASSWORD + "x"), ArchiveError, "password authentication failed"),
        (good + "?sslmode=sometimes", ArchiveError, "sslmode"),
        (good.replace(f":{postgres_server.port}", ":port"), ArchiveError, "URL"),
        (good.replace(f":{postgres_server.port}", f":{free_port()}"), ArchiveUnavailableError, "unavailable"),
    ]:
        with pytest.raises(ArchiveError, match=words) as raised:
            async with opened(url) as database:
                await database.set_up()
        assert type(raised.value) is kind
        assert PASSWORD not in str(raised.value)
