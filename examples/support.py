"""A shop's support agent. Its rules live in code, where no wording can talk the model past them."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from runlane.examples.model import MODEL
from runlane.examples.store import Order, Store
from runlane.schemas import Limits
from runlane.worker import Agent, ToolContext, ToolError, escalate, tool

REFUND_DAYS = 30
APPROVAL_ABOVE = 100


class Customer(BaseModel):
    """Who is signed in. The service that submits the run says so; the model can neither see nor change it."""

    customer_id: int | None = None


def own_order(ctx: ToolContext, args: dict[str, Any]) -> Order:
    """Someone else's order gets the same reply as one that does not exist."""
    if ctx.context.customer_id is None:
        raise ToolError("Orders need a signed-in customer, and this run's context has no customer_id.")
    store: Store = ctx.deps.store
    if order := store.order(args["order_id"], ctx.context.customer_id):
        return order
    raise ToolError(f"There is no order {args['order_id']} on this account.")


def refundable(ctx: ToolContext, args: dict[str, Any]) -> None:
    order = own_order(ctx, args)
    if order.status != "delivered":
        raise ToolError(f"Order {order.id} cannot be refunded until it is delivered.")
    if order.age_days > REFUND_DAYS:
        raise ToolError(f"Order {order.id} is past the {REFUND_DAYS} days allowed for a refund.")
    if args["amount"] > order.total:
        raise ToolError(f"Order {order.id} cost only ${order.total:.2f}.")


@tool(effect="read", check=own_order)
async def get_order(ctx: ToolContext, order_id: str) -> Order | None:
    """Look up an order by id."""
    store: Store = ctx.deps.store
    return store.order(order_id, ctx.context.customer_id)


@tool(effect="read")
async def search_help(ctx: ToolContext, query: str) -> list[dict[str, str]]:
    """Search the help centre."""
    store: Store = ctx.deps.store
    return store.search(query)


@tool(
    effect="once",  # never run again, even after a crash
    check=refundable,
    approval=lambda ctx, args: args["amount"] > APPROVAL_ABOVE,
    key=lambda ctx, args: args["order_id"],  # one refund for each order, however many runs ask
)
async def refund(ctx: ToolContext, order_id: str, amount: Annotated[float, Field(gt=0)]) -> dict[str, Any]:
    """Refund an order. The amount is in dollars."""
    store: Store = ctx.deps.store
    return {"refund_id": store.pay_back(order_id, amount), "order_id": order_id, "amount": amount}


support = Agent(
    "support",
    description="Answers questions about orders, refunds and shop policy.",
    model=MODEL,
    instructions="You are a shop's support agent. Use the tools to get facts. Answer briefly.",
    tools=[get_order, search_help, refund, escalate],
    context=Customer,
    limits=Limits(steps=8),
)
