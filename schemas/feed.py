"""The copies of events that go in the trace feed: small, and with nothing of a job's context."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from runlane.schemas.events import Event, RunFinished, RunStarted, ToolFinished
from runlane.schemas.job import Job
from runlane.schemas.messages import text_of
from runlane.schemas.text.clipping import clip_data

_LARGEST_WHOLE_EVENT = 2048
_ROOM = 600
_MOST_ITEMS = 20
_MAY_HOLD_CONTEXT = {
    "run.started": ("dropped",),
    "run.resumed": ("context", "input", "memory"),
    "input.screened": ("messages",),
    "model.requested": ("instructions", "messages"),
    "tool.started": ("key",),
    "tool.deferred": ("callback_id",),
    "tool.finished": ("key", "error"),
}
"""Fields that the app's code makes with the context in hand, and that are not meant to be passed on."""


def feed_copy(event: Event, size: int) -> Event | None:
    """Return what the feed gets of an event of `size` bytes: the event itself, a changed copy, or nothing."""
    if event.type in ("model.delta", "model.reasoning"):
        return None
    if changes := _without_context(event):
        event = event.model_copy(update=changes)
    if size <= _LARGEST_WHOLE_EVENT:
        return event
    return event.model_copy(
        update={name: _CLIPPERS[name](value) for name, value in event if value and name in _CLIPPERS}
    )


def _without_context(event: Event) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name in _MAY_HOLD_CONTEXT.get(event.type, ()):
        if getattr(event, name):
            changes[name] = None
    if type(event) is RunStarted and event.job.context:
        changes["job"] = event.job.model_copy(update={"context": None})
    if type(event) is RunFinished and event.public_error:
        changes["error"] = event.public_error
    if (type(event) is RunFinished or type(event) is ToolFinished) and event.effects:
        changes["effects"] = [one.model_copy(update={"key": None}) if one.key else one for one in event.effects]
    return changes


def _data(value: Any) -> Any:
    return clip_data(value, _ROOM)


def _job(job: Job) -> Job:
    text = _data(text_of(job.input)) or "[images]"
    return job.model_copy(update={"input": text, "metadata": _data(job.metadata)})


def _arguments(items: list[Any]) -> list[tuple[Any, Any]]:
    share = _ROOM // min(len(items), _MOST_ITEMS)
    return [(item, clip_data(item.arguments, share)) for item in items[:_MOST_ITEMS]]


def _clipped_calls(calls: list[Any]) -> list[Any]:
    return [call.model_copy(update={"arguments": cut}) for call, cut in _arguments(calls)]


_CLIPPERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(
        ("text", "content", "message", "error", "summary", "output", "arguments", "state", "metadata"), _data
    ),
    **dict.fromkeys(
        ("native", "images", "files", "description", "parameters", "value", "background", "refused_edit"),
        lambda _: None,
    ),
    "reasoning": _data,
    "input": lambda input: _data(text_of(input)) or "[images]",
    "job": _job,
    "calls": lambda keys: keys[:_MOST_ITEMS],
    "tool_calls": lambda calls: [replace(call, arguments=cut) for call, cut in _arguments(calls)],
    **dict.fromkeys(("effects", "earlier"), _clipped_calls),
}
