"""The `runlane` command. Only the module of the command that runs is imported, so that each starts quickly."""

from runlane.cli.main import main

__all__ = ["main"]
