"""Make one attempt at the model's next reply."""

import asyncio
from collections import Counter
from contextlib import nullcontext
from functools import partial
from time import monotonic
from typing import get_args

from runlane.broker.runs.children import charge
from runlane.broker.runs.ops import CheckAncestors
from runlane.schemas.events import ModelDelta, ModelReplied, ModelRequested
from runlane.schemas.messages import Stop, Usage, files_among
from runlane.schemas.state.conversation import CHARS_PER_TOKEN
from runlane.schemas.state.ending import escalated
from runlane.schemas.text.canonical import canonical
from runlane.schemas.text.errors import name_of
from runlane.schemas.text.masking import mask_secrets
from runlane.worker.agents.compaction import is_crowded, make_room
from runlane.worker.agents.deltas import Deltas
from runlane.worker.agents.fallback import ModelCrash, Route
from runlane.worker.agents.open_models import OpenModel
from runlane.worker.agents.prompt import Prompt
from runlane.worker.agents.rate_limit import Booking, RateLimiter
from runlane.worker.agents.resolved import ResolvedAgent
from runlane.worker.middleware.input import screen_earlier
from runlane.worker.middleware.models import Exchange, discard
from runlane.worker.models import Model, ModelError, Reply, Request, check_reply
from runlane.worker.models.base import provider_of
from runlane.worker.models.protocols.base import HttpModel
from runlane.worker.run.active import ActiveRun
from runlane.worker.run.exits import End, Exit, is_own_failure

_STOPS = get_args(Stop)
MAX_CALLS = 1000
MAX_IDENTICAL_CALLS = 10
"""Of a `once` tool, in one reply. A model that is stuck in a loop writes the same call until its tokens run out."""


class Overtaken(Exit):
    """A steering message came before the request was sent. The next attempt keeps this one's turn at the model."""

    def __init__(self, limiter: RateLimiter, booking: Booking | None) -> None:
        self.limiter = limiter
        self.booking = booking


async def ask_model(run: ActiveRun, prompt: Prompt, overtaken: Overtaken | None) -> Overtaken | None:
    """Record a reply; or record a failure, and wait until it is time for the loop to call this again.

    If a steering message comes first, this sends nothing, and returns what the next call is to be given.
    """
    state, agent = run.state, prompt.agent
    if run.journal.claim.lineage:
        await _check_ancestors(run)
    if state.has_unscreened_answers:
        await screen_earlier(run)
    if state.has_files:
        await run.load(files_among(state.conversation.messages))
    position = Route(agent, state.failures).position if state.failures else 0
    model, limiter = agent.models[position], agent.limiters[position]
    if agent.chooses_models:
        agent.open_models.make_way(run, limiter)
    try:
        if not overtaken and is_crowded(state, agent.definition.compact_at):
            await make_room(
                run, agent.definition.compact_at, partial(_summarise, run, agent, OpenModel(model, limiter))
            )
        await _Attempt(run, prompt, overtaken).make(model, limiter)
    except ModelError as error:
        await Route(agent, state.failures).recover(run, error)
    except Overtaken as kept:
        return kept
    return None


async def _check_ancestors(run: ActiveRun) -> None:
    """End a sub-agent whose parent is ending, or whose siblings have used up the budget that they share."""
    run.journal.attach(CheckAncestors())
    await run.commit()
    run.raise_if_stopped()
    if spent := run.journal.exhausted:
        raise End(escalated(spent, f"The {spent} limit that this run shares with its parent is used up."))


