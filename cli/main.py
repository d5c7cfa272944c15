"""Gather the commands, and turn expected errors into one line."""

from importlib import import_module

import typer

_GROUPS = ("worker", "runs", "people", "demo", "web", "fleet", "evals")


def main() -> None:
    commands = typer.Typer(
        help="Durable tool-calling agents as jobs on Redis.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for group in _GROUPS:
        commands.add_typer(import_module(f"runlane.cli.{group}").commands)
    commands()
