"""Text that the guards have sent, kept so that every later request repeats it exactly.

A provider's prompt cache, and Claude's signed thinking, both depend on earlier text not changing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from roundtrace._base.history import snapshot
from roundtrace._base.values import digest
from roundtrace._formats.base import Format, GuardText

from .conversations import Anchor, Conversation

# Requests of other conversations come in between, and a history may be cut for a single request.
_ABSENCES_TO_LET_GO = 8
_ABSENCES_TO_FORGET = 16
_IN_PROSE = "\0"  # The key of a result in a user's message starts with this.


def _key(format_: Format, message: Any, *, in_prose: bool) -> str | None:
    if in_prose:
        return f"{_IN_PROSE}{digest(format_.message(message))}"
    results = format_.results(message)
    return (results[-1].id or results[-1].name or "") if results else None


def _later_messages(anchor: Anchor) -> int:
    """How many messages with the anchor's key have come since it."""
    return anchor.conversation.results_seen.get(anchor.key, anchor.ordinal) - anchor.ordinal


@dataclass(slots=True, eq=False)
class Edit:
    """One piece of text, and the message that it goes with."""

    anchor: Anchor
    text: GuardText
    apart: bool
    """The text may follow the results, rather than having to stand inside the last one."""
    replacement: Sequence[Any] = ()
    """What goes out in place of the anchor's message."""
    remembered: Any = None
    """A snapshot of that message and its replacement, as others may change either in place."""
    absences: int = 0
    """How many requests in a row have not had the message."""
    own_absences: int = 0
    """How many of those requests were its own conversation's."""

    def still_fits(self, messages: Sequence[Any]) -> bool:
        anchor = self.anchor
        return (
            anchor.index < len(messages)
            and [messages[anchor.index], self.replacement] == self.remembered
            and not _later_messages(anchor)
        )

    def may_return(self, requester: Conversation | None) -> bool:
        """Note a request that lacks the message. False once the history has lost it for good."""
        self.absences += 1
        self.own_absences += requester is self.anchor.conversation
        if self.absences >= _ABSENCES_TO_LET_GO:
            self.replacement, self.remembered = (), None
        return self.own_absences < _ABSENCES_TO_FORGET


def anchor_at(conversation: Conversation, messages: Sequence[Any], index: int) -> Anchor:
    """Note a new batch of results, whose last message is at `index`."""
    keys, seen = [], conversation.results_seen
    in_prose = not conversation.format.results(messages[index])
    for at in [index] if in_prose else range(index, -1, -1):
        if (key := _key(conversation.format, messages[at], in_prose=in_prose)) is None:
            break
        keys.append(key)
        seen.put(key, seen.get(key, 0) + 1)
    return Anchor(conversation, keys[0], seen[keys[0]], index)


class _Finder:
    """Finds anchors in one request's messages."""

    def __init__(self, format_: Format, messages: Sequence[Any]) -> None:
        self.format, self.messages = format_, messages
        self._positions: dict[bool, dict[str | None, list[int]]] = {}

    def finds(self, anchor: Anchor) -> bool:
        """Whether the anchor is there. If so, its index is brought up to date."""
        # The history may have lost its start, so messages with one key are counted from its end.
        later, in_prose = _later_messages(anchor), anchor.key.startswith(_IN_PROSE)
        key_of = partial(_key, self.format, in_prose=in_prose)
        in_place = not later and anchor.index < len(self.messages)
        if in_place and key_of(self.messages[anchor.index]) == anchor.key:
            return True
        if not (positions := self._positions.setdefault(in_prose, {})):
            for index, message in enumerate(self.messages):
                positions.setdefault(key_of(message), []).append(index)
        if later >= len(indexes := positions.get(anchor.key, ())):
            return False
        anchor.index = indexes[-1 - later]
        return True


def locate(format_: Format, anchor: Anchor, messages: Sequence[Any]) -> bool:
    """Whether the anchor is in `messages`. If so, its index is brought up to date."""
    return _Finder(format_, messages).finds(anchor)


def apply(
    format_: Format, edits: Sequence[Edit], messages: Sequence[Any]
) -> tuple[list[Any], list[Edit]]:
    """A copy of `messages` with the edits whose anchors are in it, and those edits."""
    finder, replacements = _Finder(format_, messages), {}
    applied = [edit for edit in edits if edit.still_fits(messages) or _redo(edit, finder)]
    for edit in applied:
        replacements[edit.anchor.index] = edit.replacement
        edit.absences = edit.own_absences = 0
    edited = list(messages)
    # Going backwards, an insertion cannot move a message that is still to be replaced.
    for index in sorted(replacements, reverse=True):
        edited[index : index + 1] = replacements[index]
    return edited, applied


def _redo(edit: Edit, finder: _Finder) -> bool:
    if not finder.finds(edit.anchor):
        return False
    message = finder.messages[edit.anchor.index]
    if edit.anchor.key.startswith(_IN_PROSE):
        edit.replacement = finder.format.with_user_text([message], edit.text.joined())
    else:
        edit.replacement = finder.format.attach(message, edit.text, apart=edit.apart)
    edit.remembered = snapshot([message, edit.replacement], trust_objects=False)
    return True


class Settled:
    """The start of the latest request, with its edits made. The next request usually repeats it.

    Comparing whole lists takes a tenth of the time that making each edit again would.
    """

    def __init__(self) -> None:
        self.edits: list[Edit] = []
        self.given: list[Any] = []
        self.edited: list[Any] = []
        self._indexes: list[int] = []
        self._replacements: list[Sequence[Any]] = []
        self._snapshots: tuple[list[Any], list[Any]] = [], []

    def still_fits(self, messages: Sequence[Any]) -> bool:
        """Someone may have changed an anchor's message, or its replacement, in place."""
        return messages[: len(self.given)] == self.given and self._snapshots == (
            list(map(messages.__getitem__, self._indexes)),
            self._replacements,
        )

    def extend(self, messages: Sequence[Any], edited: list[Any], edits: Sequence[Edit]) -> None:
        """`edited` is `messages` with the settled edits and these further ones."""
        for edit in edits:
            self.edits.append(edit)
            self._indexes.append(edit.anchor.index)
            self._replacements.append(edit.replacement)
            for snapshots, remembered in zip(self._snapshots, edit.remembered, strict=True):
                snapshots.append(remembered)
        after = len(messages) - 1 - max(edit.anchor.index for edit in edits)
        self.given = list(messages[: len(messages) - after])
        self.edited = edited[: len(edited) - after]
