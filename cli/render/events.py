"""One line of words for each event."""

import shlex

from rich.text import Text

from runlane.cli.options import safe
from runlane.cli.render.format import BRIEF, asked, call, content, line, span, state, used, value
from runlane.schemas import events
from runlane.schemas.events import Event


def narrate(event: Event, most: int | None = BRIEF) -> Text:
    match event:
        case events.RunStarted():
            return line(safe(event.agent, "bold"), value(content(event.job.input), most))
        case events.RunResumed():
            how = "taken over after its worker died" if event.takeover else "resumed"
            return line(
                safe(how, "yellow" if event.takeover else ""),
                event.worker,
                event.version and f"version {event.version}",
            )
        case events.RunRetried():
            return line(Text("retried from here", "yellow"), f"the steps above are from {event.retry_of}")
        case events.RunForked():
            return line(Text("forked from here", "yellow"), f"the steps above are from {event.fork_of}")
        case events.RunSteered():
            return line(Text("steered", "yellow"), value(content(event.input), most))
        case events.InputScreened():
            changed = f"{len(event.messages)} changed" if event.messages else None  # the trace feed leaves them out
            return line(Text("earlier messages screened", "yellow"), changed)
        case events.RunThrottled():
            return line(Text("held back", "yellow"), event.limit, span(event.seconds))
        case events.ModelRequested():
            return line(safe(event.model, "blue"), f"step {event.step}", "asked")
        case events.ModelRetried(kind=events.DISCARDED):
            return line(safe(event.model, "blue"), value(event.error, most))
        case events.ModelRetried():
            then = f"next: {event.fallback}" if event.fallback else f"again in {span(event.wait)}"
            return line(safe(event.model, "blue"), state("failed", event.kind), value(event.error, most), then)
        case events.ModelReplied():
            stop = None if event.stop == "done" else safe(event.stop, "yellow")
            return line(safe(event.model, "blue"), f"step {event.step}", span(event.latency), *used(event.usage), stop)
        case events.AnswerRejected():
            return line(Text("answer sent back", "yellow"), value(event.message, most))
        case events.StepRequested() | events.ToolStarted():
            return call(event.tool, event.arguments, most)
        case events.ToolProgress():
            return line("progress" if event.done is None else f"{event.done:.0%}", value(event.text, most, "italic"))
        case events.ToolDeferred():
            how = event.callback_id and f"runlane resolve {shlex.quote(event.callback_id)} VALUE"
            return line(state("waiting", "callback"), f"for up to {span(event.expires_at - event.at)}", how)
        case events.ToolFinished():
            told = value(event.content, most, "dim")
            return line(value(event.tool, style="cyan"), state(event.outcome), told, untold_cause(event, most))
        case events.InputRequested():
            refused = event.refused_edit
            again = safe(f"again, as the edit was refused: {refused.reason}", "yellow") if refused else None
            return line(state(event.kind), asked(event), again)
        case events.InputReceived():
            return decision(event, most)
        case events.ContextCompacted():
            return line("conversation compacted", *(used(event.usage) if event.usage else ()))
        case events.RunFinished():
            return line(state(event.status, event.reason), *used(event.usage), event.error and value(event.error, most))
        case events.Unreadable():
            return line(Text("unreadable event", "yellow"), value(event.error, most))
        case events.Gap():
            return Text(f"{event.missed or 'Some'} events were trimmed from the feed before they were read.", "yellow")
    return safe(event.type, "dim")


def untold_cause(event: events.ToolFinished, most: int | None) -> Text | None:
    """Why the call failed, where the journal says more than the model was told."""
    if not event.error or event.error in event.content:
        return None
    return Text.assemble(("cause: ", "bold"), value(event.error, most))


def decision(event: events.InputReceived, most: int | None, after: float | None = None) -> Text:
    return line(
        Text.assemble(state(event.verdict), safe(f" by {event.by}" if event.by else "")),
        event.text and value(event.text, most),
        Text.assemble("changed to ", value(event.arguments, most)) if event.arguments else None,
        None if after is None else f"after {span(after)}",
    )
