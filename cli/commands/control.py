"""Change the course of runs: `resolve`, `cancel`, `retry`, `fork` and `delete`."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

import typer

from runlane.cli import parsing
from runlane.cli.connecting import with_client
from runlane.cli.options import AsJson, err, report, safe
from runlane.cli.parsing import OfAgent, OfTenant, Since, Until, json_value
from runlane.producers import Client, Run
from runlane.schemas import NotFoundError, RunlaneError
from runlane.schemas.callbacks import no_such_callback, run_of_callback

commands = typer.Typer()

RunIds = Annotated[list[str], typer.Argument(metavar="RUN...", help="The ids of one or more runs.")]


@commands.command()
@with_client()
async def resolve(
    client: Client,
    callback_id: Annotated[str, typer.Argument(metavar="CALLBACK", help="The call's id, which `runlane show` prints.")],
    value: Annotated[str | None, typer.Argument(metavar="VALUE", help="The call's result, as JSON or @file.")] = None,
    error: Annotated[str | None, typer.Option(help="Say instead why it failed, with nothing done.")] = None,
    tenant: OfTenant = None,
    as_json: AsJson = False,
) -> None:
    """End a deferred call, so that its run goes on."""
    if (value is None) == (error is None):
        raise typer.BadParameter("give either a value or --error.")
    outcome, run_id = None if value is None else json_value(value), run_of_callback(callback_id)
    try:
        tenant = tenant or (await client.find_run(run_id)).tenant
    except NotFoundError:
        raise no_such_callback() from None
    await client.resolve(callback_id, outcome, error=error, tenant=tenant)
    report(f"Resolved the call of {run_id}.", as_json, run_id=run_id, resolved=True)


@commands.command()
@with_client()
async def cancel(
    client: Client,
    run_ids: RunIds,
    reason: Annotated[str | None, typer.Option(help="Goes in the result.")] = None,
    as_json: AsJson = False,
) -> None:
    """Stop runs and their sub-agents, in any state."""

    async def stop(run: Run) -> None:
        stopped = await run.cancel(reason)
        words = f"Cancelled {run.id}." if stopped else f"{run.id} had already ended."
        report(words, as_json, run_id=run.id, cancelled=stopped)

    await _each(client, run_ids, stop)


@commands.command()
@with_client()
async def retry(
    client: Client,
    run_ids: Annotated[list[str] | None, typer.Argument(metavar="RUN...", help="Runs by id; or give a filter.")] = None,
    status: Annotated[
        Literal["failed", "escalated"] | None,
        typer.Option(help="All that ended so. In a filter, the default is failed."),
    ] = None,
    agent: OfAgent = None,
    tenant: OfTenant = None,
    since: Since = None,
    until: Until = None,
    secrets: parsing.SecretVariables = None,
    as_json: AsJson = False,
) -> None:
    """Start failed or escalated runs again from their last good step, and print the new runs' ids.

    No side effect is repeated. `runlane runs` takes the same filter, to see first what it matches.
    """
    if bool(run_ids) == any((status, agent, tenant, since, until)):
        raise typer.BadParameter("give either run ids or a filter, such as --status failed --since 8h.")
    if secrets and not run_ids:
        raise typer.BadParameter("--secret-env goes with run ids, since a filter may match other users' runs.")

    async def again(run: Run) -> None:
        announce(await run.retry(secrets=parsing.secrets(secrets)))

    def announce(new: Run) -> None:
        report(new.id, as_json, run_id=new.id, tenant=new.tenant)

    if run_ids:
        await _each(client, run_ids, again)
        return
    retries = await client.retry_many(status=status or "failed", agent=agent, tenant=tenant, since=since, until=until)
    for new in retries:
        announce(new)
    err.print(f"Runs retried: {len(retries):,}.")


@commands.command()
@with_client()
async def fork(
    client: Client,
    run_id: parsing.RunId,
    step: Annotated[int, typer.Option(min=1, metavar="<int>", help="The step to take again, counted from 1.")] = 1,
    secrets: parsing.SecretVariables = None,
    idempotency_key: Annotated[str | None, typer.Option(help="The same key and step give the same fork.")] = None,
    as_json: AsJson = False,
) -> None:
    """Start a new run from a step of one that has ended, and print its id.

    It runs outside the thread, on the code now deployed, and repeats no side effect unless staff approve.
    """
    run = await client.find_run(run_id)
    new = await run.fork(step, secrets=parsing.secrets(secrets), idempotency_key=idempotency_key)
    report(new.id, as_json, run_id=new.id, tenant=new.tenant)


@commands.command()
@with_client()
async def delete(client: Client, run_ids: RunIds, as_json: AsJson = False) -> None:
    """Delete the journals and results of finished runs now, with their forks."""

    async def remove(run: Run) -> None:
        await run.delete()
        report(f"Deleted {run.id}.", as_json, run_id=run.id, deleted=True)

    await _each(client, run_ids, remove)


async def _each(client: Client, run_ids: list[str], act: Callable[[Run], Awaitable[None]]) -> None:
    """A run that cannot be acted on does not hold up the rest."""
    refused = False
    for run_id in run_ids:
        try:
            await act(await client.find_run(run_id))
        except RunlaneError as error:
            refused = True
            which = "" if run_id in str(error) else f"{run_id}: "
            err.print(safe(f"Error: {which}{error}"), soft_wrap=True)
    if refused:
        raise typer.Exit(1)
