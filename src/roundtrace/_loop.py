"""Follows a run's loop: the calls in each reply, their results in a later request, the guards."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ._conversations import Conversation
from ._errors import RoundLimitExceeded
from ._guards.repeats import parse_arguments
from ._ledger import Call, Ledger
from ._recorder import Round
from ._records import Reply, Request, ToolCall
from ._safety import report_fault
from ._steering import Placement, Steering
from ._tool_names import ToolNames

if TYPE_CHECKING:
    from ._state import RunState


class Loop:
    """`steer` and `attach_notices` take the run's lock; the rest is called under it."""

    def __init__(self, run: "RunState", outer: "Loop | None") -> None:
        self.steering = Steering(run.settings)
        self.ledger = Ledger(run, self.steering.repeats)
        self.manual_rounds: set[int] = set()
        """Rounds of `run.round` whose tool calls the next such round answers."""
        self._run = run
        self._acting: tuple[Loop, ...] = outer._acting if outer else ()
        """Those whose text a request may need: a nested run may go on with an outer's history."""
        if self.steering.acts:
            self._acting = (self, *self._acting)
        self.unfinished: dict[Round, Placement] = {}
        self._tool_names = ToolNames(with_content=run.captures_content)

    def shown_names(self, round_: Round) -> list[str]:
        """The names of a reply's tool calls, as far as they may be exported."""
        offered = partial(self.unfinished[round_].format.definitions, round_.request.tools)
        return [self._tool_names.read(name, offered)[0] for name in round_.reply.tool_names()]

    def _place(self, request: Request, placement: Placement) -> Placement:
        """Take in the tool results that a request carries."""
        if self.unfinished:
            self.register_streamed_calls()
        answers = self.ledger.find_answers(placement.format, request)
        if self.steering.acts:
            self.steering.saw_answers(answers, request.messages)
        placement.conversation = answers.conversation
        if answers.conversation is None:
            placement.is_side_call = self.ledger.is_side_call(placement.format, request)
        return placement

    def steer(self, request: Request, placement: Placement) -> dict[str, Any]:
        """The guards' changes to a request's body. Only `RoundLimitExceeded` gets out."""
        changes: dict[str, Any] = {}
        if self._run.closed:
            return changes
        try:
            with self._run.lock:
                conversation = self._place(request, placement).conversation
                if self.steering.acts and request.is_round:
                    changes = self.steering.prepare(request, placement)
                if conversation and request.tools:
                    conversation.continued_by(request)
                    self.ledger.conversations.remember(conversation)
            for loop in self._acting:
                with loop._run.lock:
                    by_id = loop.ledger.ids_are_unique
                    edited = loop.steering.with_sent_text(
                        placement.format, request, conversation, by_id=by_id
                    )
                if edited is not None:
                    request = replace(request, messages=edited)
                    changes[placement.format.messages_key] = edited
        except RoundLimitExceeded:
            raise
        except Exception as error:
            report_fault("applying the guards", error)
        return changes

    def attach_notices(self, history: list[Any]) -> list[Any]:
        with self._run.lock:
            self.register_streamed_calls()
            # The history is in the format of one of our conversations.
            recent = reversed(self.ledger.conversations.recent)
            latest = {c.format: c.request for c in recent if c.request}
            for format_, request in latest.items():
                conversation = self._place(
                    replace(request, messages=history), Placement(format_)
                ).conversation
                if conversation and conversation.batch:
                    own = replace(conversation.request or request, messages=history)
                    return self.steering.attach_to_history(conversation, own)
        return history

    def round_ended(self, round_: Round) -> None:
        placement, reply = self.unfinished.pop(round_), round_.reply
        if reply.complete and not reply.error_code:
            self._register_calls(round_, placement, reply, reply.tool_calls)

    def register_streamed_calls(self) -> None:
        """A loop may run a tool, or move on, before its stream has ended."""
        for round_, placement in list(self.unfinished.items()):
            if round_.first_output_at is not None:
                reply = round_.peek()
                calls = list(reply.tool_calls)
                if calls and not reply.complete and not _arguments_complete(calls[-1].arguments):
                    calls.pop()
                self._register_calls(round_, placement, reply, calls)

    def _register_calls(
        self, round_: Round, placement: Placement, reply: Reply, calls: Sequence[ToolCall]
    ) -> None:
        first_new, request, ledger = placement.calls_registered, round_.request, self.ledger
        if len(calls) <= first_new or self._run.closed:
            return
        placement.calls_registered = len(calls)
        is_new = placement.conversation is None
        if placement.conversation is None:
            placement.conversation = Conversation(placement.format, request)
        # A tool that has a model fill in a schema is not the agent going round its loop.
        aside = placement.is_side_call and placement.format.forces_tools(request.body)
        if aside and is_new:
            placement.conversation.let_go()
        if not (aside or first_new):
            ledger.conversations.remember(placement.conversation)
            self.steering.saw_tool_round(reply, placement)
        for name, arguments, call_id in calls[first_new:]:
            call = Call(
                name,
                *self._tool_names.read(name, partial(placement.format.definitions, request.tools)),
                parse_arguments(arguments),
                round_.finished_at or round_.active_at,
                call_id,
                round_.index,
                placement.conversation,
                placement.defiances is not None,
                reply.results_only,
                aside,
            )
            if not aside:
                self.steering.count(call)
            ledger.expect_result(call)


def _arguments_complete(arguments: Any) -> bool:
    return arguments != "" and not isinstance(parse_arguments(arguments), str)
