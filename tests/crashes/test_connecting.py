"""Which Redis a worker accepts, and the ways to reach one."""

import asyncio
import subprocess
import tempfile
from urllib.parse import quote

import pytest
import redis

from runlane.producers import Client
from runlane.schemas import DefinitionError
from tests.chaos.rig import Rig
from tests.chaos.scripts import call
from tests.crashes.steps import completes, exit_code, submit
from tests.support.processes import RedisServer, free_port, require

PASSWORD = "s3cret/p@ss#word"


@pytest.fixture(scope="module")
def guarded():
    """A Redis with a password, on a port, a TLS port and a socket, whose path must be short."""
    with tempfile.TemporaryDirectory() as folder:
        certificate, key = f"{folder}/redis.crt", f"{folder}/redis.key"
        command = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=redis -days 1"
        names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
        subprocess.run([require("openssl"), *command.split(), *names], check=True, capture_output=True)
        tls = {"tls_port": free_port(), "tls_cert_file": certificate, "tls_key_file": key, "tls_auth_clients": "no"}
        with RedisServer(folder, requirepass=PASSWORD, unixsocket=f"{folder}/redis.sock", **tls) as server:
            yield server


def url_of(server, scheme, password=PASSWORD):
    login, options = f"{scheme}://:{quote(password, safe='')}@", server.options
    return {
        "redis": f"{login}127.0.0.1:{server.port}/1",
        "rediss": f"{login}127.0.0.1:{options['tls_port']}/2?ssl_ca_certs={options['tls_cert_file']}",
        "unix": f"{login}{options['unixsocket']}?db=3",
    }[scheme]


@pytest.mark.parametrize("scheme", ["redis", "rediss", "unix"])
async def test_a_run_over_each_kind_of_url(guarded, scheme, tmp_path, capsys):
    async with Rig(tmp_path, url_of(guarded, scheme), log_level="debug") as rig:
        await rig.worker()
        await completes(await submit(rig, "run", call("pay", "bill")), "run")
    log = capsys.readouterr().err
    assert "run.finished" in log and "s3cret" not in log


async def test_tls_refuses_a_certificate_that_it_has_no_reason_to_trust(guarded):
    async with Client(url_of(guarded, "rediss").partition("?")[0]) as client:
        with pytest.raises(Exception, match=r"(?i)certificate"):
            await client.runs()


async def test_a_wrong_password_is_named_and_not_shown(guarded, tmp_path):
    async with Rig(tmp_path, url_of(guarded, "redis")) as rig:
        worker = rig.spawn(url_of(guarded, "redis", password="hunter2"))
        assert await exit_code(worker) != 0
    log = worker.log_path.read_text()
    assert "password" in log and "hunter2" not in log


@pytest.mark.parametrize("password", ["s3cret/x", "s3cret#x", "s3cret?x", "s3cret[x]"])
@pytest.mark.parametrize("url", ["redis://:{}@127.0.0.1:{}", "redis+sentinel://:{}@127.0.0.1:{}/lane"])
def test_a_password_that_was_not_escaped_is_not_shown(guarded, url, password):
    with pytest.raises(DefinitionError, match=r"(?i)percent") as refusal:
        Client(url.format(password, guarded.port))
    assert "s3cret" not in str(refusal.value)
    assert refusal.value.__context__ is None or refusal.value.__suppress_context__


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
async def test_a_redis_that_can_evict_is_refused(policy, tmp_path):
    """With CONFIG taken away, as on managed services."""
    options = {"maxmemory": "100mb", "maxmemory_policy": policy, "rename_command": "CONFIG hidden"}
    with RedisServer(tmp_path, **options) as server:
        with pytest.raises(redis.ResponseError):
            server.redis.config_get()
        async with Rig(tmp_path, server.url) as rig, asyncio.timeout(30):
            with pytest.raises(DefinitionError, match=f"{policy}.*noeviction"):
                await rig.worker()


@pytest.mark.parametrize("options", [{"maxmemory": "100mb"}, {"maxmemory_policy": "allkeys-lru"}])
async def test_a_redis_that_cannot_evict_is_accepted(options, tmp_path):
    with RedisServer(tmp_path, **options) as server:
        async with Rig(tmp_path, server.url) as rig:
            await rig.worker()
            await completes(await submit(rig, "run"), "run")
