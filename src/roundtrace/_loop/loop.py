"""Follows a run's loop: the calls in each reply, their results in a later request, the guards."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from roundtrace._base.options import Options
from roundtrace._base.prices import Price
from roundtrace._base.records import OTHER, GuardEvent, LimitReason, Reply, Request, ToolOutcome
from roundtrace._base.values import digest
from roundtrace._formats.any_format import ANY_FORMAT
from roundtrace._formats.base import Format
from roundtrace._formats.fields import items, view
from roundtrace._formats.parts import Result
from roundtrace._guards.carried import Carried, Shares
from roundtrace._guards.repeats import identity, parse_arguments
from roundtrace._guards.sizes import tokens_in

from .budgeting import Budgeting
from .calls import Call
from .conversations import Conversation, Placement
from .delivery import Delivery
from .earlier_results import named_results
from .escapes import Escapes
from .ledger import Answers, Ledger
from .manual import ManualLoop
from .outcomes import InferredCall, Outcomes
from .policy import Admission, Policy
from .purse import Purse
from .tool_names import ToolNames

_SHORTEST_HISTORY = 3  # A question, a call and its result.


class ToolUse(NamedTuple):
    """A tool that is about to run."""

    name: str
    arguments: Mapping[str, Any]
    gives: type | None = None
    """The type of result that its caller expects; None if nothing has shown that yet."""
    is_remote: bool = False
    """We see it in an MCP client, not in a decorator. It counts only if the model asked for it."""


class Summary(NamedTuple):
    """What a run's loop came to."""

    tool_calls: int
    tool_refusals: int
    repeat_notices: int
    wrapped_up_for: LimitReason | None


