"""Run a worker as the whole of a process."""

import asyncio
import importlib
import os
import signal
import sys
from collections.abc import Callable

import uvloop

from runlane.schemas.errors import DefinitionError
from runlane.worker.app import App
from runlane.worker.settings import WorkerSettings
from runlane.worker.tools import suggest
from runlane.worker.worker import Worker


def load_app(target: str) -> App:
    """Import `module:attribute`, looking in the working directory first."""
    module_name, _, attribute = target.partition(":")
    module_name, attribute = module_name.removesuffix(".py").replace("/", "."), attribute or "app"
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise DefinitionError(f"There is no module {module_name!r} here. Name an app as module:attribute.") from None
    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        apps = [name for name, value in vars(module).items() if isinstance(value, App)]
        hint = suggest(attribute, apps) or f" Its apps: {', '.join(apps) or 'none; make one with App([...])'}."
        raise DefinitionError(f"{module_name}:{attribute} is not an App.{hint}")
    return app


def on_stop_signals(action: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, action)


def run_worker(target: str, settings: WorkerSettings) -> None:
    """Serve until SIGTERM or SIGINT, then drain."""
    app = load_app(target)

    async def serve() -> None:
        worker = Worker(app, settings)
        on_stop_signals(worker.stop)
        await worker.main()

    uvloop.run(serve())
