"""A model's prices, and what some tokens cost at them."""

import math
from dataclasses import dataclass, fields

from .records import Details, Usage


@dataclass(frozen=True)
class Price:
    """A model's prices, in US dollars for a million tokens, to give to `set_prices`.

    Args:
        input: For input that is neither read from nor written to a cache.
        output: For output, reasoning included.
        cache_read: For input read from a cache. By default, the input price.
        cache_write: For input written to a cache. By default, the input price.
        cache_write_1h: For input written to a cache for an hour. By default, `cache_write`.

    Raises:
        ValueError: If a price is not a number from 0.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            rate = getattr(self, field.name)
            if rate is None and field.default is None:
                continue
            if isinstance(rate, (bool, str)) or rate is None or not 0 <= rate < math.inf:
                raise ValueError(f"{field.name} must be a number from 0; got {rate!r}")
            object.__setattr__(self, field.name, float(rate))


def token_cost(price: Price, usage: Usage, details: Details = None) -> float | None:
    read, written = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0
    written_1h = min(details.get("cache_write_1h_tokens", 0), written) if details else 0
    fresh = (usage.input_tokens or 0) - read - written
    if fresh < 0:
        return None
    write_rate = price.input if price.cache_write is None else price.cache_write
    return (
        fresh * price.input
        + read * (price.input if price.cache_read is None else price.cache_read)
        + (written - written_1h) * write_rate
        + written_1h * (write_rate if price.cache_write_1h is None else price.cache_write_1h)
        + (usage.output_tokens or 0) * price.output
    ) / 1e6
