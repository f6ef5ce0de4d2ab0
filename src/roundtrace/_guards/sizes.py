"""Guesses token counts from sizes, for where no provider has reported them. It keeps no content."""

from typing import Any

from roundtrace._base.values import Unreadable, simplified

BYTES_PER_TOKEN = 4
TOKENS_PER_MEDIUM = 1000

_MEDIA = ("blob", "uri", "file")
_MAX_DEPTH = 32


def tokens_in(value: Any, depth: int = 0) -> float:
    """For a text, a tool's result, or messages in the shape of the conventions."""
    kind = type(value)
    if kind is str:
        size = len(value) if value.isascii() else len(value.encode(errors="replace"))
        return size / BYTES_PER_TOKEN
    if value is None or kind in (int, float, bool) or depth > _MAX_DEPTH:
        return 1
    if kind is list:
        return sum([tokens_in(item, depth + 1) for item in value])
    if kind is dict:
        if "modality" in value and value.get("type") in _MEDIA:
            return TOKENS_PER_MEDIUM
        return sum([tokens_in(key) + tokens_in(item, depth + 1) for key, item in value.items()])
    try:
        return tokens_in(simplified(value), depth + 1)
    except Unreadable:
        return 1
