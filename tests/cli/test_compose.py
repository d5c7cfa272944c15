import yaml

from runlane.cli.main import SECTIONS
from runlane.web import GatewaySettings
from runlane.worker import WorkerSettings
from tests.support.processes import ROOT, RedisServer

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_ports_are_on_loopback_and_workers_can_be_scaled():
    published = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert published == ["127.0.0.1:6379:6379", "127.0.0.1:8000:8000"]
    assert not SERVICES["worker"].keys() & {"ports", "container_name"}
    assert int(SERVICES["worker"]["stop_grace_period"].removesuffix("s")) > WorkerSettings().drain


def test_redis_takes_its_options_and_is_durable(tmp_path):
    _, *words = SERVICES["redis"]["command"].split()
    options = {name.removeprefix("--"): value for name, value in zip(words[::2], words[1::2], strict=True)}
    wanted = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
    with RedisServer(tmp_path, **options) as server:
        assert server.redis.config_get(*wanted) == wanted


def test_each_variable_is_a_setting_of_its_service():
    for service, settings in (("worker", WorkerSettings), ("gateway", GatewaySettings)):
        assert SERVICES[service]["command"][0] in SECTIONS["Start"]
        variables = {name: value for name, value in SERVICES[service]["environment"].items() if value}
        given = {name.removeprefix("RUNLANE_").lower(): value for name, value in variables.items()}
        assert settings(**given).model_fields_set >= given.keys()
