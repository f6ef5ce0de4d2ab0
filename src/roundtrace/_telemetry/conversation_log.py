"""Captures each round's request without repeating what an earlier round of the run holds."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from roundtrace._base.history import History
from roundtrace._base.records import Message

from . import names
from .content import Capture
from .copying import Copier

WHOLE_CONVERSATION_BYTES = 8 * 1024
"""Up to this size a round holds its whole conversation, even if an earlier one does too."""

_CONVERSATIONS_KEPT = 4  # With fewer, side calls would displace the main conversation.


def _sign(omitted: int, dropped: int) -> Message:
    """A viewer shows only the messages, so one of them says that others are missing."""
    causes = (omitted, "in earlier rounds of this run"), (dropped, "too large")
    said = "; ".join(f"{count} {cause}" for count, cause in causes if count)
    return {
        "role": "system",
        "parts": [{"type": "text", "content": f"[messages left out: {said}]"}],
    }


@dataclasses.dataclass(slots=True, eq=False)
class _Conversation:
    history: History
    size: int


class ConversationLog:
    """Remembers what a run's rounds have recorded, so that later ones need not repeat it."""

    def __init__(self, capture: Capture, *, full: bool) -> None:
        self._capture, self._full = capture, full
        self._conversations: deque[_Conversation] = deque(maxlen=_CONVERSATIONS_KEPT)
        self._preamble: dict[str, list[Message]] = {}

    def request_attributes(
        self,
        messages: Sequence[Any],
        convert: Callable[[Any], Message],
        instructions: list[Message],
        definitions: list[Message],
    ) -> dict[str, Any]:
        earlier, shared = self._longest_match(messages)
        omitted = shared if earlier and earlier.size > WHOLE_CONVERSATION_BYTES else 0
        dropped = 0

        def copy(copier: Copier) -> list[Message]:
            nonlocal dropped
            kept = []
            for index in range(len(messages) - 1, omitted - 1, -1):  # The newest matter most.
                if copier.left <= 0:
                    break
                kept.append(copier.message(convert(messages[index])))
            dropped = len(messages) - omitted - len(kept)
            if omitted or dropped:
                kept.append(_sign(omitted, dropped))
            return kept[::-1]

        attributes: dict[str, Any] = {names.INPUT_MESSAGES: self._capture.as_json(copy)}
        for name, parts in (
            (names.SYSTEM_INSTRUCTIONS, instructions),
            (names.TOOL_DEFINITIONS, definitions),
        ):
            if parts and not (omitted and self._preamble.get(name) == parts):
                self._preamble[name], attributes[name] = parts, self._capture.parts(parts)
        if not self._full:
            size = sum(map(len, attributes.values())) + (earlier.size if earlier and omitted else 0)
            self._remember(messages, earlier, shared, size)
        if omitted:
            attributes[names.ROUND_OMITTED_MESSAGES] = omitted
        if dropped:
            attributes[names.ROUND_DROPPED_MESSAGES] = dropped
        return attributes

    def _longest_match(self, messages: Sequence[Any]) -> tuple[_Conversation | None, int]:
        matches = ((known, known.history.shared_with(messages)) for known in self._conversations)
        best, shared = max(matches, key=itemgetter(1), default=(None, 0))
        return best if shared else None, shared

    def _remember(
        self, messages: Sequence[Any], earlier: _Conversation | None, shared: int, size: int
    ) -> None:
        # A moved cache marker changes only the last few messages: it is the same conversation.
        if earlier and 2 * shared >= len(earlier.history.objects):
            self._conversations.remove(earlier)
            history = earlier.history
        else:
            history, shared = History(), 0
        history.remember(messages, shared)
        self._conversations.append(_Conversation(history, size))
