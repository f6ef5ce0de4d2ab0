"""A run's tool calls: which are open, which a decorated tool has run, and which are answered."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from roundtrace._base.recent import Recent
from roundtrace._base.records import Request
from roundtrace._formats.base import Format
from roundtrace._formats.parts import Result

from .calls import FORGOTTEN, Call
from .conversations import Conversation, Conversations
from .matching import Unclaimed, best_match

# The search for results goes back from a request's last message. It ends after this many messages
# without a wanted result, and one more for each open call.
_PATIENCE = 8
_MAX_PATIENCE = 128
# A call that extracts data or gives the final answer is never answered, so such calls pile up.
MAX_OPEN_CALLS = 4096
MAX_KEPT_ARGUMENTS = 1024 * 1024


class Closed(NamedTuple):
    """A call that is no longer open."""

    call: Call
    result: Result | None
    """None if the call was never answered."""


class Answers(NamedTuple):
    """What a request says about the open calls."""

    conversation: Conversation | None = None
    """The conversation that the request continues."""
    closed: Sequence[Closed] = ()
    last_index: int = -1
    """Which of the request's messages holds the last result."""


class Ledger:
    """Ties each call that the model asks for to the tool that runs it, and to its result."""

    def __init__(self) -> None:
        self.ids_are_unique = True
        self.latest_round = -1
        """The latest round in which the model asked for a call."""
        self.conversations = Conversations()
        # A dict with no values serves as a set that keeps its order.
        self._open: dict[Call, None] = {}
        self._unclaimed = Unclaimed()
        self._open_in: dict[Conversation | None, dict[Call, None]] = {}
        self._by_id: dict[str, Call] = {}
        self._ids_seen: Recent[str, None] = Recent()
        self._loops_tools: Recent[str, None] = Recent()
        """Tools that looked like schemas to fill, until a decorated tool of that name ran."""
        self._awaited_names: Counter[str] = Counter()
        self._argument_sizes: dict[Call, int] = {}
        self._kept_arguments = 0

    def expect_result(self, call: Call, size: int) -> Closed | None:
        """Open a call with arguments of this size. If too many are open, the oldest closes."""
        self._open[call] = None
        self._unclaimed.add(call)
        self._open_in.setdefault(call.conversation, {})[call] = None
        self.latest_round = max(self.latest_round, call.round_index)
        if call.id is None or call.id in self._ids_seen:
            self.ids_are_unique = False
        if call.id:
            self._by_id[call.id] = call
            self._ids_seen.put(call.id, None)
        if not call.fills_schema:
            self._awaited_names[call.name] += 1
        self._argument_sizes[call] = size
        self._kept_arguments += size
        while self._kept_arguments > MAX_KEPT_ARGUMENTS:
            oldest = next(iter(self._argument_sizes))
            if oldest.round_index == call.round_index:
                break
            self._kept_arguments -= self._argument_sizes.pop(oldest)
            oldest.arguments = FORGOTTEN
        too_many = len(self._open) > MAX_OPEN_CALLS
        return self._close(next(iter(self._open)), None) if too_many else None

    def claim(
        self, name: str, arguments: Mapping[str, Any], after_round: int, *, prefixed: bool
    ) -> Call | None:
        """The model's call that a decorated tool is now running, if there is one.

        Only rounds after `after_round` count. A call that has been run may be run again. With
        `prefixed`, the model may know the tool by a longer name, such as `server_search`.
        """

        def candidates(calls: Iterable[Call]) -> Iterable[Call]:
            named = (c for c in calls if c.name == name or (prefixed and c.name.endswith(name)))
            return (call for call in named if call.round_index > after_round)

        similar = candidates(self._unclaimed.similar_to(arguments))
        best = best_match(similar, candidates(self._open), arguments, self.latest_round)
        if best is not None:
            self._unclaimed.discard(best)
            if best.fills_schema:
                self._loops_tools.put(best.name, None)
        return best

    def find_answers(self, format_: Format, request: Request) -> Answers:
        """Close the calls that a request answers. Only its newest messages are read."""
        if self.ids_are_unique and self._open:
            answers = self._answers_to(self._open, format_, request.messages)
            if answers.closed:
                return answers
        conversation = self.conversations.begun_like(format_, request)
        if conversation or self.ids_are_unique or self.is_side_call(format_, request):
            return self._latest_answers(conversation, format_, request)
        # The history has lost its beginning, but the request offers the tools that are awaited.
        latest = next(reversed(self._open), None)
        answers = self._latest_answers(latest.conversation if latest else None, format_, request)
        return answers if answers.closed else Answers()

    def is_side_call(self, format_: Format, request: Request) -> bool:
        """Whether a request comes while tools are running, and offers none of those tools."""
        if not self._awaited_names:
            return False
        offered = {tool["name"] for tool in format_.definitions(request.tools)}
        # The awaited call may never be answered, so other signs of a loop must count too.
        answers_calls = offered and request.messages and format_.results(request.messages[-1])
        return not answers_calls and offered.isdisjoint([*self._awaited_names, *self._loops_tools])

    def _latest_answers(
        self, conversation: Conversation | None, format_: Format, request: Request
    ) -> Answers:
        own = list(self._open_in.get(conversation, ()))
        if conversation is None or not own or conversation.format is not format_:
            return Answers(conversation)
        # An earlier round's calls belong to a reply that the loop threw away.
        latest = {call: None for call in own if call.round_index == own[-1].round_index}
        answers = self._answers_to(latest, format_, request.messages, conversation)
        return answers if answers.closed else self._by_position(latest, conversation, request)

    def _by_position(
        self, calls: Iterable[Call], conversation: Conversation, request: Request
    ) -> Answers:
        """For a framework that changes the ids, or sends the results as a user's message."""
        format_, messages = conversation.format, request.messages
        earlier = conversation.request.messages if conversation.request else None
        if not request.tools or earlier is None or messages == earlier:
            return Answers(conversation)
        start = len(messages)
        while start and format_.results(messages[start - 1]):
            start -= 1
        results = [result for message in messages[start:] for result in format_.results(message)]
        if any(result.id is None or result.id in self._ids_seen for result in results):
            return Answers(conversation)  # These were matched, or passed over, in the usual way.
        if not results and start and (last := format_.message(messages[-1]))["role"] == "user":
            said = Result(output=last["parts"], raw=last["parts"])
            start, results = start - 1, [said for _ in calls]
        # The results must follow a turn of the model's that the last request did not have.
        is_new = start > len(earlier) or len(messages) <= len(earlier)
        if not (is_new and start and format_.message(messages[start - 1])["role"] == "assistant"):
            return Answers(conversation)
        closed = [self._close(call, result) for call, result in zip(calls, results, strict=False)]
        return Answers(conversation, closed, len(messages) - 1)

    def _answers_to(
        self,
        calls: Mapping[Call, None],
        format_: Format,
        messages: Sequence[Any],
        conversation: Conversation | None = None,
    ) -> Answers:
        """Without a conversation, results are matched by their ids alone."""
        found: list[Result] = []
        last_index, found_at = -1, len(messages)
        for index in range(found_at - 1, -1, -1):
            if results := format_.results(messages[index]):
                if conversation and conversation.already_sent(messages, index):
                    break
                last_index = max(last_index, index)
                for result in results[::-1]:
                    if self._match(result, calls if conversation else ()):
                        found.append(result)
                        found_at = index
                if len(found) >= len(calls):
                    break
            if found_at - index >= min(_PATIENCE + len(calls), _MAX_PATIENCE):
                break
        closed = self._close_matching(found[::-1], calls)
        return Answers(closed[-1].call.conversation if closed else conversation, closed, last_index)

    def close_unseen(self, calls: Sequence[Call], results: Sequence[Result]) -> list[Closed]:
        """Close these calls, whose results have gone to the model out of our sight."""
        closed = self._close_matching(results, calls)
        return closed + [self._close(call, Result()) for call in calls if call in self._open]

    def close_all(self) -> list[Closed]:
        """Close the calls that were never answered, and let go of the conversations."""
        self.conversations.recent.clear()
        return [self._close(call, None) for call in list(self._open)]

    def _close_matching(self, results: Sequence[Result], calls: Iterable[Call]) -> list[Closed]:
        return [
            self._close(call, result) for result in results if (call := self._match(result, calls))
        ]

    def _match(self, result: Result, in_order: Iterable[Call]) -> Call | None:
        if result.id and self.ids_are_unique:
            return self._by_id.get(result.id)
        for call in in_order:
            # Without an id on one side, the name and the order decide.
            fits = (
                call.id == result.id if call.id and result.id else result.name in (None, call.name)
            )
            if fits and call in self._open:
                return call
        return None

    def _close(self, call: Call, result: Result | None) -> Closed:
        del self._open[call], self._open_in[call.conversation][call]
        if not self._open_in[call.conversation]:
            del self._open_in[call.conversation]
        self._by_id.pop(call.id or "", None)
        if not call.fills_schema:
            self._awaited_names[call.name] -= 1
            if not self._awaited_names[call.name]:
                del self._awaited_names[call.name]
        self._kept_arguments -= self._argument_sizes.pop(call, 0)
        self._unclaimed.discard(call)
        return Closed(call, result)
