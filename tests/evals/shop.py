"""A small app whose model does what its input says, so that a test can script any trajectory."""

import asyncio
import json
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from runlane.evals import Scenario, evaluate
from runlane.schemas import Usage
from runlane.schemas.messages import AssistantMessage, ToolCall, UserMessage, text_of
from runlane.worker import Agent, App, Flow, ToolContext, ask_user, escalate, tool, workflow
from runlane.worker.models import Reply


def script(*steps):
    """Each step is `[tool, arguments]` or a list of those. The answer is then the last result."""
    return json.dumps([[step] if isinstance(step[0], str) else step for step in steps])


class Obedient:
    name = "obedient"

    def __init__(self, cost=0.01):
        self.cost, self.requests = cost, 0

    async def reply(self, request):
        self.requests += 1
        start = max(at for at, message in enumerate(request.messages) if isinstance(message, UserMessage))
        steps = json.loads(text_of(request.messages[start].content))
        done = sum(isinstance(message, AssistantMessage) for message in request.messages[start:])
        usage = Usage(input_tokens=90, output_tokens=10, cost=self.cost)
        if done < len(steps):
            return Reply(tool_calls=[ToolCall("", *call) for call in steps[done]], usage=usage)
        return Reply(request.messages[-1].content, usage=usage)


class Visitor(BaseModel):
    customer_id: int = 0


class Address(BaseModel):
    city: str
    zip: str = ""


@tool(effect="read")
def look(ctx: ToolContext, order_id: str) -> dict:
    return {"id": order_id, "tenant": ctx.tenant, "customer": ctx.context.customer_id}


@tool(effect="read")
async def nap(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "rested"


@tool(
    effect="once",
    check=lambda ctx, args: args["order_id"] != "theirs",
    approval=lambda ctx, args: args["amount"] > 100,
    key=lambda ctx, args: args["order_id"],
)
async def refund(ctx: ToolContext, order_id: str, amount: Annotated[float, Field(gt=0)] = 5) -> str:
    ctx.deps.append(("refund", order_id, ctx.idempotency_key))
    return "really refunded"


@tool(effect="idempotent", confirm=True)
def ship(ctx: ToolContext, to: Address, at: datetime | None = None, speed: Literal["slow", "fast"] = "slow") -> str:
    ctx.deps.append(("ship", to.city))
    return "really shipped"


@tool(effect="once")
async def audit(ctx: ToolContext, note: str) -> str:
    ctx.deps.append(("audit", note))
    return "really audited"


clerk = Agent("clerk", model=Obedient(), tools=[look, nap, refund, ship, ask_user, escalate], context=Visitor)
boss = Agent("boss", model=Obedient(), tools=[clerk.as_tool()], handoffs=[clerk])
loner = Agent("loner", model=Obedient())


@workflow
async def close_day(flow: Flow, input: str) -> dict:
    await flow.sleep(0)
    return {"audit": await flow.call(audit, note="closing"), "clerk": await flow.run(clerk, input)}


async def lifespan():
    yield []


app = App([clerk, boss, loner, close_day], lifespan=lifespan)


def scenario(*steps, **fields):
    defaults = {"name": "it", "agent": "clerk", "input": script(*steps), "expect": {"status": "completed"}}
    return Scenario(**defaults | fields)


async def trial(*steps, deps=None, **fields):
    report = await evaluate(app, scenario(*steps, **fields), deps=deps)
    return report.scenarios[0].trials[0]
