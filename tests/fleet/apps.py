"""The app of the worker processes in these tests."""

import asyncio
import os
import time

from runlane.schemas import Usage
from runlane.schemas.messages import ToolMessage
from runlane.worker import Agent, App, ToolContext, tool
from runlane.worker.models import Reply
from runlane.worker.testing import call


def note(what):
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(f"{what}\n")


@tool(effect="once")
async def charge(ctx: ToolContext) -> str:
    """Charge a card."""
    await asyncio.sleep(0.1)
    note(f"charged {ctx.run_id}")
    return "charged"


@tool(effect="read")
async def block() -> str:
    """Hold up the event loop until the ledger exists."""
    while not os.path.exists(os.environ["LEDGER"]):  # noqa: ASYNC240
        time.sleep(0.02)  # noqa: ASYNC251
    return "free"


@tool(effect="read")
async def linger() -> str:
    """Take longer than any test."""
    await asyncio.sleep(600)
    return "late"


class Obedient:
    """Calls the tool that the user names, and then answers."""

    name = "obedient"

    async def reply(self, request):
        await asyncio.sleep(0.05)
        if isinstance(request.messages[-1], ToolMessage) or request.messages[0].content == "Hello":
            return Reply("Done.", usage=Usage(input_tokens=10, output_tokens=2))
        return Reply(tool_calls=[call(request.messages[0].content)], usage=Usage(input_tokens=10, output_tokens=2))


app = App([Agent("agent", model=Obedient(), tools=[charge, block, linger])])
