"""The cost of a call: at the user's own prices, else as the reply states it, else from the list."""

import time
from collections.abc import Mapping

from roundtrace._base.prices import Price, token_cost
from roundtrace._base.records import Details, Reply, Request, Usage, known_sum

from .listings import UNKNOWN_COST, Cost, is_only_tokens, listing_of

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


def _own_price(models: tuple[str | None, ...]) -> Price | None:
    return next(filter(None, (_own_prices.get(model.lower()) for model in models if model)), None)


def price_of(request: Request, reply: Reply) -> Price | None:
    """What a call's plain tokens cost. Before the call, `reply` is an empty one."""
    models = reply.model, request.model
    if price := _own_prices and _own_price(models):
        return price
    listing = listing_of(request.endpoint, models, reply.price_tier, time.time() // 60)
    return listing.price(reply.usage.input_tokens) if listing else None


def cost_of(request: Request, reply: Reply) -> Cost:
    models = reply.model, request.model
    if reply.charge is not None and not _own_price(models):
        return Cost(reply.charge, True)
    if not reply.usage_by_model:
        return _share_cost(request, reply, models, reply.usage, reply.usage_details)
    shares = [
        _share_cost(request, reply, (model,) if model else models, usage, details)
        for model, usage, details in reply.usage_by_model
    ]
    is_complete = all(share.dollars is not None and share.is_complete for share in shares)
    return Cost(known_sum(share.dollars for share in shares), is_complete)


def _share_cost(
    request: Request, reply: Reply, models: tuple[str | None, ...], usage: Usage, details: Details
) -> Cost:
    if usage.input_tokens is None or usage.output_tokens is None:
        return UNKNOWN_COST
    if price := _own_prices and _own_price(models):
        return Cost(token_cost(price, usage, details), is_only_tokens(details))
    listing = listing_of(request.endpoint, models, reply.price_tier, time.time() // 60)
    cost = listing.cost(usage, details) if listing else UNKNOWN_COST
    if cost.dollars and reply.price_factor != 1:
        return cost._replace(dollars=cost.dollars * reply.price_factor)
    return cost
