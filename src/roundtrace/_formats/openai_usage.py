"""Reads a usage in OpenAI's shape, and the fields that its imitators add to that."""

import math
from typing import Any

from roundtrace._base import vendors
from roundtrace._base.records import Reply, Usage

from .fields import Fields, count, positive, text, view

UsageKeys = tuple[str, str, str, str]
"""A format's keys for the input count, the output count, and the details of each."""
CHAT_KEYS = (
    "prompt_tokens",
    "completion_tokens",
    "prompt_tokens_details",
    "completion_tokens_details",
)
RESPONSES_KEYS = ("input_tokens", "output_tokens", "input_tokens_details", "output_tokens_details")

_VENDORS_KEYS = frozenset(
    {
        *vendors.CACHE_READ_KEYS,
        *vendors.CACHE_WRITE_KEYS,
        *vendors.BILLED_EXTRAS,
        *vendors.STATED_CHARGES,
        "reasoning_tokens",
        "service_tier",
    }
)


def _largest(known: int | None, usage: Fields, keys: tuple[str, ...]) -> int | None:
    counts = known, *(count(usage.get(key)) for key in keys)
    return max((each for each in counts if each is not None), default=None)


def _dollars(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < math.inf else None


def stated_charge(usage: Fields) -> float | None:
    for key, unit in vendors.STATED_CHARGES.items():
        amount = _dollars(view(usage.get(key)).get("total_cost", usage.get(key)))
        if amount is not None:
            # With the user's own key, OpenRouter bills only a fee and the provider bills the rest.
            upstream = view(usage.get("cost_details")).get("upstream_inference_cost")
            return amount * unit + ((_dollars(upstream) or 0) if usage.get("is_byok") else 0)
    return None


def read_usage(body: Fields, usage: Fields, keys: UsageKeys, reply: Reply) -> None:
    input_tokens, output_tokens, inputs, outputs = map(usage.get, keys)
    input_tokens, output_tokens = count(input_tokens), count(output_tokens)
    cache_read = cache_write = reasoning = details = None
    tier = body.get("service_tier")
    if inputs or outputs:
        inputs, outputs = view(inputs), view(outputs)
        cache_read = count(inputs.get("cached_tokens", inputs.get("cache_read_input_tokens")))
        cache_write = count(inputs.get("cache_write_tokens"))
        reasoning = count(outputs.get("reasoning_tokens"))
        heard, spoken = inputs.get("audio_tokens"), outputs.get("audio_tokens")
        if heard or spoken:
            details = positive(input_audio_tokens=heard, output_audio_tokens=spoken)
    if not _VENDORS_KEYS.isdisjoint(usage):
        cache_read = _largest(cache_read, usage, vendors.CACHE_READ_KEYS)
        cache_write = _largest(cache_write, usage, vendors.CACHE_WRITE_KEYS)
        reasoning = _largest(reasoning, usage, ("reasoning_tokens",))
        extras = positive(**{name: usage.get(key) for key, name in vendors.BILLED_EXTRAS.items()})
        details = {**(details or {}), **extras} if extras else details
        reply.charge, tier = stated_charge(usage), tier or usage.get("service_tier")
    if input_tokens is not None and output_tokens is not None:
        cached = (cache_read or 0) + (cache_write or 0)
        unlisted = (count(usage.get("total_tokens")) or 0) - input_tokens - output_tokens
        if cached > input_tokens or (cached and unlisted == cached != reasoning):
            input_tokens += cached  # Gateways pass on Claude's count, which leaves the cache out.
        elif unlisted > 0 and (unlisted == reasoning or not reasoning):
            # xAI and Gemini leave reasoning out of the output count, which shows in the total.
            output_tokens, reasoning = output_tokens + unlisted, unlisted
        elif reasoning and reasoning > output_tokens:
            output_tokens += reasoning
    reply.usage = Usage(input_tokens, output_tokens, cache_read, cache_write, reasoning)
    reply.usage_details = details
    reply.price_tier = ("service_tier", tier) if text(tier) and isinstance(tier, str) else None
