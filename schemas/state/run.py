"""A run's state: a pure fold over its events."""

from bisect import bisect
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from runlane.schemas import events
from runlane.schemas.job import CHAT_MESSAGE, DEFAULT_LIMITS, Limits
from runlane.schemas.messages import AssistantMessage, File, Message, Usage, UserMessage, files_in
from runlane.schemas.requests import RequestKind
from runlane.schemas.result import ACTED, Action, Effect, Outcome
from runlane.schemas.state.actions import action_of, note_about
from runlane.schemas.state.calls import Call
from runlane.schemas.state.conversation import Conversation, show_state
from runlane.schemas.state.excerpts import restore
from runlane.schemas.state.memory import Memory
from runlane.schemas.state.waits import Waits
from runlane.schemas.thread import Waypoint, said_mark

_REPEAT_WARNING = (
    "\n[You have made this call before and its result has not changed. "
    "Do something different or answer now, or the task will be handed to a person.]"
)


class RunState:
    """Applying the same events gives the same state, whether they are happening or being replayed."""

    def __init__(self, memory: Memory, limits: Limits = DEFAULT_LIMITS) -> None:
        """`limits` hold until an event states them, which those of release 0.1 do not."""
        self.limits = limits
        self.handover: str | None = None
        self.context: dict[str, Any] | None = None
        self.prompt: events.ModelRequested | None = None
        """The latest event to say which instructions and tools the model is sent."""
        self.sent: list[Message] | None = None
        """The messages of the latest request, if middleware changed them."""
        self.screening: events.Screening | None = None
        self.has_unscreened_answers = False
        """A person wrote to the run before it had an `on_input` hook."""
        self.thread_entries: int | None = None
        self.conversation = Conversation(memory)
        self.store = memory.state
        """What `ctx.state` held when the latest result was recorded."""
        self.first_store: dict[str, Any] | None = memory.state
        """What it held before the run's first step, unless a retry has taken on its thread's newer state."""
        self.in_doubt = memory.in_doubt
        self.agent = memory.agent
        """The agent that the conversation was handed to, if any."""
        self.files: dict[str, File] = {}
        """Those that came in this run, by id."""
        self.has_files = memory.has_files
        """Whether it or its thread has any."""
        self.steering: list[events.RunSteered] = []
        """The messages that it has taken in."""
        self._early_messages: list[events.RunSteered] = []
        """Those that came after a turn which a retry has opened again, and so have to wait for its results."""
        self.step = 0
        self.calls: dict[str, Call] = {}
        """The turn in progress, or all of a workflow's steps."""
        self.waits = Waits()
        self.deferred: dict[str, Call] = {}
        """Those of `calls` that await a callback."""
        self.effects: list[Effect] = []
        self._sources: list[tuple[int, events.ToolFinished, str | None]] = []
        """For each of `effects`: how many messages the run had, the result that brought it, and any sub-agent."""
        self.dropped: tuple[Action, ...] = ()
        """Side effects that the conversation has gone back before."""
        self._untold: tuple[Action, ...] = ()
        self.asks: RequestKind = "approval"
        """Who is asked about a call that may repeat one of `dropped`."""
        self.fork_of: str | None = None
        self.retry_of: str | None = None
        self.replaces_message: str | None = None
        self.is_replaced = memory.replaced
        self._waypoints = [(0, memory.state, memory.agent)]
        """The store and the agent, from each number of messages on at which either had changed."""
        self.has_unscreened_memory = not memory.screened
        self._newer = (memory.state, dict(memory.in_doubt)) if memory.moved_on else None
        """The thread's state and calls in doubt, where a retry's copied events would turn them back."""
        self._unanswered = 0
        self._store_changed = False
        self.last_at = 0.0
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.steps_used = 0
        self.steps_forgiven = 0
        """Those used before the latest steering message, which the limit no longer counts."""
        self.usages: list[Usage] = []
        self.tokens = 0
        self.cost = 0.0
        self.worked = 0.0
        self.repeats = 0
        self.attempts = 0
        self.failures: list[events.ModelRetried] = []
        """Since the last reply."""
        self.answer: events.ModelReplied | None = None
        self.rejected_answers = 0
        self.escalation: str | None = None
        self.expired: str | None = None
        """The tool whose request expired in the latest turn."""
        self._last_results: dict[str, int] = {}

    def open_calls(self) -> list[Call]:
        return [call for call in self.calls.values() if call.finished is None]

    def actions(self, run_id: str) -> list[Action]:
        """Describe the side effects that have changed something, or may have, for a later run that goes back."""
        return [
            action_of(effect, child or run_id, place, None if child else result)
            for effect, (place, result, child) in zip(self.effects, self._sources, strict=True)
            if effect.outcome in ACTED
        ]

    def waypoints(self) -> list[Waypoint] | None:
        """How things stood at each of the user's messages after the first, unless the run has changed nothing."""
        if len(self._waypoints) == 1:
            return None
        places = [place for place, message in enumerate(self.conversation.added) if place and message.role == "user"]
        stood = (self._waypoints[bisect(self._waypoints, place, key=itemgetter(0)) - 1] for place in places)
        return [
            Waypoint(place=at, state=store, agent=agent) for at, (_, store, agent) in zip(places, stood, strict=True)
        ] or None

    def said(self) -> list[Message]:
        """The run's messages as its thread is to have them. An input that was withheld leaves none."""
        added = self.conversation.added
        return [] if self.screening == "withheld" and len(added) == 1 else added

    def apply(self, event: events.Event) -> None:
        if event.type not in ("run.started", "run.resumed"):
            self.worked += event.at - self.last_at
        self.last_at = self.conversation.now = event.at
        if fold := _FOLDS.get(event.type):
            fold(self, event)

    def _run_started(self, event: events.RunStarted) -> None:
        self.conversation.now = event.queued_at
        metadata = event.job.metadata
        self.conversation.add_task(event.input, said_mark(metadata) if metadata and CHAT_MESSAGE in metadata else None)
        if event.files:
            self._note_files(event.files)
        self.context = event.job.context
        self.asks = event.asks or ("confirmation" if event.job.thread else "approval")
        self.replaces_message = event.replace
        if event.dropped:
            self._drop(event.dropped)
        self._note_terms(event)

    def _run_resumed(self, event: events.RunResumed) -> None:
        if event.context is not None:
            self.context = event.context
        if event.input and self.conversation.task:
            self.conversation.task.content = event.input
            self._note_files(files_in(event.input))
        self._note_terms(event)

    def _note_terms(self, event: events.RunStarted | events.RunResumed) -> None:
        self.limits = event.limits or self.limits
        self.screening = event.screening or self.screening
        self.handover = self.handover if event.handover is None else event.handover
        self.thread_entries = self.thread_entries if event.thread_entries is None else event.thread_entries

    def _run_retried(self, event: events.RunRetried) -> None:
        self.retry_of, self.replaces_message = event.retry_of, None
        if self._newer:
            store, in_doubt = self._newer
            self._store_changed |= store != self.store
            self.store, self.first_store, self.in_doubt = store, None, dict(in_doubt)
        self._drop(event.dropped or [])
        self._start_afresh()

    def _run_forked(self, event: events.RunForked) -> None:
        self.fork_of, self.retry_of = event.fork_of, None
        self.in_doubt = self.in_doubt | (event.doubts or {})
        if event.state is not None:
            self.store, self.first_store = event.state, None
        self._drop(event.dropped or [])
        self._start_afresh()

    def _drop(self, actions: list[Action]) -> None:
        """Take on side effects that the conversation does not show. Whoever agreed to a call did not know of them."""
        self.dropped, self._untold = (*self.dropped, *actions), (*self._untold, *actions)
        for action in actions:
            self._note_doubt(action)
        for call in self.open_calls():
            if any(action.tool == call.tool for action in actions):
                call.granted = ()
        if not self._unanswered:
            self._tell()

    def _tell(self) -> None:
        if self._untold:
            self.conversation.add_note(note_about(self._untold))
            self._untold = ()

    def _run_steered(self, event: events.RunSteered) -> None:
        self.steering.append(event)
        self.answer, self.rejected_answers, self.repeats, self.steps_forgiven = None, 0, 0, self.steps_used
        self._last_results.clear()
        self.has_unscreened_answers |= not self.screening
        self._note_files(event.files or [])
        (self._early_messages.append if self.calls else self.conversation.add_correction)(event)

    def _run_throttled(self, event: events.RunThrottled) -> None:
        self.worked -= event.seconds

    def _model_requested(self, event: events.ModelRequested) -> None:
        self.attempts = event.attempt
        if event.prompt:
            self.prompt = event
        self.sent = restore(event.messages, self.conversation.messages, self.sent or ()) if event.messages else None

    def _model_retried(self, event: events.ModelRetried) -> None:
        if event.kind != events.DISCARDED:
            self.failures.append(event)
        if event.usage:
            self._spend(event.usage)

    def _model_replied(self, event: events.ModelReplied) -> None:
        self.step = event.step
        self.steps_used += 1
        self.attempts, self.failures, self.expired = 0, [], None
        self._spend(event.usage)

        conversation = self.conversation
        conversation.trial = False
        if event.setup:
            conversation.edited |= conversation.setup not in (None, event.setup)
            conversation.setup = event.setup
        if event.text or not event.usage.estimated:  # one that was stopped before its first word leaves no message
            conversation.add(AssistantMessage(event.text, event.tool_calls, event.native))
        if (usage := event.usage).input_tokens:
            conversation.prompt_tokens = usage.input_tokens + usage.output_tokens - usage.reasoning_tokens
            conversation.measured = len(conversation.messages)

        for key, asked in zip(event.calls, event.tool_calls, strict=True):
            self.calls[key] = Call(key, asked.name, asked.arguments, asked.id)
        self._unanswered = len(event.tool_calls)
        if not event.tool_calls and event.stop != "paused":
            self.answer = event

    def _answer_rejected(self, event: events.AnswerRejected) -> None:
        self.answer = None
        self.rejected_answers += 1
        self.conversation.add(UserMessage(event.message, is_note=True))

    def _step_requested(self, event: events.StepRequested) -> None:
        self.calls[event.call] = Call(
            event.call, event.tool, event.arguments, is_step=True, asked_seq=event.seq, optional=bool(event.optional)
        )
        self.steps_used += 1

    def _input_requested(self, event: events.InputRequested) -> None:
        call = self.calls[event.call]
        call.ask(event)
        self.waits.note(call)

    def _input_received(self, event: events.InputReceived) -> None:
        call = self.calls[event.call]
        call.receive(event)
        self.waits.note(call)
        self.has_unscreened_answers |= not self.screening and bool(event.content)
        if event.files:
            self._note_files(event.files)
        if event.verdict == "expired":
            self.expired = call.tool

    def _input_screened(self, event: events.InputScreened) -> None:
        self.has_unscreened_answers = False
        self._note_files(event.files or [])
        for place, content in (event.messages or {}).items():
            self.conversation.rewrite(place, content)

    def _tool_started(self, event: events.ToolStarted) -> None:
        call = self.calls[event.call]
        call.started, call.arguments = event, event.arguments
        if event.child or event.wake_at or self.waits:
            self.waits.note(call)

    def _tool_deferred(self, event: events.ToolDeferred) -> None:
        call = self.deferred[event.call] = self.calls[event.call]
        call.deferred = event
        self.waits.note(call)
        self._change_store(event)

    def _tool_finished(self, event: events.ToolFinished) -> None:
        call = self.calls[event.call]
        self.deferred.pop(event.call, None)
        call.finished, call.whole = event, None
        if self.waits:
            self.waits.note(call)
        if event.files:
            self._note_files(files_in(event.files))
        if event.effect not in (None, "read"):
            self._note_effect(call.as_effect(event.effect))
        for effect in event.effects or ():
            self._note_effect(effect)
        while len(self._sources) < len(self.effects):
            self._sources.append((len(self.conversation.added), event, call.child))
        if event.usage:
            self._spend(event.usage)
        self._change_store(event)
        self.escalation = event.escalation or self.escalation
        self.handover = self.handover if event.handover is None else event.handover
        if self._unanswered:
            self._unanswered -= 1
            if not self._unanswered:
                self._end_turn()

    def _context_compacted(self, event: events.ContextCompacted) -> None:
        self.conversation.compact(event, self.store)
        if event.usage:
            self._spend(event.usage)

    def _change_store(self, event: events.ToolDeferred | events.ToolFinished) -> None:
        if event.state or event.state_removed:
            kept = {name: value for name, value in self.store.items() if name not in (event.state_removed or ())}
            self.store, self._store_changed = kept | (event.state or {}), True

    def _note_files(self, files: list[File]) -> None:
        self.files |= {file.id: file for file in files}
        self.has_files |= bool(files)

    def _spend(self, usage: Usage) -> None:
        self.usages.append(usage)
        self.tokens += usage.input_tokens + usage.output_tokens
        self.cost += usage.cost or 0.0

    def _note_effect(self, effect: Effect) -> None:
        self.effects.append(effect)
        self._note_doubt(effect)
        if self.in_doubt and (earlier := _what_it_proves(effect)):
            fingerprints = (effect.fingerprint, effect.bare_fingerprint)
            self.in_doubt = {
                fingerprint: key
                for fingerprint, key in self.in_doubt.items()
                if fingerprint not in fingerprints and key != effect.idempotency_key
            }
            self._resolve_doubt(effect, earlier)

    def _note_doubt(self, effect: Effect) -> None:
        if effect.outcome == "unknown" and (key := effect.idempotency_key):
            self.in_doubt |= {one: key for one in (effect.fingerprint, effect.bare_fingerprint) if one}

    def _resolve_doubt(self, later: Effect, outcome: Outcome) -> None:
        """Say how the attempts at the same action ended, which were in doubt until now."""
        action = (later.tool, later.key or later.idempotency_key)
        for index, earlier in enumerate(self.effects):
            if earlier.outcome == "unknown" and (earlier.tool, earlier.key or earlier.idempotency_key) == action:
                self.effects[index] = earlier.model_copy(update={"outcome": outcome})

    def _end_turn(self) -> None:
        calls = list(self.calls.values())
        self.calls = {}
        for call in calls:
            self.agent = (call.finished and call.finished.handoff) or self.agent
        results = {f"{call.tool}{call.arguments}": hash(call.finished and call.finished.content) for call in calls}
        self.repeats = self.repeats + 1 if results.items() <= self._last_results.items() else 0
        self._last_results |= results

        note = show_state(self.store) if self._store_changed else ""
        if self._store_changed or self.agent != self._waypoints[-1][2]:
            self._waypoints.append((len(self.conversation.added), self.store, self.agent))
        self._store_changed = False
        if self.repeats and self.repeats + 1 == self.limits.repeats:
            note += _REPEAT_WARNING
        self.conversation.add_results(calls, self.limits.turn_chars, note)
        self._tell()
        while self._early_messages:
            self.conversation.add_correction(self._early_messages.pop(0))


