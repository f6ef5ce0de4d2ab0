"""Follows a run's loop: the calls in each reply, their results in a later request, the guards."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from roundtrace._base.options import Options
from roundtrace._base.records import GuardEvent, Reply, Request, ToolOutcome, ToolResult
from roundtrace._formats.base import Format
from roundtrace._guards.repeats import identity, parse_arguments

from .calls import FORGOTTEN, Call
from .conversations import Conversation, Placement
from .delivery import Delivery
from .ledger import Closed, Ledger
from .policy import Admission, Policy
from .tool_names import ToolNames

_UNANSWERED = ToolResult()


class InferredCall(NamedTuple):
    """A call that no decorated tool ran. All that we know of it is what the messages say."""

    call: Call
    arguments: Any
    outcome: ToolOutcome
    result: Any
    ended_at: int
    event: GuardEvent | None


class Summary(NamedTuple):
    """What a run's loop came to."""

    tool_calls: int
    tool_refusals: int
    repeat_notices: int
    limit_reached: bool


class Loop:
    """One run's loop. Its caller serialises the calls, and gives times in nanoseconds.

    What there is to report piles up until `take_events` and `take_inferred_calls` are called.
    """

    def __init__(self, options: Options, *, with_content: bool = False) -> None:
        self._ledger, self._policy = Ledger(), Policy(options)
        self._delivery = Delivery(self._policy, single_turn=bool(options.get("single_turn")))
        self._tool_names = ToolNames(with_content=with_content)
        self.has_guards = self._policy.acts
        self._inferred: list[InferredCall] = []
        self._manual_rounds: set[int] = set()
        """The rounds of `run.round` whose tool calls the next such round answers."""
        self._caller_knows_limit = False
        self._tool_calls = 0
        self._closed = False

    def before_request(
        self, placement: Placement, now: int, results: Sequence[ToolResult] = ()
    ) -> dict[str, Any]:
        """Take in a request, and give the changes to its body other than the guards' text.

        This fills in the placement. It raises `RoundLimitExceeded` if the request may not be sent.
        A manual round's messages cannot be read, so its caller gives the `results` that they hold.
        """
        if placement.is_manual:
            self._finish(self._ledger.close_rounds(self._manual_rounds, results), now)
            self._manual_rounds.clear()
            self._policy.apply_limit(placement)
            return {}
        request = placement.request
        request.messages = list(request.messages)  # The caller goes on changing its own list.
        conversation = self._take_results(placement, now)
        changes = self._delivery.prepare(placement) if self.has_guards and request.is_round else {}
        if conversation and request.tools:
            conversation.continued_by(request)
            self._ledger.conversations.remember(conversation)
        return changes

    def with_sent_text(self, placement: Placement, messages: Sequence[Any]) -> list[Any] | None:
        """A copy of `messages` with all the guards' text so far; None if none belongs there."""
        return self._delivery.with_sent_text(placement, messages, by_id=self._ledger.ids_are_unique)

    def _take_results(self, placement: Placement, now: int) -> Conversation | None:
        format_, request = placement.format, placement.request
        answers = self._ledger.find_answers(format_, request)
        self._finish(answers.closed, now)
        if self.has_guards:
            self._delivery.saw_answers(answers, request.messages)
        placement.conversation = answers.conversation
        if answers.conversation is None:
            placement.is_side_call = self._ledger.is_side_call(format_, request)
        return answers.conversation

    def after_reply(self, placement: Placement, reply: Reply, index: int, at: int) -> None:
        """Take in the tool calls of round `index`. For a stream, call it again as more arrive."""
        first_new, calls = placement.calls_registered, list(reply.tool_calls)
        if calls and not reply.complete and _is_unfinished(calls[-1].arguments):
            calls.pop()
        if len(calls) <= first_new or self._closed:
            return
        placement.calls_registered = len(calls)
        format_, request = placement.format, placement.request
        conversation = placement.conversation or Conversation(format_, request)
        placement.conversation = conversation
        # A tool that has a model fill in a schema is not the agent going round its loop.
        fills_schema = placement.is_side_call and format_.forces_tools(request.body)
        if fills_schema:
            conversation.let_go()
        elif not first_new:
            self._ledger.conversations.remember(conversation)
            self._delivery.saw_reply(reply)
            self._policy.count_tool_round(placement)
        if placement.is_manual:
            self._manual_rounds.add(index)
        for name, arguments, call_id in calls[first_new:]:
            call = Call(
                name,
                *self._tool_names.read(name, placement),
                parse_arguments(arguments),
                asked_at=at,
                id=call_id,
                round_index=index,
                conversation=conversation,
                past_limit=placement.defiances is not None,
                results_only=reply.results_only,
                fills_schema=fills_schema,
            )
            self._tool_calls += 1
            if not fills_schema:
                self._policy.count_call(call)
            if oldest := self._ledger.expect_result(call):
                self._finish([oldest], at)
        if conversation.request and not self._ledger.ids_are_unique:
            history = conversation.history
            history.remember(request.messages, history.shared_with(request.messages))

    def shown_names(self, placement: Placement, reply: Reply) -> list[str]:
        """The names of a reply's tool calls, as far as they may be exported."""
        return [self._tool_names.read(name, placement)[0] for name in reply.tool_names()]

    def admit_tool(
        self, name: str, arguments: Mapping[str, Any], after_round: int, now: int
    ) -> Admission:
        """A decorated tool is about to run. Only calls of rounds after `after_round` can be its."""
        call = self._ledger.claim(name, arguments, after_round)
        if call is None:  # The application calls the tool for itself.
            call = Call(name, name, name, arguments, now)
            self._tool_calls += 1
            # Once we have seen a call of the model's, the guards answer for those alone.
            if not self._closed and self._ledger.latest_round < 0:
                self._policy.count_call(call)
        call.label = call.shown_name = name
        return self._policy.admit(call, can_refuse=True)

    def tool_finished(
        self, call: Call, outcome: ToolOutcome, error: BaseException | None = None
    ) -> None:
        self._policy.count_outcome(call, outcome, error)

    def _finish(self, closed: Iterable[Closed], at: int) -> None:
        """An undecorated call is admitted and counted like any other, only after the fact."""
        for call, result, claimed in closed:
            if not claimed:
                # A call that is never answered may be no tool at all, but a structured answer.
                call.past_limit &= result is not None
                _, failed, output, _ = result or _UNANSWERED
                outcome: ToolOutcome = "unknown" if failed is None else "error" if failed else "ok"
                event = self._policy.admit(call, can_refuse=False).event
                self.tool_finished(call, outcome)
                self._inferred.append(
                    InferredCall(call, call.arguments, outcome, output, at, event)
                )
            call.arguments = FORGOTTEN

    def end_manual_round(self, reply: Reply) -> None:
        """The loop may ask for the text and the limit before a round or inside it, no later."""
        if self._policy.at_limit:
            self._policy.report_limit(None if self._caller_knows_limit else "not_asked_for")
        if reply.tool_calls:
            self._policy.take_text("not_asked_for")

    def take_text(self) -> str:
        """All the text that is due, for a loop that sends it by itself."""
        return self._policy.take_text().joined()

    def tools_allowed(self) -> bool:
        self._caller_knows_limit |= self._policy.at_limit
        return not self._policy.at_limit

    def attach_notices(self, history: list[Any], now: int) -> list[Any]:
        """`history` with the guards' text in it. Its format is that of one of our conversations."""
        recent = reversed(self._ledger.conversations.recent)
        latest: dict[Format, Request] = {c.format: c.request for c in recent if c.request}
        for format_, request in latest.items():
            placement = Placement(format_, replace(request, messages=history))
            conversation = self._take_results(placement, now)
            if conversation and conversation.batch:
                own = replace(conversation.request or request, messages=history)
                return self._delivery.attach_to_history(conversation, own)
        return history

    def count_of(self, tool: str, arguments: Any) -> int:
        return self._policy.repeats.calls.get(identity(tool, parse_arguments(arguments)) or 0, 0)

    @property
    def answer_tools(self) -> set[str]:
        return self._delivery.answer_tools

    def take_events(self) -> list[GuardEvent]:
        events, self._policy.events = self._policy.events, []
        return events

    def take_inferred_calls(self) -> list[InferredCall]:
        calls, self._inferred = self._inferred, []
        return calls

    def close(self, at: int) -> Summary:
        """The run has ended. From now on the loop follows nothing and guards nothing."""
        self._closed, policy = True, self._policy
        self._finish(self._ledger.close_all(), at)
        policy.take_text("run_ended")
        self._delivery.close()
        counts = self._tool_calls, policy.refusal_count, policy.notice_count
        return Summary(*counts, policy.limit_reached)


def _is_unfinished(arguments: Any) -> bool:
    return arguments == "" or isinstance(parse_arguments(arguments), str)
