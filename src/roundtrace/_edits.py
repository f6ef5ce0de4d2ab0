"""Text that the guards have sent, kept so that every later request repeats it exactly.

A provider's prompt cache, and Claude's signed thinking, both depend on earlier text not changing.
"""

import marshal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._conversations import Conversation
from ._formats.base import Format, GuardText

# Requests of other conversations come in between, and a history may be cut for a single request.
_ABSENCES_TO_LET_GO = 8
_ABSENCES_TO_FORGET = 16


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
    replacement: Sequence[Any] = ()
    snapshot: tuple[Any, Sequence[Any]] | None = None
    """A deep copy of the message and its replacement, as others may change either in place."""
    absences: int = 0
    """How many requests in a row have not had the message."""
    own_absences: int = 0
    """How many of those were its own conversation's."""

    def was_absent(self, *, from_its_conversation: bool) -> bool:
        """Note a request without the message. False once the history has lost it for good."""
        self.absences += 1
        self.own_absences += from_its_conversation
        if self.absences >= _ABSENCES_TO_LET_GO:
            self.replacement, self.snapshot = (), None
        return self.own_absences < _ABSENCES_TO_FORGET

    def still_fits(self, messages: Sequence[Any]) -> bool:
        anchor = self.anchor
        return (
            anchor.index < len(messages)
            and (messages[anchor.index], self.replacement) == self.snapshot
            and anchor.conversation.anchors[anchor.key] == anchor.ordinal
        )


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


class _Finder:
    """Finds anchors in one request's messages."""

    def __init__(self, format_: Format, messages: Sequence[Any]) -> None:
        self.format, self.messages = format_, messages
        self._positions: dict[str | None, list[int]] = {}

    def finds(self, anchor: Anchor) -> bool:
        """Brings the anchor's index up to date."""
        later, messages = anchor.conversation.anchors[anchor.key] - anchor.ordinal, self.messages
        in_place = not later and anchor.index < len(messages)
        if in_place and _key(self.format, messages[anchor.index]) == anchor.key:
            return True
        if not self._positions:
            for index, message in enumerate(messages):
                self._positions.setdefault(_key(self.format, message), []).append(index)
        if later >= len(indexes := self._positions.get(anchor.key, ())):
            return False
        anchor.index = indexes[-1 - later]
        return True


def locate(format_: Format, anchor: Anchor, messages: Sequence[Any]) -> bool:
    """Whether the anchor is in `messages`. If so, its index is up to date."""
    return _Finder(format_, messages).finds(anchor)


def apply(
    format_: Format, edits: Sequence[Edit], messages: Sequence[Any]
) -> tuple[list[Any], list[Edit]]:
    """A copy of `messages` with the edits whose anchors are in it, and those edits."""
    finder = _Finder(format_, messages)
    applied = [edit for edit in edits if edit.still_fits(messages) or _redo(edit, finder)]
    replacements = {edit.anchor.index: edit.replacement for edit in applied}
    edited = list(messages)
    for index in sorted(replacements, reverse=True):  # so that insertions move nothing to come
        edited[index : index + 1] = replacements[index]
    return edited, applied


def _redo(edit: Edit, finder: _Finder) -> bool:
    if not finder.finds(edit.anchor):
        return False
    message = finder.messages[edit.anchor.index]
    edit.replacement = finder.format.attach(message, edit.text, apart=edit.apart)
    try:
        edit.snapshot = marshal.loads(marshal.dumps((message, edit.replacement)))
    except ValueError:  # not plain data, in which a change could go unnoticed
        edit.snapshot = None
    return True
