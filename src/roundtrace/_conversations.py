"""Tells a run's conversations apart: its main loop, loops beside it, and side calls.

Call ids settle that by themselves. This is for first requests, and for providers that give no ids
or the same ones again.
"""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._formats.base import Format, view
from ._records import Request
from ._values import digest

if TYPE_CHECKING:
    from ._ledger import Call
    from ._steering import Batch

_CONVERSATIONS_KEPT = 64
_HISTORIES_KEPT = 8


def _opening(format_: Format, messages: Sequence[Any]) -> int:
    """A digest of the first message that is not an instruction, however that is spelled."""
    for message in messages:
        if view(message).get("role") not in ("system", "developer"):
            return digest(format_.message(message)) or 0
    return 0


class Conversation:
    def __init__(self, format_: Format, request: Request) -> None:
        self.format = format_
        self.batch: Batch | None = None
        """The latest results, until a request has carried them."""
        self.anchors: dict[str, int] = {}
        self.knows_limit = False
        self.open: dict[Call, None] = {}
        self.continued_by(request)

    def continued_by(self, request: Request) -> None:
        self.request: Request | None = request
        self.sent = list(request.messages)  # the caller goes on changing its own list
        self._opening: int | None = None

    @property
    def opening(self) -> int:
        if self._opening is None:
            self._opening = _opening(self.format, self.sent)
        return self._opening

    def let_go(self) -> None:
        """Keep only a digest of the first message, as the conversation has probably ended."""
        self._opening, self.request, self.sent = self.opening, None, []

    def already_sent(self, messages: Sequence[Any], index: int) -> bool:
        """Whether `messages[index]` was in the last request, so that it answers nothing new."""
        if index >= len(self.sent):
            return False
        if any(messages[0] is earlier for earlier in self.sent):  # the caller keeps its objects
            return messages[index] is self.sent[index]
        return list(messages[: index + 1]) == self.sent[: index + 1]


class Conversations:
    """Those that have had a tool round, the latest first."""

    def __init__(self) -> None:
        self.recent: deque[Conversation] = deque(maxlen=_CONVERSATIONS_KEPT)

    def remember(self, conversation: Conversation) -> None:
        if not self.recent or self.recent[0] is not conversation:
            if conversation in self.recent:
                self.recent.remove(conversation)
            self.recent.appendleft(conversation)
            if len(self.recent) > _HISTORIES_KEPT:
                self.recent[_HISTORIES_KEPT].let_go()

    def begun_like(self, format_: Format, request: Request) -> Conversation | None:
        candidates = [known for known in self.recent if known.format is format_]
        if not candidates or request.server_held:  # which does not carry its beginning
            return next(iter(candidates), None)
        opening = _opening(format_, request.messages)
        return next((c for c in candidates if c.opening == opening), None)