class Loop:
    """One run's loop. Its caller serialises the calls, and gives times in nanoseconds.

    What there is to report piles up until `take_events` and `take_inferred_calls` are called.
    """

    def __init__(
        self, options: Options, purse: Purse | None = None, *, with_content: bool = False
    ) -> None:
        self._ledger, self._policy = Ledger(), Policy(options, has_budget=purse is not None)
        self._budgeting = Budgeting(purse, self._policy) if purse else None
        self._delivery = Delivery(self._policy, options)
        self._escapes = Escapes(self._policy)
        self._tool_names = ToolNames(with_content=with_content)
        self.has_guards = self._policy.acts
        self._outcomes = Outcomes(self._policy)
        self._tool_calls = 0
        self._closed = False

    @cached_property
    def manual(self) -> ManualLoop:
        return ManualLoop(self._ledger, self._policy, self._outcomes, self._budgeting)

    def before_request(
        self, placement: Placement, now: int, results: Sequence[Result] = ()
    ) -> dict[str, Any]:
        """Take in a request, and give the changes to its body other than the guards' text.

        This fills in the placement. It raises `LimitExceeded` if the request may not be sent.
        A manual round's messages cannot be read, so its caller gives the `results` that they hold.
        """
        if placement.is_manual:
            self.manual.before_round(placement, results, now)
            return {}
        request = placement.request
        if self._budgeting and request.operation == "text_completion" and not request.is_round:
            self._budgeting.before_request(placement, now)  # It may be a loop that we cannot read.
        if not (request.is_round or request.messages):
            return {}
        request.messages = list(request.messages)  # The caller goes on changing its own list.
        conversation = self._take_results(placement, now)
        placement.carried = conversation.carried if conversation else self._earlier(placement)
        changes = self._steer(placement, now) if self.has_guards and request.is_round else {}
        if conversation and request.tools:
            conversation.continued_by(request)
            self._ledger.conversations.remember(conversation)
        return changes

    def _steer(self, placement: Placement, now: int) -> dict[str, Any]:
        if self._budgeting:
            self._budgeting.before_request(placement, now)
        return self._delivery.prepare(placement)

    def _earlier(self, placement: Placement) -> Carried:
        """The results that a new conversation brings along, from its turns in earlier runs."""
        format_, messages, carried = placement.format, placement.request.messages, Carried()
        if len(messages) < _SHORTEST_HISTORY or not placement.request.tools:
            return carried
        for name, result in named_results(format_, messages):
            label = self._tool_names.read(name, placement)[1] if name else OTHER
            carried.add(label, tokens_in(result.output))
        return carried

    def with_sent_text(self, placement: Placement, messages: Sequence[Any]) -> list[Any] | None:
        """A copy of `messages` with all the guards' text so far; None if none belongs there."""
        return self._delivery.with_sent_text(placement, messages, by_id=self._ledger.ids_are_unique)

    def with_closing_text(self, placement: Placement, messages: Sequence[Any]) -> list[Any]:
        """The last change to a request whose placement has a closing text."""
        return self._delivery.with_closing_text(placement, messages)

    def _take_results(self, placement: Placement, now: int) -> Conversation | None:
        format_, request = placement.format, placement.request
        answers = self._ledger.find_answers(format_, request)
        if answers.conversation:
            answers.conversation.goes_on_with(request.messages)
        beside = _beside_the_results(format_, request.messages, answers)
        self._outcomes.take_in(answers.closed, now, beside)
        if beside and answers.conversation:
            others = [format_.message(m) for m in request.messages[answers.last_index + 1 :]]
            answers.conversation.carried.add(None, tokens_in(others))
        if self.has_guards:
            self._delivery.saw_answers(answers, request.messages)
        placement.conversation = answers.conversation
        is_aside = answers.conversation is None and self._ledger.is_side_call(format_, request)
        if is_aside or self._escapes.extracts_after_the_answer(placement):
            placement.is_side_call = self._escapes.may_be_side_call()
        return answers.conversation

    def after_reply(self, placement: Placement, reply: Reply, index: int, at: int) -> None:
        """Take in the tool calls of round `index`. For a stream, call it again as more arrive."""
        first_new, calls = placement.calls_registered, list(reply.tool_calls)
        if not calls and reply.complete:
            self._after_answer(placement)
        if calls and not reply.complete and _is_unfinished(calls[-1].arguments):
            calls.pop()
        if len(calls) <= first_new or self._closed:
            return
        placement.calls_registered = len(calls)
        format_, request = placement.format, placement.request
        conversation = placement.conversation or Conversation(format_, request, placement.carried)
        placement.conversation, answer_tools = conversation, self._delivery.answer_tools
        # A tool that has a model fill in a schema is not the agent going round its loop.
        fills_schema = placement.is_side_call and bool(format_.forced_tool(request.body))
        if self._budgeting and placement.ticket and not fills_schema:
            conversation.line = placement.ticket.line
            if placement.may_loop or placement.is_manual:
                self._budgeting.purse.expect_results(conversation.line, len(calls), at)
        if not first_new:
            self._escapes.saw_tool_calls(uncounted=fills_schema)
            self._count_tool_round(placement, reply, fills_schema=fills_schema)
        for name, arguments, call_id in calls[first_new:]:
            call = Call(
                name,
                *self._tool_names.read(name, placement),
                parse_arguments(arguments),
                asked_at=at,
                id=call_id,
                round_index=index,
                conversation=conversation,
                results_only=reply.results_only,
                fills_schema=fills_schema,
                namespace=reply.namespaces.get(call_id, "") if reply.namespaces else "",
            )
            if placement.wrap_up and name not in answer_tools:
                call.forbidden_by = placement.wrap_up.reason
            self._tool_calls += 1
            if not fills_schema:
                self._policy.count_call(call)
            if self._budgeting and not (fills_schema or call.forbidden_by):
                call.was_withdrawn = name in placement.withdrawn_tools
                self._budgeting.count_call(call)
            if placement.is_manual:
                self.manual.open_calls.append(call)
            if oldest := self._ledger.expect_result(call, len(str(arguments))):
                self._outcomes.take_in([oldest], at)
        if conversation.request and not self._ledger.ids_are_unique:
            history = conversation.history
            history.remember(request.messages, history.shared_with(request.messages))

    def after_round(
        self, placement: Placement, reply: Reply, cost: float | None, price: Price | None, at: int
    ) -> Shares:
        """Take in what a call has used, and give each tool's share of its input."""
        if self._budgeting:
            self._budgeting.after_round(placement, reply, cost, price, at)
        request, carried = placement.request, placement.carried
        if carried is None or not request.is_round or not reply.usage.input_tokens:
            return []
        is_whole = not (request.server_held or placement.is_manual or placement.is_plain)
        return carried.count(reply.usage, len(request.messages) if is_whole else None, price)

    def withdraw(self, placement: Placement) -> None:
        """A request that `before_request` has taken in is not sent after all."""
        if self._budgeting and placement.ticket:
            self._budgeting.purse.release(placement.ticket, failed=False)

    def _count_tool_round(self, placement: Placement, reply: Reply, *, fills_schema: bool) -> None:
        conversation = placement.conversation or self.manual.conversation
        if fills_schema:
            conversation.let_go()
            return
        if not placement.is_manual:
            self._ledger.conversations.remember(conversation)
        self._delivery.saw_reply(reply)
        names = (call.name for call in reply.tool_calls)
        conversation.has_answered = self._delivery.answer_tools.issuperset(names)
        self._escapes.has_answered = conversation.has_answered
        self._policy.count_tool_round(placement, only_answers=conversation.has_answered)

    def _after_answer(self, placement: Placement) -> None:
        if conversation := placement.conversation:
            conversation.has_answered = True
            if placement.wrap_up:
                conversation.end_wrap_up()
        self._escapes.saw_answer(placement)

    def shown_names(self, placement: Placement, reply: Reply) -> list[str]:
        """The names of a reply's tool calls, as far as they may be exported."""
        return [self._tool_names.read(name, placement)[0] for name in reply.tool_names()]

    def admit_tool(self, use: ToolUse, now: int, after_round: int = -1) -> Admission | None:
        """None if the tool's run is none of our business. It may run a call of a later round."""
        name, arguments = use.name, use.arguments
        call = self._ledger.claim(name, arguments, after_round, prefixed=use.is_remote)
        if call is None and use.is_remote:
            return None
        if call is None:  # The application calls the tool for itself.
            call = Call(name, name, name, arguments, now)
            self._tool_calls += 1
            # Once we have seen a call of the model's, the guards answer for those alone.
            if not self._closed and self._ledger.latest_round < 0:
                self._policy.count_call(call)
            if self._budgeting:
                self._budgeting.count_call(call)
        if self._budgeting:
            self._budgeting.purse.note_refusable(call.name)
        if not use.is_remote:
            call.label = call.shown_name = name
        call.is_decorated = True
        self._escapes.running_tools += 1
        return self._policy.admit(call, can_refuse=True, gives=use.gives)

    def tool_finished(
        self, call: Call, outcome: ToolOutcome, result: Any, error: BaseException | None
    ) -> None:
        """A tool that `admit_tool` was asked about has ended, or was refused."""
        self._escapes.running_tools -= 1
        self._policy.count_outcome(call, outcome, result, error)
        if call.key and (call.conversation is None or call.conversation.format is ANY_FORMAT):
            call.returned = digest(result if error is None else [type(error).__name__, str(error)])
            if call.conversation is None and outcome != "unknown":
                self._outcomes.judge_unseen(self.manual.conversation, [call])

    def attach_notices(self, history: list[Any], now: int) -> list[Any]:
        """`history` with the guards' text in it. Its format is that of one of our conversations."""
        recent = reversed(self._ledger.conversations.recent)
        latest: dict[Format, Request] = {c.format: c.request for c in recent if c.request}
        for format_, request in latest.items():
            placement = Placement(format_, replace(request, messages=history))
            conversation = self._take_results(placement, now)
            if conversation and conversation.batch:
                if self._budgeting:
                    self._budgeting.look_ahead(placement, now)
                own = replace(conversation.request or request, messages=history)
                return self._delivery.attach_to_history(conversation, own)
        return history

    def count_of(self, tool: str, arguments: Any) -> int:
        return self._policy.call_counts.get(identity(tool, parse_arguments(arguments)) or 0, 0)

    @property
    def answer_tools(self) -> set[str]:
        return self._delivery.answer_tools

    def take_events(self) -> list[GuardEvent]:
        events, self._policy.events = self._policy.events, []
        return events

    def take_inferred_calls(self) -> list[InferredCall]:
        calls, self._outcomes.inferred = self._outcomes.inferred, []
        return calls

    def close(self, at: int) -> Summary:
        """The run has ended. From now on the loop follows nothing and guards nothing."""
        self._closed, policy = True, self._policy
        self._outcomes.take_in(self._ledger.close_all(), at)
        policy.close()
        self._delivery.close()
        counts = self._tool_calls, policy.refusal_count, policy.notice_count
        reason = policy.wrapped_up_for
        if self._budgeting:
            reason = reason or ("budget" if self._budgeting.purse.was_cut_short else None)
            self._budgeting.purse.close()
        return Summary(*counts, reason)


def _beside_the_results(format_: Format, messages: Sequence[Any], answers: Answers) -> list[Any]:
    """What a request adds to its results. A screenshot, for one, often follows a bare "Done"."""
    if not answers.closed:
        return []
    last, following = view(messages[answers.last_index]), list(messages[answers.last_index + 1 :])
    blocks = items(last.get("content")) if last.get("role") == "user" else ()
    return following + [b for b in blocks[1:] if not format_.results({**last, "content": [b]})]


def _is_unfinished(arguments: Any) -> bool:
    return arguments == "" or isinstance(parse_arguments(arguments), str)
