"""What a run and its sub-agents did, read from their journals."""

from dataclasses import dataclass, field
from typing import Any, Literal

from runlane.producers import Client, Run
from runlane.schemas import events
from runlane.schemas.errors import NotFoundError
from runlane.schemas.job import Job
from runlane.schemas.messages import Usage
from runlane.schemas.result import EffectKind, Outcome, Result

CallOutcome = Literal[Outcome, "waiting"]


@dataclass(slots=True)
class CallRecord:
    agent: str
    tool: str
    arguments: dict[str, Any] | str
    """As the model wrote them, or as an approver changed them."""
    validated: dict[str, Any] | None = None
    """As the tool gets them, with defaults. None if they are invalid."""
    outcome: CallOutcome = "waiting"
    result: str = ""
    """What the model was told."""
    plain: bool = False
    """The tool returned text. Otherwise an `ok` result is JSON."""
    effect: EffectKind | None = None
    executed: bool = False
    """The tool's own function was called: it was not refused, and is not a sub-agent or built in."""
    child: str | None = None


@dataclass(slots=True)
class Trajectory:
    """Covers every turn of a conversation, and every sub-agent."""

    calls: list[CallRecord] = field(default_factory=list)
    """In the order asked for. A sub-agent's follow the call that started it."""
    decisions: list[tuple[events.InputRequested, events.InputReceived]] = field(default_factory=list)
    usages: list[Usage] = field(default_factory=list)
    steps: int = 0
    """Model replies."""
    jobs: list[Job] = field(default_factory=list)
    """One for each turn."""
    result: Result | None = None
    """The last turn's. None if that has not ended."""
    runs: list[Run] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    """Sub-agents whose journals have expired."""
    outage: list[events.ModelRetried] = field(default_factory=list)
    """Failures of a model that has not replied since."""
    has_workflow: bool = False
    length: int = 0
    """The number of events read."""

    @property
    def status(self) -> str:
        return self.result.status if self.result else "waiting"

    @property
    def usage(self) -> Usage:
        return Usage.total(self.usages)

    async def add(self, client: Client, run: Run, is_child: bool = False) -> None:
        history = await run.history()
        self.runs.append(run)
        self.length += len(history)
        if not is_child:
            self.jobs += [event.job for event in history if isinstance(event, events.RunStarted)]
            self.result = next((event.result for event in history[-1:] if isinstance(event, events.RunFinished)), None)
        self._add_model_calls(history)
        for call in self._calls_in(history):
            self.calls.append(call)
            try:
                if call.child:
                    await self.add(client, client.get_run(call.child, tenant=run.tenant), is_child=True)
            except NotFoundError:
                self.lost.append(call.tool)

    def _add_model_calls(self, history: list[events.Event]) -> None:
        failures: list[events.ModelRetried] = []
        for event in history:
            if isinstance(event, events.ModelReplied):
                self.steps += 1
                self.usages.append(event.usage)
                failures = []
            elif isinstance(event, events.ContextCompacted) and event.usage:
                self.usages.append(event.usage)
            elif isinstance(event, events.ModelRetried):
                failures.append(event)
        self.outage = max(self.outage, failures, key=len)

    def _calls_in(self, history: list[events.Event]) -> list[CallRecord]:
        agent = ""
        calls: dict[str, CallRecord] = {}
        requests: dict[str, events.InputRequested] = {}
        questions: list[str] = []
        for event in history:
            match event:
                case events.RunStarted():
                    agent = event.agent
                case events.ModelReplied():
                    for position, asked in enumerate(event.tool_calls):
                        calls[f"{event.step}-{position}"] = CallRecord(agent, asked.name, asked.arguments)
                case events.StepRequested():
                    calls[event.call] = CallRecord(agent, event.tool, event.arguments)
                    self.has_workflow = True
                case events.InputRequested():
                    requests[event.id] = event
                    questions += [event.call] if event.kind == "question" else []
                case events.InputReceived():
                    self.decisions.append((requests[event.id], event))
                case events.ToolStarted():
                    call = calls[event.call]
                    call.arguments, call.child = event.arguments, event.child
                    call.executed = not event.child and event.call not in questions
                case events.ToolFinished():
                    call = calls[event.call]
                    call.outcome, call.result, call.effect = event.outcome, event.content, event.effect
                    call.plain = bool(event.plain)
                    agent = event.handoff or agent
                    if event.handoff or event.escalation:
                        call.executed = False
        return list(calls.values())


async def read_trajectory(client: Client, turns: list[Run]) -> Trajectory:
    trajectory = Trajectory()
    for run in turns:
        await trajectory.add(client, run)
    return trajectory
