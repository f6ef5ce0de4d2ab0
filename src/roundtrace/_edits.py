"""Text that the guards have sent, kept so that every later request repeats it exactly.

A provider's prompt cache, and Claude's signed thinking, both depend on earlier text not changing.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._formats.base import Format, GuardText
from ._records import ToolResult


def _key(result: ToolResult) -> str:
    return result.id or result.name or ""


@dataclass(slots=True, eq=False)
class Anchor:
    """The message that holds the last result of a batch."""

    format: Format
    key: str
    ordinal: int
    """How many of the run's anchors had this key by then: Gemini has no ids, and some repeat."""
    index: int
    """Where it was last seen. The caller may trim or reorder the history."""


@dataclass(slots=True, eq=False)
class Edit:
    anchor: Anchor
    text: GuardText
    apart: bool


class Edits:
    def __init__(self) -> None:
        self.sent: list[Edit] = []
        self._seen: Counter[str] = Counter()

    def anchor(self, format_: Format, messages: Sequence[Any], index: int) -> Anchor:
        """Note a newly answered batch, whose last message of results is at `index`."""
        key = ""
        first = index
        while first > 0 and format_.results(messages[first - 1]):
            first -= 1
        for message in messages[first : index + 1]:
            key = _key(format_.results(message)[-1])
            self._seen[key] += 1
        return Anchor(format_, key, self._seen[key], index)

    def locate(self, anchor: Anchor, messages: Sequence[Any]) -> bool:
        """Whether the anchor is in `messages`. If so, its index is brought up to date."""
        return bool(self._locate([anchor], messages))

    def _locate(self, anchors: list[Anchor], messages: Sequence[Any]) -> list[Anchor]:
        found = []
        positions: dict[str, list[int]] | None = None
        for anchor in anchors:
            later = self._seen[anchor.key] - anchor.ordinal
            if not later and anchor.index < len(messages):
                results = anchor.format.results(messages[anchor.index])
                if results and _key(results[-1]) == anchor.key:
                    found.append(anchor)
                    continue
            if positions is None:
                positions = {}
                for index, message in enumerate(messages):
                    if results := anchor.format.results(message):
                        positions.setdefault(_key(results[-1]), []).append(index)
            if later < len(indexes := positions.get(anchor.key, ())):
                anchor.index = indexes[-1 - later]
                found.append(anchor)
        return found

    def apply(self, format_: Format, messages: Sequence[Any]) -> tuple[list[Any], list[Edit]]:
        """A copy of `messages` with the edits whose anchors are in it, and those edits."""
        edits = {edit.anchor: edit for edit in self.sent if edit.anchor.format is format_}
        present = sorted(self._locate(list(edits), messages), key=lambda anchor: -anchor.index)
        edited = list(messages)
        for anchor in present:  # from the end, so that insertions move nothing still to come
            edit = edits[anchor]
            edited[anchor.index : anchor.index + 1] = format_.attach(
                edited[anchor.index], edit.text, apart=edit.apart
            )
        return edited, [edits[anchor] for anchor in present]
