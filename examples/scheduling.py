"""A calendar agent. It asks rather than guesses, and nothing is sent until the user confirms it."""

from typing import Annotated, Any

from pydantic import Field

from runlane.examples.model import MODEL
from runlane.examples.office import Contact, Meeting, Office
from runlane.worker import Agent, ToolContext, ToolError, ask_user, tool


@tool(effect="read")
async def find_contacts(ctx: ToolContext, name: str) -> list[Contact]:
    """Find people by name."""
    office: Office = ctx.deps.office
    return [contact for contact in office.contacts if name.casefold() in contact.name.casefold()]


@tool(effect="read")
async def list_events(ctx: ToolContext) -> list[Meeting]:
    """List the events in the calendar."""
    office: Office = ctx.deps.office
    return list(office.events)


def all_known(ctx: ToolContext, args: dict[str, Any]) -> None:
    """A model may make up an id or an address."""
    office: Office = ctx.deps.office
    if args["event_id"] not in {event.id for event in office.events}:
        raise ToolError(f"There is no event {args['event_id']}. Use list_events.")
    if strangers := set(args["attendees"]) - {contact.email for contact in office.contacts}:
        raise ToolError(f"Not in the address book: {', '.join(sorted(strangers))}. Use find_contacts.")


@tool(
    effect="once",
    check=all_known,
    confirm=True,
    key=lambda ctx, args: f"{args['event_id']}:{','.join(sorted(set(args['attendees'])))}",
)
async def send_invite(
    ctx: ToolContext, event_id: str, attendees: Annotated[list[str], Field(min_length=1)]
) -> dict[str, Any]:
    """Invite people to an event. Attendees are email addresses."""
    office: Office = ctx.deps.office
    addresses = sorted(set(attendees))
    office.outbox += [(event_id, address) for address in addresses]
    return {"event_id": event_id, "invited": addresses}


calendar = Agent(
    "calendar",
    description="Invites people to events.",
    model=MODEL,
    instructions="You send calendar invitations. Look people up first. If several match a name, ask the user.",
    tools=[find_contacts, list_events, ask_user, send_invite],
)
