"""Guesses token counts from sizes, for where no provider has reported them. It keeps no content."""

from typing import Any

from roundtrace._base.values import Unreadable, simplified

BYTES_PER_TOKEN = 4
TOKENS_PER_MEDIUM = 1000

_MEDIA = ("blob", "uri", "file")


def tokens_in(value: Any) -> float:
    """For a text, a tool's result, or messages in the shape of the conventions."""
    tokens, found, opened = 0.0, [value], set()
    for item in found:  # This list grows as containers are opened.
        kind = type(item)
        if kind is str:
            size = len(item) if item.isascii() else len(item.encode(errors="replace"))
            tokens += size / BYTES_PER_TOKEN
        elif item is None or kind in (int, float, bool) or id(item) in opened:
            tokens += 1
        elif kind is dict and "modality" in item and item.get("type") in _MEDIA:
            tokens += TOKENS_PER_MEDIUM
        else:
            opened.add(id(item))
            found += _inside(item)
    return tokens


def _inside(value: Any) -> list[Any]:
    if type(value) is dict:
        return [*value, *value.values()]
    try:
        return value if type(value) is list else [simplified(value)]
    except Unreadable:
        return [None]