class _Attempt:
    """Sends a request, and records the reply that is kept."""

    __slots__ = ("_began", "_deltas", "_may_give_way", "_model", "_overtaken", "_prompt", "_run", "_sent_prompt")

    def __init__(self, run: ActiveRun, prompt: Prompt, overtaken: Overtaken | None) -> None:
        if invalid_replies := sum(one.kind == "invalid_reply" and one.usage is not None for one in run.state.failures):
            prompt = prompt.nudged(invalid_replies)
        self._run = run
        self._overtaken = overtaken
        self._may_give_way = not overtaken
        """Only once, and only before its first call, so that no flow of messages can hold a request back."""
        self._prompt = self._sent_prompt = prompt
        self._model: Model | None = None
        """The model whose reply is awaited."""
        self._deltas: Deltas | None = None
        self._began = monotonic()

    async def make(self, model: Model, limiter: RateLimiter) -> None:
        run = self._run
        request = self._prompt.request(run.state.conversation)
        if run.hooks.around_model or run.hooks.on_output:
            return await self._through_hooks(OpenModel(model, limiter), request)
        try:
            self._record(await self._send(model, limiter, request), model.name)
        except asyncio.CancelledError:
            if self._model and isinstance(run.stop, End) and not run.journal.closed:
                self._record(self._broken_off(model), model.name)  # the user has seen it, so it stays
            raise

    async def _through_hooks(self, opened: OpenModel, request: Request) -> None:
        run, agent = self._run, self._prompt.agent

        async def send(opened: OpenModel, request: Request) -> Reply:
            try:
                return await self._send(opened.model, opened.limiter, request)
            except asyncio.CancelledError:
                if self._model and exchange.sent:
                    exchange.sent.usage = self._broken_off(self._model).usage
                raise
            except Overtaken:
                exchange.sent = None
                raise

        exchange = Exchange(run, agent, opened, request, send)
        async with exchange.reply() as reply:
            _check_calls(reply, agent)
            name, text = exchange.source.name if exchange.source else "middleware", mask_secrets(reply.text)
            streamed = self._published if exchange.sent else ""
            if not exchange.sent:
                self._deltas = None
            if self._streams and streamed != text:
                if streamed or self._reasoning:
                    discard(run, name, None)
                    self._deltas = None
                if text:
                    run.emit(ModelDelta(step=run.state.step + 1, attempt=run.state.attempts, text=text))
            self._record(reply, name, exchange.is_typed)

    async def _send(self, model: Model, limiter: RateLimiter, request: Request) -> Reply:
        run, state = self._run, self._run.state
        self._model = self._deltas = None
        kept, self._overtaken = self._overtaken, None
        booking = kept.booking if kept and kept.limiter is limiter else await limiter.wait_turn(run)
        await run.confirm_claim()  # here too, so that a wait for Redis is no part of the attempt
        if run.journal.claim.steered and self._may_give_way:
            raise Overtaken(limiter, booking)
        self._may_give_way = False
        step, provider = state.step + 1, provider_of(model)
        requested = ModelRequested(step=step, attempt=state.attempts + 1, model=model.name, provider=provider)
        self._sent_prompt = self._prompt.as_sent(request, state.conversation)
        self._sent_prompt.record(run.journal, requested)
        self._model, self._began = model, monotonic()
        self._deltas = Deltas(run.journal, requested) if self._streams else None
        request.on_reasoning = self._deltas.add_reasoning if self._deltas else None
        try:
            with self._deltas or nullcontext() as request.on_text:
                reply = await _reply(run, model, limiter, booking, request)
        except ModelError as error:
            if (self._published or self._reasoning) and not error.usage:
                error.usage = self._broken_off(model).usage
                if error.usage.cost is None and getattr(model, "priced", True):
                    error.usage.cost = 0.0  # only its replies state costs, and an unknown one ends a run with a limit
            raise
        if not _is_built_in(model):
            check_reply(request, reply)
        _check_calls(reply, self._prompt.agent)
        return reply

    @property
    def _streams(self) -> bool:
        return self._run.job.stream and not self._run.hooks.on_output

    @property
    def _published(self) -> str:
        return self._deltas.published if self._deltas else ""

    @property
    def _reasoning(self) -> str:
        return self._deltas.reasoning if self._deltas else ""

    def _broken_off(self, model: Model) -> Reply:
        usage = _estimate(self._run, self._prompt.agent, model, self._reasoning + self._published)
        return Reply(self._published, usage=usage, stop="length")

    def _record(self, reply: Reply, model: str, typed: bool = False) -> None:
        # A reply that is not whole may hold calls that parse and yet are not what was meant.
        torn = reply.stop != "done" and bool(reply.tool_calls)
        native = None if torn else reply.native
        replied = ModelReplied(
            step=self._run.state.step + 1,
            model=model,
            text=mask_secrets(reply.text),
            tool_calls=[] if torn else reply.tool_calls,
            stop=reply.stop,
            usage=reply.usage,
            latency=round(monotonic() - self._began, 4),
            native=native,
            setup=self._sent_prompt.setup if native else None,
            typed=typed,
            reasoning=self._reasoning,
        )
        self._run.emit(replied, *charge(self._run.journal.claim, reply.usage))


