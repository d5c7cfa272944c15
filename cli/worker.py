"""`runlane worker`."""

import typer

commands = typer.Typer()


@commands.command()
def worker(app: str) -> None:
    """Run the agents of APP, given as module:attribute."""
    from runlane.worker.process import run_worker
    from runlane.worker.settings import WorkerSettings

    run_worker(app, WorkerSettings())
