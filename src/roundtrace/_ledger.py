"""A run's tool calls: which were asked for, which a decorated tool ran, and which are answered."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ._conversations import Conversation, Conversations
from ._formats.base import Format
from ._guards.repeats import RepeatTracker, identity
from ._matching import agreement, given_as_asked
from ._records import Request, ToolOutcome, ToolResult
from ._tool_span import ToolSpan

if TYPE_CHECKING:
    from ._state import RunState

# How many messages without a wanted result end the search, besides one for each open call.
_PATIENCE = 8
_MAX_PATIENCE = 128
_UNANSWERED = ToolResult()
# A call that extracts data or gives the final answer is never answered, so these pile up.
MAX_OPEN_CALLS = 4096
MAX_KEPT_ARGUMENTS = 1024 * 1024
_FORGOTTEN = "[left out: too large]"


@dataclass(slots=True, eq=False)
class Call:
    name: str
    shown_name: str
    label: str
    arguments: Any
    asked_at: int
    id: str | None = None
    round_index: int = -1
    conversation: Conversation | None = None
    past_limit: bool = False
    results_only: bool = False
    aside: bool = False
    """A side call forced it, to have a schema filled in. It counts for no guard."""
    key: int | None = None
    """Its identity for the repeat guard; None if it does not count."""
    repeat_count: int | None = None
    failed: bool = False
    """Its failure has been counted, and the loop's retries of it add no more."""


@dataclass(slots=True)
class Answers:
    """The conversation that a request continues, the calls it answers, and where the last is."""

    conversation: Conversation | None = None
    calls: Sequence[Call] = ()
    last_index: int = -1


