"""Read from a finished run's journal what it is searched by, and what it used."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from runlane.schemas.events import parse_event
from runlane.schemas.search import Labels, is_failure, labels_of, words_of

DAY = 86_400

_COPIED_UP_TO = (b'{"type":"run.retried"', b'{"type":"run.forked"')
_SPENDING = (b'{"type":"model.replied"', b'{"type":"model.retried"', b'{"type":"context.compacted"')
_SUMMARIES = "(compaction)"
"""Stands for the model that compacted a conversation, which the journal does not name."""


@dataclass(slots=True)
class Amounts:
    """The sums in a row of `tables.usage`."""

    runs: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    unpriced: int = 0


@dataclass(slots=True)
class Facts:
    labels: Labels
    words: set[str]
    tool_failed: bool = False
    usage: dict[tuple[int, str], Amounts] = field(default_factory=lambda: defaultdict(Amounts))
    """By day and model."""


class _Usage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None


class _Job(Struct):
    input: Any = None


class _Glance(Struct):
    """The few fields of any event that facts come from. To parse events whole would be half of an archiver's work."""

    type: str = ""
    at: float = 0.0
    model: str | None = None
    usage: _Usage | None = None
    job: _Job | None = None
    input: Any = None
    output: Any = None
    metadata: dict[str, Any] | None = None
    origin: str | None = None


_decode = Decoder(_Glance).decode


def facts_of(lines: Sequence[bytes], finished_at: float) -> Facts:
    """Only the run's own events count. Those that it copied, and its sub-agents', are other runs' facts."""
    first, last = _ends(lines)
    facts, model, origin = Facts(labels_of(last.metadata), _words(lines, first, last)), "", None
    for line in lines:
        if line.startswith(_COPIED_UP_TO):
            facts, model, origin = Facts(facts.labels, facts.words), "", origin or _glance(line).origin
        elif line.startswith(_SPENDING):
            event = _glance(line)
            model = event.model or model
            if usage := event.usage:
                amounts = facts.usage[int(event.at // DAY), _SUMMARIES if event.type == "context.compacted" else model]
                amounts.input_tokens += usage.input_tokens
                amounts.output_tokens += usage.output_tokens
                amounts.cost += usage.cost or 0.0
                amounts.unpriced += usage.cost is None
        elif _may_be_failure(line) and is_failure(parse_event(line)):
            facts.tool_failed = True
    facts.usage[int(finished_at // DAY), model].runs += 1
    if origin:
        facts.labels |= labels_of_forks(origin)
    return facts


def labels_of_forks(origin: str) -> Labels:
    """The archive finds an origin's forks by a label, so that even a new Redis knows of them."""
    return frozenset({("\0origin", origin)})


def words_of_journal(lines: Sequence[bytes]) -> set[str]:
    return _words(lines, *_ends(lines))


def _words(lines: Sequence[bytes], first: _Glance, last: _Glance) -> set[str]:
    steering = [_glance(line).input for line in lines if line.startswith(b'{"type":"run.steered"')]
    return words_of([(first.job or first).input, *steering], last.output)


def _ends(lines: Sequence[bytes]) -> tuple[_Glance, _Glance]:
    return (_glance(lines[0]), _glance(lines[-1])) if lines else (_Glance(), _Glance())


def _glance(line: bytes) -> _Glance:
    try:
        return _decode(line)
    except (ValueError, RecursionError):  # one bad event must not keep every later run in Redis
        return _Glance()


def _may_be_failure(line: bytes) -> bool:
    """Spares parsing the results of calls that went well, which are most of a journal."""
    return line.startswith(b'{"type":"tool.finished"') and (
        b'"outcome":"error"' in line or b'"outcome":"unknown"' in line
    )
