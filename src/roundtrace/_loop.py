"""Follows a run's loop: the calls in each reply, their results in a later request, the guards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ._conversations import Conversation
from ._errors import RoundLimitExceeded
from ._formats.base import Format
from ._guards.repeats import parse_arguments
from ._ledger import Ledger
from ._recorder import Round
from ._records import Reply, Request
from ._safety import report_fault
from ._steering import Placement, Steering
from ._telemetry import names

if TYPE_CHECKING:
    from ._state import RunState


@dataclass(slots=True)
class _Unfinished:
    format: Format
    placement: Placement
    calls_registered: int = 0


class Loop:
    """`steer` and `attach_notices` take the run's lock; the rest is called under it."""

    def __init__(self, run: "RunState", outer: "Loop | None") -> None:
        self.steering = Steering(run.settings)
        self.ledger = Ledger(run, self.steering.repeats)
        self.manual_rounds: set[int] = set()
        """Rounds of `run.round` whose tool calls the next such round answers."""
        self._run = run
        self._outer = outer
        self._unfinished: dict[Round, _Unfinished] = {}
        self._declared_tools: set[str] = set()

    def _place(self, format_: Format, request: Request) -> Placement:
        """Take in the tool results that a request carries."""
        if self._unfinished:
            self.register_streamed_calls()
        answers = self.ledger.find_answers(format_, request)
        if self.steering.acts:
            self.steering.saw_answers(answers, request.messages)
        if answers.conversation is None:
            return Placement(None, self.ledger.is_side_call(format_, request))
        return Placement(answers.conversation)

    def steer(self, format_: Format, request: Request) -> tuple[Placement, dict[str, Any]]:
        """The guards' changes to a request's body. Only `RoundLimitExceeded` gets out."""
        placement = Placement()
        changes: dict[str, Any] = {}
        if self._run.closed:
            return placement, changes
        try:
            with self._run.lock:
                placement = self._place(format_, request)
                if self.steering.acts and request.is_round:
                    changes = self.steering.prepare(format_, request, placement)
                if placement.conversation and request.tools:
                    placement.conversation.continued_by(request)
            loop: Loop | None = self
            while loop is not None:  # a nested run may be going on with an outer one's history
                if loop.steering.acts:
                    with loop._run.lock:
                        by_id = loop.ledger.ids_are_unique
                        edited = loop.steering.with_sent_text(
                            format_, request, placement.conversation, by_id=by_id
                        )
                    if edited is not None:
                        request = replace(request, messages=edited)
                        changes[format_.messages_key] = edited
                loop = loop._outer
        except RoundLimitExceeded:
            raise
        except Exception as error:
            report_fault("applying the guards", error)
        return placement, changes

    def attach_notices(self, history: list[Any]) -> list[Any]:
        with self._run.lock:
            self.register_streamed_calls()
            # The history is in the format of one of our conversations.
            latest = {c.format: c.request for c in reversed(self.ledger.conversations.recent)}
            for format_, request in latest.items():
                conversation = self._place(format_, replace(request, messages=history)).conversation
                if conversation and conversation.batch:
                    own = replace(conversation.request, messages=history)
                    return self.steering.attach_to_history(conversation, own)
        return history

    def round_opened(self, round_: Round, format_: Format, placement: Placement) -> None:
        self._unfinished[round_] = _Unfinished(format_, placement)

    def round_ended(self, round_: Round) -> None:
        state, reply = self._unfinished.pop(round_), round_.reply
        if reply.complete and not reply.error_code:
            self._register_calls(round_, state, reply, reply.tool_calls)

    def register_streamed_calls(self) -> None:
        """A loop may run a tool, or move on, before its stream has ended."""
        for round_, state in list(self._unfinished.items()):
            if round_.first_output_at is not None:
                reply = round_.peek()
                calls = list(reply.tool_calls)
                if calls and not reply.complete and not _arguments_complete(calls[-1].arguments):
                    calls.pop()
                self._register_calls(round_, state, reply, calls)

    def _register_calls(
        self, round_: Round, state: _Unfinished, reply: Reply, calls: Sequence[Any]
    ) -> None:
        if self._run.closed or len(calls) <= state.calls_registered:
            return
        first_new, state.calls_registered = state.calls_registered, len(calls)
        placement, request = state.placement, round_.request
        if placement.conversation is None:
            placement.conversation = Conversation(state.format, request)
        # A tool that has a model fill in a schema is not the agent going round its loop.
        counts = not (placement.is_side_call and state.format.forces_tools(request.body))
        if counts and not first_new:
            self.ledger.conversations.remember(placement.conversation)
            self.steering.saw_tool_round(reply, placement)
        for asked in calls[first_new:]:
            if asked.name not in self._declared_tools:
                offered = state.format.definitions(request.tools)
                self._declared_tools.update(tool["name"] for tool in offered)
            label = asked.name if asked.name in self._declared_tools else names.OTHER
            call = self.ledger.new_call(asked, label, round_.finished_at or round_.active_at)
            call.round_index, call.conversation = round_.index, placement.conversation
            call.results_only, call.past_limit = reply.results_only, placement.defiances is not None
            if not counts:
                call.aside, call.key = True, None
            self.ledger.expect_result(call)
            self.steering.count(call)


def _arguments_complete(arguments: Any) -> bool:
    return arguments != "" and not isinstance(parse_arguments(arguments), str)
