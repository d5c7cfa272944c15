"""What a reply costs, from the user's prices or from the list that genai-prices bundles."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from runlane.schemas.errors import DefinitionError
from runlane.worker.models.presets import CUSTOM, Preset

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# Nobody else can serve these, so behind a gateway they still cost what their makers ask.
_CLOSED_MODEL = re.compile(r"gpt-(?!oss)|o\d|claude-|gemini-|grok-", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Prices:
    """US dollars per million tokens. Reading and writing the cache cost the same as `input` unless given."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for price in (self.input, self.output, *(price for price in astuple(self)[2:] if price is not None)):
            if not (isinstance(price, int | float) and 0 <= price < math.inf):
                raise DefinitionError(f"a price is a number of dollars, zero or more, not {price!r}")


class Tokens(NamedTuple):
    """Counts as they are billed. `input` and `output` include the kinds listed after them."""

    input: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    output: int
    reasoning: int


class _Rates(NamedTuple):
    above: int
    """These rates hold for prompts of more tokens than this."""
    input: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    output: float
    reasoning: float
    request: float

    def cost(self, tokens: Tokens) -> float:
        prompt, read, written, written_1h, output, reasoning = tokens
        per_million = (
            max(prompt - read - written, 0) * self.input
            + read * self.cache_read
            + max(written - written_1h, 0) * self.cache_write
            + written_1h * self.cache_write_1h
            + max(output - reasoning, 0) * self.output
            + reasoning * self.reasoning
        )
        return per_million / 1e6 + self.request


Tariff = Callable[[Tokens], float]


def given_tariff(prices: Prices) -> Tariff:
    read = prices.input if prices.cache_read is None else prices.cache_read
    write = prices.input if prices.cache_write is None else prices.cache_write
    return _Rates(-1, prices.input, read, write, write, prices.output, prices.output, 0).cost


def listed_tariff(name: str, preset: Preset, url: str, fields: dict[str, Any]) -> Tariff | None:
    """The list price, or None. `fields` are those of the request, where some choose a dearer service."""
    searches: list[tuple[str | None, str | None]] = []
    if preset.priced_as:
        searches.append((preset.priced_as, None))
    if preset is CUSTOM and url.startswith("https:"):
        searches.append((None, url))
    if preset is CUSTOM and _CLOSED_MODEL.match(name):
        searches.append((None, None))
    for provider_id, api_url in searches:
        from genai_prices.data_snapshot import get_snapshot  # takes a third of a second

        try:
            _, model = get_snapshot().find_provider_model(name, None, provider_id, api_url)
        except LookupError:
            continue
        service: dict[str, str] = {key: fields[key] for key in ("service_tier", "speed") if key in fields}
        # An entry without token prices is either free or priced in a way that tokens cannot tell.
        if model.get_prices(datetime.now(UTC)).input_mtok is not None or name.endswith(":free"):
            return _ListPrice(model, service).cost
    return None


class _ListPrice:
    """Keeps one model's prices as floats, since genai-prices' own sum costs as much as a whole call."""

    def __init__(self, model: "ModelInfo", service: dict[str, str]) -> None:
        self._model = model
        self._service = service
        self._tiers: list[_Rates] = []
        self._minute = 0.0

    def cost(self, tokens: Tokens) -> float:
        now = time.time()
        if now // 60 != self._minute:  # some prices follow the date or the time of day
            self._tiers, self._minute = self._tiers_at(now), now // 60
        for rates in self._tiers:
            if tokens.input > rates.above:
                break
        return rates.cost(tokens)

    def _tiers_at(self, now: float) -> list[_Rates]:
        prices = vars(self._model.get_prices(datetime.fromtimestamp(now, UTC), self._service))
        starts = {tier.start for price in prices.values() for tier in getattr(price, "tiers", ())}
        return [_rates_above(start, prices) for start in sorted({-1, *starts}, reverse=True)]


def _rates_above(start: int, prices: dict[str, Any]) -> _Rates:
    def rate(key: str, otherwise: float = 0.0) -> float:
        price = prices.get(key)
        if price is None:
            return otherwise
        reached = [tier.price for tier in getattr(price, "tiers", ()) if tier.start <= start]
        return float(reached[-1] if reached else getattr(price, "base", price))

    prompt, output = rate("input_mtok"), rate("output_mtok")
    write = rate("cache_write_mtok", prompt)
    return _Rates(
        above=start,
        input=prompt,
        cache_read=rate("cache_read_mtok", prompt),
        cache_write=write,
        cache_write_1h=rate("cache_write_1h_mtok", write),
        output=output,
        reasoning=rate("output_reasoning_mtok", output),
        request=rate("requests_kcount") / 1000,
    )
