"""Errors that callers can act on."""

from collections.abc import Sequence
from typing import Any


class RunlaneError(Exception):
    """The base of every error that runlane raises on purpose."""

    accepted: Sequence[Any] = ()
    """From `submit_many`: for each job in order, its run, or None if it was not acknowledged as queued."""


class DefinitionError(RunlaneError, ValueError):
    """A tool, agent, model or setting is wrong. The message says how to mend it."""


class InvalidJobError(RunlaneError, ValueError):
    """A job or a decision is malformed or past a limit. Nothing was queued or decided."""


class InvalidQueryError(RunlaneError, ValueError):
    """A search, a report or an erasure is malformed, or needs an archive where there is none."""


class NotFoundError(RunlaneError, LookupError):
    """No such run, request, thread or key exists for this tenant."""


class ConflictError(RunlaneError):
    """The action does not fit the present state, such as approving a request that has expired."""


class KeyReusedError(ConflictError):
    """An idempotency key was used for a different job. Nothing was queued."""

    run_id: str
    """What that job became: a run, or the ticket of a message that another run took."""


class OverloadedError(RunlaneError):
    """The queue or Redis is full. Nothing was queued; the same call can succeed later."""


class OverBudgetError(RunlaneError):
    """The tenant has reached a cap on its spend that refuses new runs. Nothing was queued."""


class ArchiveError(RunlaneError):
    """The archive that was named cannot serve: it is the wrong one, or refuses this release or these credentials."""


class ArchiveUnavailableError(ArchiveError):
    """The archive is down or slow. The same call can succeed later."""
