"""What the tools really did, in a file that every worker appends to."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Deed:
    tool: str
    action: str
    run_id: str
    key: str
    """The call's idempotency key."""
    pid: int
    at: float


class Ledger:
    """Beside the file lie flags, by which a test steers the tools of other processes."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._path = self.folder / "ledger.jsonl"
        self._path.touch()

    def write(self, tool, action, ctx):
        line = json.dumps([tool, action, ctx.run_id, ctx.idempotency_key, os.getpid(), time.time()]) + "\n"
        with self._path.open("ab", buffering=0) as file:
            file.write(line.encode())

    def deeds(self, action=None):
        lines = self._path.read_text().split("\n")[:-1]
        return [deed for line in lines if (deed := Deed(*json.loads(line))) and action in (None, deed.action)]

    def raise_flag(self, name):
        (self.folder / f"{name}.flag").touch()

    def has_flag(self, name):
        return (self.folder / f"{name}.flag").exists()

    def take_flag(self, name):
        """True for only one of those who try."""
        try:
            (self.folder / f"{name}.flag").unlink()
        except FileNotFoundError:
            return False
        return True
