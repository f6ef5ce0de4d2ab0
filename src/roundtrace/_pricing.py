"""The cost of a round: the user's own prices first, then the list in genai-prices."""

import asyncio
import os
import threading
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from ._base.asyncs import in_asyncio_loop
from ._base.prices import Price, token_cost
from ._base.records import Details, Endpoint, Reply, Request, Usage
from ._base.safety import contained

_PROVIDER_IDS = {
    "aws.bedrock": "aws",
    "azure.ai.inference": "azure",
    "azure.ai.openai": "azure",
    "gcp.gemini": "google",
    "gcp.vertex_ai": "google",
    "moonshot_ai": "moonshotai",
    "x_ai": "x-ai",
}
_TOKEN_PRICES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
# These special prices apply to every call. The others apply only if the usage details have a count.
_ALWAYS_BILLED = ("requests_kcount", "output_reasoning_mtok")
_TEXT_DETAILS = frozenset(
    {"cache_write_1h_tokens", "input_text_tokens", "output_text_tokens", "cache_text_read_tokens"}
)


_own_prices: dict[str, Price] = {}


def set_prices(prices: Mapping[str, Price]) -> None:
    """Use these prices ahead of the bundled list. They replace those of an earlier call.

    Args:
        prices: By the whole name of the request's or the response's model, in any case.

    Raises:
        ValueError: If a key is not text, or a value is not a `Price`.

    Example:
        >>> roundtrace.set_prices({"m1": roundtrace.Price(input=2.0, output=8.0)})
    """
    global _own_prices  # noqa: PLW0603
    for model, price in prices.items():
        if not isinstance(model, str) or not isinstance(price, Price):
            raise ValueError(
                f"prices must map model names to roundtrace.Price; got {model!r}: {price!r}"
            )
    _own_prices = {model.lower(): price for model, price in prices.items()}


class _PriceList:
    """genai-prices, which is imported on a thread at the first round."""

    def __init__(self) -> None:
        self.loaded = False
        self.snapshot: Any = None
        self._thread = threading.Thread(target=self._load, name="roundtrace-prices")
        self._starting = threading.Lock()

    def _load(self) -> None:
        with contained("loading prices"):
            from genai_prices.data_snapshot import get_snapshot

            self.snapshot = get_snapshot()
        self.loaded = True

    def start_loading(self) -> None:
        if not self.loaded:
            with self._starting:
                if self._thread.ident is None:
                    with contained("loading prices"):
                        self._thread.start()
                        return
                    self.loaded = True  # No thread can be started, so there are no list prices.

    def wait(self) -> None:
        self.start_loading()
        if not self.loaded and self._thread is not threading.current_thread():
            self._thread.join()

    async def wait_off_loop(self) -> None:
        """Call this before an async round, so that pricing the round cannot stall the loop."""
        if not self.loaded and in_asyncio_loop():
            # This polls, as the loop's executor is the application's and may be full or shut down.
            self.start_loading()
            while not self.loaded:
                await asyncio.sleep(0.005)

    def finish_before_fork(self) -> None:
        # The child would inherit a half-done import, and its lock.
        if self._thread.ident is not None:
            self.wait()


price_list = _PriceList()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=price_list.finish_before_fork)


