"""Tells a run's conversations apart: its main loop, loops beside that, and side calls.

Unique call ids settle this by themselves. The rest of this module is for a conversation's first
request, and for providers that give no ids or give the same ones again.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from roundtrace._base.history import History
from roundtrace._base.prices import Price
from roundtrace._base.recent import Recent
from roundtrace._base.records import Request
from roundtrace._base.values import digest
from roundtrace._formats.base import Format
from roundtrace._formats.fields import view
from roundtrace._guards.carried import Carried
from roundtrace._guards.repeats import Progress
from roundtrace._guards.wrap_up import WrapUp

from .lines import Line, Ticket

_CONVERSATIONS_KEPT = 64
_HISTORIES_KEPT = 8
_LONG_HISTORY = 12


def _opening(format_: Format, messages: Sequence[Any]) -> int:
    """A digest of the first message that is not an instruction, however that is spelled."""
    for message in messages:
        if view(message).get("role") not in ("system", "developer"):
            return digest(format_.message(message)) or 0
    return 0


class Conversation:
    """One line of requests, each of which carries on from the reply to the one before."""

    def __init__(
        self, format_: Format, request: Request | None, carried: Carried | None = None
    ) -> None:
        self.format = format_
        self.batch: Batch | None = None
        """The latest results, until a request has carried them."""
        self.results_seen: Recent[str, int] = Recent()
        """How many messages of results it has had with each call id, or tool name."""
        self.progress: Progress | None = None
        self.stuck: WrapUp | None = None
        """Set from the moment that it is found stuck, until the model answers."""
        self.has_answered = False
        """The model's latest reply was an answer, in words or through an answer tool."""
        self.told_of: WrapUp | None = None
        """The wrap-up that its history already has the text of."""
        self.line: Line | None = None
        """Set under a budget."""
        self.carried = carried or Carried()
        self.history = History()
        """Kept only where call ids cannot tell a new result from an old one."""
        self.continued_by(request)

    def continued_by(self, request: Request | None) -> None:
        self.request = request
        self._opening: int | None = None

    def goes_on_with(self, messages: Sequence[Any]) -> None:
        """Note what a request changes besides its results: a new question, or a cut history."""
        if self.progress is None or not messages:
            return
        if self.request and len(self.request.messages) >= max(2 * len(messages), _LONG_HISTORY):
            self.progress.history_was_cut()
        last = self.format.message(messages[-1]) if self.has_answered else None
        question = last and [part for part in last["parts"] if part["type"] == "text"]
        if last and question and last["role"] == "user":
            self.progress.hear(digest(question))
            self.end_wrap_up()

    def end_wrap_up(self) -> None:
        if self.stuck and self.progress:
            self.stuck = None
            self.progress.start_afresh()

    @property
    def opening(self) -> int | None:
        if self._opening is None and self.request:
            self._opening = _opening(self.format, self.request.messages)
        return self._opening

    def let_go(self) -> None:
        """Keep only a digest of the first message, as the conversation has probably ended."""
        self._opening, self.request, self.history = self.opening, None, History()

    def already_sent(self, messages: Sequence[Any], index: int) -> bool:
        """Whether `messages[index]` was in the last request, so that it answers nothing new."""
        sent = self.history.objects
        if index >= len(sent):
            return False
        if any(messages[0] is earlier for earlier in sent):  # The caller keeps its objects.
            return messages[index] is sent[index]
        return self.history.shared_with(messages) > index


@dataclass(slots=True, eq=False)
class Anchor:
    """The message that holds the last result of a batch. A guard's text is attached to it."""

    conversation: Conversation
    key: str
    """The result's call id or the tool's name. For a result in a user's message, its digest."""
    ordinal: int
    """Which of the conversation's messages with this key it is, as keys can repeat."""
    index: int
    """Where the message was last seen. The caller may trim or reorder the history."""


class Batch(NamedTuple):
    """The results that one request brings for the calls of a reply."""

    anchor: Anchor
    round_index: int
    results_only: bool
    """The provider would reject text beside these results."""


@dataclass(slots=True)
class Placement:
    """Where a request stands in its run."""

    format: Format
    request: Request
    """As the caller made it, without the guards' changes."""
    conversation: Conversation | None = None
    is_side_call: bool = False
    """A tool made the request for itself, while the loop waits for that tool's result."""
    is_manual: bool = False
    """The request is a `run.round(...)`, which we cannot read or change."""
    wrap_up: WrapUp | None = None
    """Set if the request tells the model to answer."""
    defiances: int = 0
    """How often the model had ignored that wrap-up before this request."""
    closing_text: str | None = None
    """Text for the very end of this request alone."""
    is_plain: bool = False
    """The request goes out with its tool calls and results written as text."""
    calls_registered: int = 0
    """How many of the reply's calls the ledger has. A stream brings them one by one."""
    carried: Carried | None = None
    """The tool results in its input."""
    price: Price | None = None
    """The model's price, looked up before the request only under a budget for cost."""
    ticket: Ticket | None = None
    """Set once a budget has let the request go out."""
    may_loop: bool = False
    """A budget takes it for part of a loop, which it can warn and wrap up."""
    is_steered: bool = False
    """It is a manual round, whose caller asks for the guards' text or whether to allow tools."""
    withdrawn_tools: Collection[str] = ()
    """The tools that have no calls left, and that only leaving them out can keep from running."""


class Conversations:
    """The conversations of a run that have had a tool round."""

    def __init__(self) -> None:
        self.recent: deque[Conversation] = deque(maxlen=_CONVERSATIONS_KEPT)
        """The latest first."""

    def remember(self, conversation: Conversation) -> None:
        if not self.recent or self.recent[0] is not conversation:
            if conversation in self.recent:
                self.recent.remove(conversation)
            self.recent.appendleft(conversation)
            if len(self.recent) > _HISTORIES_KEPT:
                self.recent[_HISTORIES_KEPT].let_go()

    def begun_like(self, format_: Format, request: Request) -> Conversation | None:
        candidates = [known for known in self.recent if known.format is format_]
        # A request whose history the server holds does not carry its own beginning.
        if not candidates or request.server_held:
            return next(iter(candidates), None)
        opening = _opening(format_, request.messages)
        found = next((known for known in candidates if known.opening == opening), None)
        # Several agents may be given one question. A request with no turn of the model's is new.
        roles = (view(m).get("role", "assistant") for m in request.messages if view(m))
        is_first = found and found.progress and {"assistant", "model"}.isdisjoint(roles)
        return None if is_first else found
