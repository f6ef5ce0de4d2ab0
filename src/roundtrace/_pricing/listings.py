"""Finds a model in genai-prices, and prices a usage at its rates."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from roundtrace._base import vendors
from roundtrace._base.prices import Price, token_cost
from roundtrace._base.records import Details, Endpoint, Usage

from .loading import price_list

_TOKEN_PRICES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")
# These special prices apply to every call. The others apply only if the usage details have a count.
_ALWAYS_BILLED = ("requests_kcount", "output_reasoning_mtok")
_TEXT_DETAILS = frozenset(
    {"cache_write_1h_tokens", "input_text_tokens", "output_text_tokens", "cache_text_read_tokens"}
)
# Anybody can run a server for these providers' clients. The clouds' clients reach only the clouds.
_IMITATED = ("openai", "anthropic", "gcp.gemini")
_VERSION_WITH_A_DOT = re.compile(r"(?<=\d)\.(?=\d)")


class Cost(NamedTuple):
    """US dollars, if they are known."""

    dollars: float | None = None
    is_complete: bool = False
    """False if something more was billed, whose price we do not know."""
    price: Price | None = None
    """The rates of its plain tokens, if those are what it was worked out from."""


UNKNOWN_COST = Cost()


def is_only_tokens(details: Details) -> bool:
    return not details or all(name.endswith("_tokens") for name in details)


class Listing:
    """One model's prices. The library takes 140 us for a round, so we price plain tokens here."""

    def __init__(self, prices: Any, *, factor: float, may_be_dearer: bool) -> None:
        self._prices, self._factor, self._may_be_dearer = prices, factor, may_be_dearer
        self._listed = listed = {k: rate for k, rate in vars(prices).items() if rate is not None}
        self._bills_only_tokens = not any(key in listed for key in _ALWAYS_BILLED)
        rates = [listed.get(f"{name}_mtok") for name in _TOKEN_PRICES]
        self._tiers: list[tuple[int, Price]] = []
        if not listed:  # This is how the list says that a model is free.
            self._tiers = [(-1, Price(0, 0))]
        elif rates[0] is not None:
            rates[1] = rates[1] or 0  # An embedding has no output.
            starts = {tier.start for rate in rates for tier in getattr(rate, "tiers", ())}
            for start in sorted({-1, *starts}, reverse=True):
                each: list[Any] = [_rate_above(rate, start) for rate in rates]
                self._tiers.append((start, Price(*(r and float(r) * factor for r in each))))

    def price(self, input_tokens: int | None) -> Price | None:
        for start, price in self._tiers:
            if (input_tokens or 0) > start:
                return price
        return None

    def cost(self, usage: Usage, details: Details) -> Cost:
        price = self.price(usage.input_tokens)
        if price and self._bills_only_tokens and (not details or _TEXT_DETAILS.issuperset(details)):
            return Cost(token_cost(price, usage, details), not self._may_be_dearer, price)
        if not (price or any(key.endswith("_mtok") for key in self._listed)):
            return UNKNOWN_COST
        priced = {
            name: amount
            for name, amount in (details or {}).items()
            if name.endswith("_tokens") or f"{name}_kcount" in self._listed
        }
        is_complete = len(priced) == len(details or ()) and not self._may_be_dearer
        return Cost(self._library_cost(usage, priced), is_complete)

    def _library_cost(self, usage: Usage, details: dict[str, int]) -> float | None:
        from genai_prices import Usage as LibraryUsage

        # The library will not guess how much of a cache is audio. If none is reported, it is none.
        media = (name.split("_")[1] for name in details if name.startswith("input_"))
        counts = {**{f"cache_{medium}_read_tokens": 0 for medium in media}, **details}
        whole = LibraryUsage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens or 0,
            cache_write_tokens=usage.cache_write_tokens or 0,
            output_reasoning_tokens=usage.reasoning_tokens or 0,
            **{name: amount for name, amount in counts.items() if "_text_" not in name},
        )
        try:
            return float(self._prices.calc_price(whole)["total_price"]) * self._factor
        except ValueError:  # The parts do not add up to the whole.
            return None


def _rate_above(rate: Any, start: int) -> Any:
    passed = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
    return passed[-1] if passed else getattr(rate, "base", rate)


def _seller(endpoint: Endpoint, model: str) -> Any:
    """The provider in the list whose prices apply to this model on this server."""
    vendor = vendors.VENDORS.get(endpoint.provider, vendors.UNKNOWN_VENDOR)
    list_id: str | None = vendor.price_list or endpoint.provider
    if not endpoint.is_known and endpoint.provider in _IMITATED:
        bare = model.rpartition("/")[2]
        list_id = next((k for k, names in vendors.CLOSED_MODELS.items() if names.match(bare)), None)
    for by_id, by_url in (None, endpoint.url), (list_id, None):
        if by_id or by_url:
            try:
                return price_list.snapshot.find_provider(None, by_id, by_url)
            except LookupError:
                continue
    return None


@lru_cache(maxsize=256)
def _find_model(endpoint: Endpoint, model: str) -> tuple[Any, Any] | None:
    price_list.wait()
    if price_list.snapshot is None or not (provider := _seller(endpoint, model)):
        return None
    # Gateways, Google's endpoints and ARNs put a path before the name, and some write 4.5 for 4-5.
    bare = model.rpartition("/")[2]
    for name in model, bare, _VERSION_WITH_A_DOT.sub("-", bare) if "claude" in bare else bare:
        if found := provider.find_model(name, all_providers=price_list.snapshot.providers):
            return provider, found
    return None


@lru_cache(maxsize=256)
def listing_of(
    endpoint: Endpoint, models: tuple[str | None, ...], tier: tuple[str, str] | None, minute: float
) -> Listing | None:
    """The cache's key has the minute, as some prices depend on the date or the time of day."""
    # Only Bedrock's own id says whether a call went to a region or to the cheaper global profile.
    names = [name.lower() for name in models if name][:: -1 if "aws" in endpoint.provider else 1]
    found = next(filter(None, (_find_model(endpoint, name) for name in names)), None)
    if found is None:
        return None
    provider, info = found
    # A reseller may be priced from the maker's list, but the maker's service tiers do not apply.
    variants = (info.price_variants or ()) if any(info is m for m in provider.models) else ()
    context = dict([tier]) if tier and any(v.when == dict([tier]) for v in variants) else None
    lacks_the_tier = bool(tier and not context and tier[1] not in vendors.USUAL_TIERS)
    if tier and lacks_the_tier and tier[1] not in vendors.DEARER_TIERS:
        return None  # The usual price would not even be a lower bound.
    is_regional = any(
        host.search(endpoint.host or "") and model.match(info.id)
        for host, model in vendors.DEARER_REGIONS
    )
    return Listing(
        info.get_prices(datetime.fromtimestamp(minute * 60, UTC), context),
        factor=vendors.REGIONAL_PREMIUM if is_regional else 1,
        may_be_dearer=lacks_the_tier,
    )