def _estimate(run: ActiveRun, agent: ResolvedAgent, model: Model, text: str) -> Usage:
    """Guess the usage of a reply that broke off after `text`. The provider has not counted it, and will bill it."""
    conversation = run.state.conversation
    prompt = conversation.estimate_tokens() + (0 if conversation.measured else len(agent.prompt) // CHARS_PER_TOKEN)
    usage = Usage(input_tokens=max(prompt, 1), output_tokens=len(text) // CHARS_PER_TOKEN, estimated=True)
    if cost_of := getattr(model, "cost_of", None):
        usage.cost = cost_of(usage)
    return usage


def _check_calls(reply: Reply, agent: ResolvedAgent) -> None:
    calls, problem = reply.tool_calls, None
    if len(calls) > MAX_CALLS:
        problem = f"{len(calls):,} calls in one reply, over the limit of {MAX_CALLS:,}"
    elif len(calls) > MAX_IDENTICAL_CALLS:
        effects = (call for call in calls if (tool := agent.tools.get(call.name)) and tool.effect == "once")
        for (name, _), count in Counter((call.name, canonical(call.arguments)) for call in effects).most_common(1):
            if count > MAX_IDENTICAL_CALLS:
                problem = f"{count:,} identical calls to {name} in one reply, over the limit of {MAX_IDENTICAL_CALLS}"
    if problem:
        raise ModelError(f"It made {problem}, so none was run.", "invalid_reply", usage=reply.usage)


async def _summarise(run: ActiveRun, agent: ResolvedAgent, opened: OpenModel, request: Request) -> Reply:
    async def send(opened: OpenModel, request: Request) -> Reply:
        booking = await opened.limiter.wait_turn(run)
        return await _reply(run, opened.model, opened.limiter, booking, request)

    if not (run.hooks.around_model or run.hooks.on_output):
        return await send(opened, request)
    async with Exchange(run, agent, opened, request, send).reply(is_summary=True) as reply:
        return reply


def _is_built_in(model: Model) -> bool:
    """Whether it is one of runlane's own clients, which check their replies and stop when they are cancelled."""
    return getattr(model.reply, "__func__", None) is HttpModel.reply


async def _reply(
    run: ActiveRun, model: Model, limiter: RateLimiter, booking: Booking | None, request: Request
) -> Reply:
    """Call the model, which may be the app's own code, and tell its rate limiter how that went."""
    try:
        if _is_built_in(model):
            await run.confirm_claim()
            reply = await model.reply(request)
        else:
            reply = await run.call_as_holder(model.name, partial(model.reply, request))
        if reply.stop not in _STOPS:
            raise ValueError(f"A reply's stop is one of {', '.join(_STOPS)}, not {reply.stop!r}.")
    except ModelError as error:
        if error.kind == "rate_limit":
            limiter.note_refusal(error.retry_after)
        raise
    except BaseException as error:
        if not is_own_failure(error):
            raise
        run.log.user_crash("model.crashed", error, run_id=run.id, model=model.name)
        raise ModelCrash(name_of(error)) from error
    if booking:
        limiter.note_usage(booking, reply.usage.tokens)
    return reply
