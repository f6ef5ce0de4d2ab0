"""Text that the guards have sent, kept so that every later request repeats it exactly.

A provider's prompt cache, and Claude's signed thinking, both depend on earlier text not changing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._conversations import Conversation
from ._formats.base import Format, GuardText


def _key(format_: Format, message: Any) -> str | None:
    results = format_.results(message)
    return (results[-1].id or results[-1].name or "") if results else None


@dataclass(slots=True, eq=False)
class Anchor:
    """The message that holds the last result of a batch."""

    conversation: Conversation
    key: str
    ordinal: int
    """Which of the conversation's messages with this key it is: ids may be absent or repeat."""
    index: int
    """Where it was last seen. The caller may trim or reorder the history."""


@dataclass(slots=True, eq=False)
class Edit:
    anchor: Anchor
    text: GuardText
    apart: bool


def anchor_at(conversation: Conversation, messages: Sequence[Any], index: int) -> Anchor:
    """Note a newly answered batch, whose last message of results is at `index`."""
    keys = []
    for at in range(index, -1, -1):
        if (key := _key(conversation.format, messages[at])) is None:
            break
        keys.append(key)
    for key in keys:
        conversation.anchors[key] = conversation.anchors.get(key, 0) + 1
    return Anchor(conversation, keys[0], conversation.anchors[keys[0]], index)


def locate(format_: Format, anchors: Sequence[Anchor], messages: Sequence[Any]) -> list[Anchor]:
    """Those of the anchors that are in `messages`, with their indexes brought up to date."""
    found = []
    positions: dict[str | None, list[int]] = {}
    for anchor in anchors:
        later = anchor.conversation.anchors[anchor.key] - anchor.ordinal
        if (
            not later
            and anchor.index < len(messages)
            and _key(format_, messages[anchor.index]) == anchor.key
        ):
            found.append(anchor)
            continue
        if not positions:
            for index, message in enumerate(messages):
                positions.setdefault(_key(format_, message), []).append(index)
        if later < len(indexes := positions.get(anchor.key, ())):
            anchor.index = indexes[-1 - later]
            found.append(anchor)
    return found


def apply(
    format_: Format, edits: Sequence[Edit], messages: Sequence[Any]
) -> tuple[list[Any], list[Edit]]:
    """A copy of `messages` with the edits whose anchors are in it, and those edits."""
    by_anchor = {edit.anchor: edit for edit in edits}
    present = sorted(locate(format_, list(by_anchor), messages), key=lambda anchor: -anchor.index)
    edited = list(messages)
    for anchor in present:  # from the end, so that insertions move nothing still to come
        edit = by_anchor[anchor]
        edited[anchor.index : anchor.index + 1] = format_.attach(
            edited[anchor.index], edit.text, apart=edit.apart
        )
    return edited, [by_anchor[anchor] for anchor in present]