def _what_it_proves(effect: Effect) -> Outcome | None:
    """How earlier attempts at the same action must have ended, given how this one did."""
    if effect.outcome == "duplicate" or (effect.outcome == "ok" and effect.effect == "idempotent"):
        return "ok"  # the action has happened, and only once
    if effect.outcome == "ok" and effect.key is not None:
        return "error"  # a `once` key is free again only when an operator says that nothing happened
    return None


_FOLDS: dict[str, Callable[[RunState, Any], None]] = {
    "run.started": RunState._run_started,
    "run.resumed": RunState._run_resumed,
    "run.retried": RunState._run_retried,
    "run.forked": RunState._run_forked,
    "run.steered": RunState._run_steered,
    "run.throttled": RunState._run_throttled,
    "model.requested": RunState._model_requested,
    "model.retried": RunState._model_retried,
    "model.replied": RunState._model_replied,
    "answer.rejected": RunState._answer_rejected,
    "step.requested": RunState._step_requested,
    "input.requested": RunState._input_requested,
    "input.received": RunState._input_received,
    "input.screened": RunState._input_screened,
    "tool.started": RunState._tool_started,
    "tool.deferred": RunState._tool_deferred,
    "tool.finished": RunState._tool_finished,
    "context.compacted": RunState._context_compacted,
}
