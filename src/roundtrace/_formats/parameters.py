"""A request's settings, under the conventions' names."""

from collections.abc import Callable
from typing import Any

from roundtrace._base.records import short

from .fields import Fields, items, view

_MOST_STOPS = 16


def _whole(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and abs(value) < 2**63 else None


def _number(value: Any) -> float | None:
    return None if _whole(value) is None else float(value)


def _choices(value: Any) -> int | None:
    return None if _whole(value) == 1 else _whole(value)


def _stops(value: Any) -> list[str] | None:
    stops = [value] if isinstance(value, str) else items(value)
    return list(filter(None, map(short, stops[:_MOST_STOPS]))) or None


# Each has its attribute, the reader of its value, and the keys of all formats.
_PARAMETERS: tuple[tuple[str, Callable[[Any], Any], str], ...] = (
    ("gen_ai.request.max_tokens", _whole, "max_tokens max_completion_tokens max_output_tokens"),
    ("gen_ai.request.max_tokens", _whole, "maxTokens num_predict"),
    ("gen_ai.request.temperature", _number, "temperature"),
    ("gen_ai.request.top_p", _number, "top_p topP"),
    ("gen_ai.request.top_k", _whole, "top_k"),
    ("gen_ai.request.stop_sequences", _stops, "stop stop_sequences stopSequences"),
    ("gen_ai.request.frequency_penalty", _number, "frequency_penalty"),
    ("gen_ai.request.presence_penalty", _number, "presence_penalty"),
    ("gen_ai.request.seed", _whole, "seed"),
    ("gen_ai.request.choice.count", _choices, "n candidate_count"),
    ("gen_ai.request.reasoning.level", short, "reasoning_effort"),
    ("gen_ai.request.previous_response.id", short, "previous_response_id"),
)
_BY_KEY = {key: (name, read) for name, read, keys in _PARAMETERS for key in keys.split()}


def parameters(body: Fields) -> dict[str, Any]:
    found = {}
    for key in filter(_BY_KEY.__contains__, body):
        name, read = _BY_KEY[key]
        if body[key] is not None and (value := read(body[key])) is not None:
            found[name] = value
    return found


def thinking_setting(thinking: Any) -> bool | None:
    """Whether Claude's `thinking` parameter turns thinking on; None if it is not given."""
    kind = view(thinking).get("type")
    return None if kind is None else kind != "disabled"
