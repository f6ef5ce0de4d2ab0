"""The `attributes` and `labels` that users put on their runs."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from .checks import require
from .records import short
from .values import Unreadable, simplified

AttributeValue = str | bool | int | float | UUID | Sequence[str] | Sequence[int] | Sequence[float]
"""What a span can hold. A UUID or an enum's member is taken as its text or its value."""

MAX_ATTRIBUTES = 32
MAX_LABELS = 8

_MAX_ITEMS = 64
_OUR_ATTRIBUTES = ("roundtrace.", "gen_ai.usage.")
_LABEL = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
# Prometheus writes these with underscores. One of the user's would be mixed into ours or its own.
_TAKEN_LABEL = re.compile(
    r"(gen.ai|roundtrace|otel|server|service)[_.-].*|error.type|job|instance|le"
)


def _scalar(value: Any) -> Any:
    """None if OTLP cannot carry the value."""
    with suppress(Unreadable):
        value = value if type(value) is bool else simplified(value)
    if type(value) is str:
        return short(value) or ""
    if type(value) is int:
        return value if value.bit_length() < 64 else short(hex(value))
    return value if type(value) in (bool, float) else None


def _entries(option: str, given: Any, most: int) -> dict[Any, Any]:
    """A value of None is left out, so that a missing user id does not fail a request."""
    if not isinstance(given, Mapping) or len(given) > most:
        raise ValueError(f"{option} must be a mapping with at most {most} keys")
    return {key: value for key, value in given.items() if value is not None}


def checked_attributes(option: str, given: Any) -> dict[str, Any]:
    attributes = {}
    for key, value in _entries(option, given, MAX_ATTRIBUTES).items():
        is_free = isinstance(key, str) and short(key) == key and not key.startswith(_OUR_ATTRIBUTES)
        require(is_free, f"a key of {option}", "a short name that is not roundtrace's own", key)
        is_list = isinstance(value, list | tuple)
        values = tuple(map(_scalar, value[:_MAX_ITEMS] if is_list else [value]))
        is_valid = None not in values and len(set(map(type, values))) <= 1
        expected = "text, a number, a bool, or a list of one of those"
        require(is_valid, f"{option}[{key!r}]", expected, type(value))
        attributes[key] = values if is_list else values[0]
    return attributes


def checked_labels(option: str, given: Any) -> dict[str, str]:
    labels = {}
    for key, value in _entries(option, given, MAX_LABELS).items():
        is_name = isinstance(key, str) and _LABEL.fullmatch(key) and not _TAKEN_LABEL.fullmatch(key)
        expected = "a name such as 'tenant', which neither roundtrace nor Prometheus uses"
        require(bool(is_name), f"a key of {option}", expected, key)
        plain = _scalar(value)
        require(isinstance(plain, str | int), f"{option}[{key!r}]", "text", type(value))
        labels[key] = str(plain)
    return labels