class Ledger:
    """Used under the run's lock."""

    def __init__(self, run: "RunState", repeats: RepeatTracker) -> None:
        self.total = 0
        self.ids_are_unique = True
        self.conversations = Conversations()
        self.open: dict[Call, None] = {}
        self._unclaimed: dict[Call, None] = {}
        """Those that no decorated tool has run, and that therefore need an inferred span."""
        self._argument_sizes: dict[Call, int] = {}
        self._kept_arguments = 0
        self._awaited: Counter[str] = Counter()
        self._latest_round = -1
        self._run = run
        self._repeats = repeats
        self._by_id: dict[str, Call | None] = {}
        """Every id so far; None once it is answered."""

    @property
    def has_model_calls(self) -> bool:
        return self._latest_round >= 0

    def own_call(self, name: str, arguments: Mapping[str, Any]) -> Call:
        """The application's own call of a tool, not one that we saw the model ask for."""
        self.total += 1
        return Call(name, name, name, arguments, time.time_ns())

    def expect_result(self, call: Call) -> None:
        self.total += 1
        self.open[call] = self._unclaimed[call] = None
        if call.round_index > self._latest_round:
            self._latest_round = call.round_index
        if call.id is None or call.id in self._by_id:
            self.ids_are_unique = False
        if call.id:
            self._by_id[call.id] = call
        if call.conversation:
            call.conversation.open[call] = None
        self._awaited[call.name] += not call.aside
        self._argument_sizes[call] = size = len(str(call.arguments))
        self._kept_arguments += size
        self._forget_the_oldest(call)

    def _forget_the_oldest(self, newest: Call) -> None:
        if len(self.open) > MAX_OPEN_CALLS:
            oldest = next(iter(self.open))
            self._close(oldest, _UNANSWERED, newest.asked_at)
        while self._kept_arguments > MAX_KEPT_ARGUMENTS:
            oldest = next(iter(self._argument_sizes))
            if oldest.round_index == newest.round_index:
                break
            self._kept_arguments -= self._argument_sizes.pop(oldest)
            oldest.arguments = _FORGOTTEN

    def claim(self, name: str, arguments: Mapping[str, Any], after_round: int) -> Call | None:
        """The model's call that a decorated tool is now running, if there is one.

        Among equals, it is the first of the latest round's. One already run may be run again.
        """
        best = self._unchanged(name, arguments, after_round) or self._closest(
            [call for call in self.open if call.name == name and call.round_index > after_round],
            arguments,
        )
        if best is not None:
            self._unclaimed.pop(best, None)
        return best

    def _unchanged(self, name: str, arguments: Mapping[str, Any], after_round: int) -> Call | None:
        best, best_rank = None, (-1, -1)
        for call in self._unclaimed:
            if (
                call.name == name
                and call.round_index > after_round
                and given_as_asked(call.arguments, arguments)
                and (rank := (len(call.arguments), call.round_index)) > best_rank
            ):
                best, best_rank = call, rank
                if rank == (len(arguments), self._latest_round):  # none can be better
                    break
        return best

    def _closest(self, calls: list[Call], arguments: Mapping[str, Any]) -> Call | None:
        def score(call: Call) -> int:
            if call.arguments is _FORGOTTEN:  # Only its digest is left to compare.
                return 2 * len(arguments) if call.key == identity(call.name, arguments) else 0
            return agreement(call.arguments, arguments)

        ranks = {call: (score(call), call in self._unclaimed, call.round_index) for call in calls}
        best = max(ranks, key=ranks.__getitem__, default=None)
        if best is None or ranks[best][0] < 0:
            return None
        if any(rank == ranks[best] and call.key != best.key for call, rank in ranks.items()):
            for call in [call for call, rank in ranks.items() if rank == ranks[best]]:
                call.key = None  # a guess, on which no refusal may rest
        return best

    def find_answers(self, format_: Format, request: Request) -> Answers:
        """Settle the calls that a request answers. Only its newest messages are read."""
        if self.ids_are_unique and self.open:
            answers = self._answers_to(self.open, format_, request.messages)
            if answers.calls:
                return answers
        conversation = self.conversations.begun_like(format_, request)
        # A history that has lost its beginning is known by offering the tools that are awaited.
        if (
            conversation is None
            and not self.ids_are_unique
            and not self.is_side_call(format_, request)
        ):
            latest = next(reversed(self.open), None)
            conversation = latest.conversation if latest else None
            answers = self._latest_answers(conversation, format_, request)
            return answers if answers.calls else Answers()
        return self._latest_answers(conversation, format_, request)

    def is_side_call(self, format_: Format, request: Request) -> bool:
        """For a request of no known conversation: it comes while others' tools are running."""
        awaited = {name for name, calls in self._awaited.items() if calls}
        return bool(awaited) and awaited.isdisjoint(
            tool["name"] for tool in format_.definitions(request.tools)
        )

    def _latest_answers(
        self, conversation: Conversation | None, format_: Format, request: Request
    ) -> Answers:
        own = list(conversation.open) if conversation else []
        if conversation is None or not own or conversation.format is not format_:
            return Answers(conversation)
        # An earlier round's calls belong to a reply that the loop threw away.
        latest = {call: None for call in own if call.round_index == own[-1].round_index}
        return self._answers_to(latest, format_, request.messages, conversation)

    def _answers_to(
        self,
        calls: Mapping[Call, None],
        format_: Format,
        messages: Sequence[Any],
        conversation: Conversation | None = None,
    ) -> Answers:
        """With no conversation, only ids count."""
        found: list[ToolResult] = []
        last_index, found_at = -1, len(messages)
        for index in range(found_at - 1, -1, -1):
            if results := format_.results(messages[index]):
                if conversation and conversation.already_sent(messages, index):
                    break
                if last_index < 0:
                    last_index = index
                for result in results[::-1]:
                    if self._match(result, calls if conversation else ()):
                        found.append(result)
                        found_at = index
                if len(found) >= len(calls):
                    break
            if found_at - index >= min(_PATIENCE + len(calls), _MAX_PATIENCE):
                break
        answered = self.settle(found[::-1], calls)
        return Answers(
            answered[-1].conversation if answered else conversation, answered, last_index
        )

    def settle(self, results: Sequence[ToolResult], calls: Mapping[Call, None]) -> list[Call]:
        now, answered = time.time_ns(), []
        for result in results:
            if call := self._match(result, calls):
                self._close(call, result, now)
                answered.append(call)
        return answered

    def settle_rounds(self, indexes: set[int], results: Sequence[ToolResult]) -> None:
        """End these rounds' calls, whose results have gone to the model out of our sight."""
        calls = {call: None for call in self.open if call.round_index in indexes}
        self.settle(results, calls)
        self.settle(
            [ToolResult(call.id, name=call.name) for call in calls if call in self.open], calls
        )

    def settle_rest(self, at: int) -> None:
        """End the calls that were never answered, and let go of the conversations."""
        for call in list(self.open):
            self._close(call, _UNANSWERED, at)
        self.conversations.recent.clear()

    def _match(self, result: ToolResult, in_order: Iterable[Call]) -> Call | None:
        if result.id and self.ids_are_unique:
            return self._by_id.get(result.id)
        for call in in_order:
            # Without an id on one side, the name and the order decide.
            fits = (
                call.id == result.id if call.id and result.id else result.name in (None, call.name)
            )
            if fits and call in self.open:
                return call
        return None

    def _close(self, call: Call, result: ToolResult, at: int) -> None:
        del self.open[call]
        if call.id:
            self._by_id[call.id] = None
        if call.conversation:
            del call.conversation.open[call]
        self._awaited[call.name] -= not call.aside
        if not self._awaited[call.name]:
            del self._awaited[call.name]
        self._kept_arguments -= self._argument_sizes.pop(call, 0)
        if call in self._unclaimed:
            del self._unclaimed[call]
            self._record_inferred(call, result, at)
        call.arguments = _FORGOTTEN

    def _record_inferred(self, call: Call, result: ToolResult, at: int) -> None:
        failed = result.failed
        outcome: ToolOutcome = "unknown" if failed is None else "error" if failed else "ok"
        span = ToolSpan(self._run, call, self._run.context, outcome)
        # A call that is never answered may not be a tool at all, but a structured final answer.
        if call.past_limit and result is not _UNANSWERED:
            span.report_refusal("round_limit", applied=False)
        elif call.key in self._repeats.refusable:
            span.report_refusal("repeated_failure", applied=False)
        if call.key and failed is not None:
            self._repeats.record(call.key, failed=failed)
        span.end(outcome, result.output, at)
