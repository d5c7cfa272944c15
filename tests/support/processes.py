"""Real Redis servers and worker processes, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import redis

from tests.support.keys import Inspector

ROOT = Path(__file__).parents[2]
CHROMIUM = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
"""The first takes half the CPU of the others."""


def require(*programs):
    """The path of the first of these that is installed. With none, the test is skipped; in CI it fails."""
    found = next(filter(None, map(shutil.which, programs)), None)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{programs[0]} is not installed")
    return found


def free_port():
    """A connection that has just closed keeps the port from being handed out again, though a server may take it."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return probe.getsockname()[1]


def wait_until(condition, timeout=30, what=None):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.02)
    return value


class RedisServer:
    """`options` are redis.conf settings, with underscores for dashes."""

    def __init__(self, folder, **options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.options = {"port": self.port, "bind": "127.0.0.1", "save": "", "dir": self.folder, **options}
        self.redis = Inspector(port=self.port, host="127.0.0.1", password=options.get("requirepass"))
        self.process = None

    def start(self):
        command = [require("redis-server", "valkey-server")]
        for name, value in self.options.items():
            command += [f"--{name.replace('_', '-')}", *(str(value).split(" "))]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self._answers, what="Redis to start")
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.redis.close()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()

    def _answers(self):
        assert self.process.poll() is None, "Redis exited"
        try:
            return self.redis.ping()
        except redis.ConnectionError:
            return False


class WorkerProcess:
    """`runlane worker APP`. `settings` become RUNLANE_* variables."""

    def __init__(self, app, redis_url, log_path, env=None, **settings):
        variables = {f"RUNLANE_{name.upper()}": str(value) for name, value in {"redis": redis_url, **settings}.items()}
        self.log_path = Path(log_path)
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "runlane.cli", "worker", app],
                env={**os.environ, **variables, **(env or {})},
                cwd=ROOT,
                stderr=log,
            )

    def log(self, event=None):
        lines = self.log_path.read_text().splitlines(keepends=True)
        entries = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n")]
        return [entry for entry in entries if event in (None, entry["event"])]

    def wait_ready(self):
        def started():
            assert self.process.poll() is None, self.log_path.read_text()
            return self.log("worker.started")

        wait_until(started, what="the worker to start")
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()
