"""Tells a run's conversations apart: its main loop, loops beside it, and side calls.

Call ids settle that by themselves. This is for first requests, and for providers that give no ids
or the same ones again.
"""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._formats.base import Format, view
from ._records import Message, Request

if TYPE_CHECKING:
    from ._steering import Batch

_CONVERSATIONS_KEPT = 64


def _opening(format_: Format, messages: Sequence[Any]) -> Message | None:
    """The first message that is not an instruction, in a form that compares across spellings."""
    for message in messages:
        if view(message).get("role") not in ("system", "developer"):
            return format_.message(message)
    return None


class Conversation:
    def __init__(self, format_: Format, request: Request) -> None:
        self.format = format_
        self.batch: Batch | None = None
        """The latest results, until a request has carried them."""
        self.anchors: dict[str, int] = {}
        self.knows_limit = False
        self.continued_by(request)

    def continued_by(self, request: Request) -> None:
        self.request = request
        self.sent = list(request.messages)  # the caller goes on changing its own list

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

    def begun_like(self, format_: Format, request: Request) -> Conversation | None:
        candidates = [known for known in self.recent if known.format is format_]
        if not candidates or request.server_held:  # which does not carry its beginning
            return next(iter(candidates), None)
        opening = _opening(format_, request.messages)
        return next((c for c in candidates if _opening(format_, c.sent) == opening), None)
