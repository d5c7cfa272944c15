"""Which events of an ended run a retry starts from."""

import time
from collections.abc import Sequence

from runlane.schemas.errors import ConflictError
from runlane.schemas.events import (
    ContextCompacted,
    Event,
    InputReceived,
    InputRequested,
    InputScreened,
    ModelDelta,
    ModelReasoning,
    ModelReplied,
    RunFinished,
    RunForked,
    RunRetried,
    RunSteered,
    StepRequested,
    ToolDeferred,
    ToolFinished,
    ToolProgress,
    ToolStarted,
)
from runlane.schemas.result import ACTED
from runlane.schemas.state.calls import LAPSED

AGAIN = "+"
"""Added to a workflow step's key, this names the attempt that a retry makes in its place."""

REPLACED = "A message of this run, or one before it, has been replaced. Fork the run instead of retrying it."


def retry_prefix(journal: Sequence[Event], run_id: str) -> list[Event]:
    """Copy `journal` up to its last good step, as the start of the journal of `run_id`."""
    events = copiable(journal)
    steps = [index for index, event in enumerate(events) if isinstance(event, ModelReplied | StepRequested)]
    last = steps[-1] if steps else 0
    step = events[last]
    if isinstance(step, ModelReplied) and not step.tool_calls:
        has_gone_on = any(isinstance(event, RunSteered | RunForked | RunRetried) for event in events[last:])
        kept = events if has_gone_on else events[:last]
    elif isinstance(step, StepRequested):
        ending = journal[-1]
        kept = _reopen_steps(events, steps, (isinstance(ending, RunFinished) and ending.error) or "")
    elif reopened := _without_outcome(_results(events[last:])):
        # A compaction or a screening that followed this turn would now fall between its calls and their results.
        turn = [event for event in events[last:] if not isinstance(event, ContextCompacted | InputScreened)]
        kept = _reopen(events[:last] + turn, reopened, undone=set())
    else:
        kept = events
    kept = without_failed_trials(kept)
    answered = {result.call for result in _results(kept)}  # no callback can reach the new run under an old id
    kept = [event for event in kept if not isinstance(event, ToolDeferred) or event.call in answered]
    kept.append(RunRetried(retry_of=journal[0].run_id, at=time.time(), tenant=journal[0].tenant))
    return renumbered(kept, run_id)


def copiable(journal: Sequence[Event]) -> list[Event]:
    """Leave out the run's end, and the events that only showed it at work."""
    return [
        event for event in journal if not isinstance(event, ModelDelta | ModelReasoning | ToolProgress | RunFinished)
    ]


def without_failed_trials(events: list[Event]) -> list[Event]:
    """Leave out the compactions that were made on trial, and that no reply has followed."""
    replied = max((event.seq for event in events if isinstance(event, ModelReplied)), default=0)
    return [
        event for event in events if not (isinstance(event, ContextCompacted) and event.trial and event.seq > replied)
    ]


def renumbered(events: Sequence[Event], run_id: str) -> list[Event]:
    return [event.model_copy(update={"run_id": run_id, "seq": seq}) for seq, event in enumerate(events, 1)]


def _reopen_steps(events: list[Event], steps: list[int], error: str) -> list[Event]:
    """Have a workflow make its failed steps again: its last ones, and those at the failure that `error` names.

    A model sees an error and can call again, but code would only fail again. `steps` are the positions of the requests.
    """
    latest = {result.call.rstrip(AGAIN): result for result in _results(events)}
    failures = _results(events[steps[-1] :])
    named = [
        index
        for index, event in enumerate(events)
        if isinstance(event, ToolFinished) and event.outcome != "ok" and f"{event.tool}: {event.content}"[:200] in error
    ]
    if named:
        before = max(index for index in steps if index < named[-1])
        after = min((index for index in steps if index > named[-1]), default=len(events))
        failed = _results([events[named[-1]]])[0].call.rstrip(AGAIN)
        others = [result for result in _results(events[:after]) if result.call.rstrip(AGAIN) != failed]
        _refuse_if_undone(others, _results(events[after:]))
        failures += _results(events[before:after])
        events = events[:after] + [
            event.model_copy(update={"optional": True}) if isinstance(event, StepRequested) else event
            for event in events[after:]
        ]
    failures = [latest[result.call.rstrip(AGAIN)] for result in failures]

    # A business key knows whether its action is still in doubt, so a new attempt is safe, and runs once it is released.
    keyed = {event.call for event in events if isinstance(event, ToolStarted) and event.effect == "once" and event.key}
    in_doubt = {result.call for result in failures if result.outcome == "unknown"} & keyed
    attempts: list[Event] = [
        event.model_copy(update={"call": event.call + AGAIN})
        for event in events
        if isinstance(event, StepRequested) and event.call in in_doubt
    ]
    undone = {result.call for result in failures if _failed_harmlessly(result)}
    return _reopen(events, _without_outcome(failures) - in_doubt | undone, undone) + attempts


def _refuse_if_undone(until_failure: list[ToolFinished], since: list[ToolFinished]) -> None:
    """A cleanup cannot be told from a compensation. A retry that took a refunded charge as done would ship unpaid."""
    earlier, later = _side_effects(until_failure), _side_effects(since)
    if earlier and later:
        raise ConflictError(
            f"After its step failed, this workflow called {later[0]}, which may have undone its call to {earlier[-1]}. "
            "A retry would take that call as done, so submit a new run instead."
        )


def _side_effects(results: list[ToolFinished]) -> list[str]:
    """Name the steps that may have changed something, by themselves or through a sub-agent."""
    return [
        result.tool
        for result in results
        if (result.effect not in (None, "read") and result.outcome in ACTED)
        or any(effect.outcome in ACTED for effect in result.effects or ())
    ]


def _results(events: list[Event]) -> list[ToolFinished]:
    return [event for event in events if isinstance(event, ToolFinished)]


def _without_outcome(results: list[ToolFinished]) -> set[str]:
    return {result.call for result in results if result.outcome in ("skipped", "unknown")}


def _reopen(events: list[Event], reopened: set[str], undone: set[str]) -> list[Event]:
    """Leave calls as after a crash, so that the rules for each effect apply. Those `undone` lose their start too."""
    lapsed = {result.call for result in _results(events) if result.outcome == "skipped" and LAPSED in result.content}
    decisions = (event for event in events if isinstance(event, InputReceived))
    decided = {decision.id for decision in decisions if decision.verdict != "expired" and decision.call not in lapsed}
    decided -= {one.refused_edit.request for one in events if isinstance(one, InputRequested) and one.refused_edit}

    def is_void(event: Event) -> bool:
        if isinstance(event, InputRequested | InputReceived):
            return event.call in reopened and event.id not in decided
        if isinstance(event, ToolStarted):
            return event.call in undone
        return isinstance(event, ToolFinished) and event.call in reopened

    return [event for event in events if not is_void(event)]


def _failed_harmlessly(result: ToolFinished) -> bool:
    acted = any(effect.outcome in ACTED for effect in result.effects or ())
    return not acted and (result.outcome == "error" or (result.outcome == "refused" and result.key is not None))
