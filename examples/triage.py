"""A workflow: classify a message, route it, and let every desk that it concerns work at once.

The steps are known, so they are plain code. After a crash, those that finished come from the journal.
"""

import asyncio
from typing import Literal

from pydantic import BaseModel

from runlane.examples.model import MODEL
from runlane.examples.scheduling import calendar
from runlane.examples.support import support
from runlane.worker import Agent, Flow, StepError, workflow

DESKS = {"support": support, "calendar": calendar}


class Routing(BaseModel):
    desks: list[Literal["support", "calendar"]]


classifier = Agent(
    "classifier",
    model=MODEL,
    instructions="List the desks that the message needs. support: orders, refunds, shipping. calendar: invitations.",
    output=Routing,
)


@workflow
async def triage(flow: Flow, message: str) -> str:
    """Answers a message that may hold several requests."""
    routing: Routing = await flow.run(classifier, message)
    if not routing.desks:
        return "I can help with orders, refunds and calendar invitations."
    replies = await asyncio.gather(*(ask(flow, desk, message) for desk in dict.fromkeys(routing.desks)))
    return "\n".join(replies)


async def ask(flow: Flow, desk: str, message: str) -> str:
    """One desk's failure does not lose the other's reply."""
    try:
        return str(await flow.run(DESKS[desk], message))
    except StepError:
        return f"The {desk} desk could not finish its part."
