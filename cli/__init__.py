"""The `runlane` command. Each command imports what it needs when it runs, so that the rest start quickly."""

from runlane.cli.main import main

__all__ = ["main"]
