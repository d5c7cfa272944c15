"""An office's address book and calendar, in memory."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Contact:
    name: str
    email: str
    team: str


@dataclass(frozen=True)
class Meeting:
    id: str
    title: str
    when: str


@dataclass
class Office:
    contacts: tuple[Contact, ...] = (
        Contact("Alex Kim", "alex.kim@example.com", "Design"),
        Contact("Alex Rivera", "alex.rivera@example.com", "Sales"),
        Contact("Priya Shah", "priya.shah@example.com", "Engineering"),
        Contact("Sam Okafor", "sam.okafor@example.com", "Finance"),
    )
    events: tuple[Meeting, ...] = (
        Meeting("design-review", "Design review", "Tuesday 14:00"),
        Meeting("team-lunch", "Team lunch", "Friday 12:30"),
    )
    outbox: list[tuple[str, str]] = field(default_factory=list)
    """Each invitation sent, as the event's id and an address."""
