"""Drive either version of runlane, each in a process of its own."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

from tests.support.processes import ROOT, WorkerProcess
from tests.upgrade import release


class RemoteError(Exception):
    """What the other process raised, as "Type, its bases: message", since a program may catch any of them."""


class Version:
    """The "released" or the "current" code, with the app of `app.py`, on one Redis.

    `client` has the methods of `Client`, and the runs that it gives have those of `Run`. They block, and give JSON
    values. A stream gives a list: all its items, or the first `take=`. Deliveries are acknowledged unless `ack=False`.
    """

    def __init__(self, name, url, ledger):
        self.name, self._url, self._ledger = name, url, ledger
        self._variables = release.environment(name) | {"UPGRADE_LEDGER": str(ledger.folder), "PYTHONUTF8": "1"}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.upgrade.peer", url],
            env=os.environ | self._variables,
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
        )
        self._peer = Remote(self)
        self.client = self._peer.client

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def run(self, run):
        """This version's handle on a run that either version gave."""
        return RemoteRun(self, run.id, run.tenant)

    @contextmanager
    def working(self, **settings):
        """Serve the app for the length of the block. It starts at once, since the process is up already."""
        self._peer.start_worker(**settings)
        try:
            yield
        finally:
            self._peer.stop()

    @contextmanager
    def gateway(self, **settings):
        """Serve the gateway for the length of the block, and give its URL. Do not nest it with `working`."""
        url = self._peer.start_gateway(**settings)
        try:
            yield url
        finally:
            self._peer.stop()

    @contextmanager
    def worker_process(self, **settings):
        """`runlane worker`, which gets SIGKILL at the end of the block."""
        log = self._ledger.folder / f"{self.name}.log"
        log.unlink(missing_ok=True)
        worker = WorkerProcess("tests.upgrade.app", self._url, log, env=self._variables, **settings)
        try:
            yield worker.wait_ready()
        finally:
            worker.kill()

    def call(self, **call):
        print(json.dumps(call), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, f"the {self.name} process exited"
        reply = json.loads(
            line, object_hook=lambda value: RemoteRun(self, **value["$run"]) if "$run" in value else value
        )
        if "error" in reply:
            raise RemoteError(reply["error"])
        return reply["value"]


class Remote:
    """An attribute of the other process's `Peer`, or of one of its runs."""

    def __init__(self, version, path=(), run=None):
        self._version, self._path, self._run = version, path, run

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return Remote(self._version, (*self._path, name), self._run)

    def __call__(self, *args, **options):
        return self._version.call(path=self._path, run=self._run, args=args, options=options)


class RemoteRun(Remote):
    def __init__(self, version, id, tenant):
        super().__init__(version, run={"id": id, "tenant": tenant})
        self.id, self.tenant = id, tenant


def assert_includes(whole, part, where="it"):
    """All that the JSON value `part` says is in `whole`, whose objects may have further fields."""
    if isinstance(part, dict) and isinstance(whole, dict):
        for name, value in part.items():
            assert_includes(whole.get(name), value, f"{where}.{name}")
    elif isinstance(part, list) and isinstance(whole, list):
        assert len(whole) == len(part), f"{where} has {len(whole)} items, not {len(part)}"
        for index, value in enumerate(part):
            assert_includes(whole[index], value, f"{where}[{index}]")
    elif isinstance(part, float) and isinstance(whole, float):
        assert abs(whole - part) < 1e-5, f"{where} is {whole}, not {part}"
    else:
        assert whole == part, f"{where} is {whole!r}, not {part!r}"