class _Listing:
    """One model's prices. The library takes 140 us for a round, so we price plain tokens here."""

    def __init__(self, prices: Any) -> None:
        self._prices = prices
        listed = {key: rate for key, rate in vars(prices).items() if rate is not None}
        rates = [listed.get(f"{name}_mtok") for name in _TOKEN_PRICES]
        self._tiers: list[tuple[int, Price]] = []
        self._bills_only_tokens = not any(key in listed for key in _ALWAYS_BILLED)
        if None not in rates[:2]:
            starts = {tier.start for rate in rates for tier in getattr(rate, "tiers", ())}
            self._tiers = [
                (start, Price(*(_rate_above(rate, start) for rate in rates)))
                for start in sorted({-1, *starts}, reverse=True)
            ]
        self._has_token_prices = any(key.endswith("_mtok") for key in listed)

    def price(self, input_tokens: int | None) -> Price | None:
        for start, price in self._tiers:
            if (input_tokens or 0) > start:
                return price
        return None

    def cost(self, usage: Usage, details: Details) -> float | None:
        is_plain = self._bills_only_tokens and (not details or _TEXT_DETAILS.issuperset(details))
        if is_plain and (price := self.price(usage.input_tokens)):
            return token_cost(price, usage, details)
        return self._library_cost(usage, details) if self._has_token_prices else None

    def _library_cost(self, usage: Usage, details: Details) -> float | None:
        from genai_prices import Usage as LibraryUsage

        counts = LibraryUsage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens or 0,
            cache_write_tokens=usage.cache_write_tokens or 0,
            output_reasoning_tokens=usage.reasoning_tokens or 0,
            **{name: amount for name, amount in (details or {}).items() if "_text_" not in name},
        )
        try:
            return float(self._prices.calc_price(counts)["total_price"])
        except ValueError:  # The parts do not add up to the whole.
            return None


def _rate_above(rate: Any, start: int) -> Any:
    passed = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
    return passed[-1] if passed else getattr(rate, "base", rate)


@lru_cache(maxsize=256)
def _find_model(endpoint: Endpoint, model: str) -> tuple[Any, Any] | None:
    price_list.wait()
    if price_list.snapshot is None:
        return None
    provider_id = _PROVIDER_IDS.get(endpoint.provider, endpoint.provider)
    for by_id, by_url in ((None, endpoint.url), (provider_id, None)):
        if by_id or by_url:
            try:
                provider = price_list.snapshot.find_provider(None, by_id, by_url)
            except LookupError:
                continue
            found = provider.find_model(model.lower(), all_providers=price_list.snapshot.providers)
            return (provider, found) if found else None
    return None


@lru_cache(maxsize=256)
def _listing(
    endpoint: Endpoint, models: tuple[str | None, ...], tier: tuple[str, str] | None, minute: float
) -> _Listing | None:
    """The cache's key has the minute, as some prices depend on the date or the time of day."""
    found = next(filter(None, (_find_model(endpoint, model) for model in models if model)), None)
    if found is None:
        return None
    provider, info = found
    # A reseller may be priced from the maker's list, but the maker's service tiers do not apply.
    context = dict([tier]) if tier and any(info is own for own in provider.models) else None
    return _Listing(info.get_prices(datetime.fromtimestamp(minute * 60, UTC), context))


def cost_of(request: Request, reply: Reply) -> float | None:
    """In US dollars; None unless both the usage and the price are known."""
    endpoint, tier, models = request.endpoint, reply.price_tier, (reply.model, request.model)
    if not reply.usage_by_model:
        return _share_cost(endpoint, models, tier, reply.usage, reply.usage_details)
    total = 0.0
    for model, usage, details in reply.usage_by_model:
        cost = _share_cost(endpoint, (model,) if model else models, tier, usage, details)
        if cost is None:
            return None
        total += cost
    return total


def price_of(request: Request, reply: Reply) -> Price | None:
    """What a round's plain tokens cost. Before the round, `reply` is an empty one."""
    models = reply.model, request.model
    if price := _own_prices and _own_price(models):
        return price
    listing = _listing(request.endpoint, models, reply.price_tier, time.time() // 60)
    return listing.price(reply.usage.input_tokens) if listing else None


def _own_price(models: tuple[str | None, ...]) -> Price | None:
    return next(filter(None, (_own_prices.get(model.lower()) for model in models if model)), None)


def _share_cost(
    endpoint: Endpoint,
    models: tuple[str | None, ...],
    tier: tuple[str, str] | None,
    usage: Usage,
    details: Details,
) -> float | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    if price := _own_prices and _own_price(models):
        return token_cost(price, usage, details)
    listing = _listing(endpoint, models, tier, time.time() // 60)
    return listing.cost(usage, details) if listing else None
