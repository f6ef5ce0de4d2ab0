"""Reads the tool results in a history whose calls this run has not seen."""

from collections.abc import Iterator, Sequence
from typing import Any

from roundtrace._formats.base import Format
from roundtrace._formats.parts import Result


def named_results(format_: Format, messages: Sequence[Any]) -> Iterator[tuple[str | None, Result]]:
    """Each result with its tool's name, which most formats give only in the call."""
    names: dict[str | None, str] = {}
    unread = []
    for message in messages:
        results = format_.results(message)
        if not results:
            unread.append(message)
        for result in results:
            # Converting a message is slow, so we go back only as far as the call.
            while unread and not result.name and result.id not in names:
                parts = format_.message(unread.pop())["parts"]
                names |= {p["id"]: p["name"] for p in parts if p["type"] == "tool_call"}
            yield result.name or names.get(result.id), result
