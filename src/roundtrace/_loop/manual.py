"""The guards for a loop on `run.round(...)`, whose requests we can neither read nor change."""

from collections.abc import Sequence

from roundtrace._base.records import Endpoint, Reply, Request
from roundtrace._formats.any_format import ANY_FORMAT
from roundtrace._formats.base import paragraphs
from roundtrace._formats.parts import Result
from roundtrace._guards.wrap_up import TEXTS, WrapUp

from .budgeting import Budgeting
from .calls import Call
from .conversations import Conversation, Placement
from .ledger import Ledger
from .outcomes import Outcomes
from .policy import Policy

_UNSEEN = Request("chat", Endpoint(""), None, (), (), {}, {})
"""Stands for the caller's next request, which it has yet to make."""


class ManualLoop:
    """Takes the place of `Delivery`: the caller asks for the text, and forbids tools by itself."""

    def __init__(
        self, ledger: Ledger, policy: Policy, outcomes: Outcomes, budgeting: Budgeting | None
    ) -> None:
        self.conversation = Conversation(ANY_FORMAT, None)
        """All manual rounds count as one conversation, as do tools that run with no round."""
        self.open_calls: list[Call] = []
        """The next manual round answers these."""
        self._ledger, self._policy, self._outcomes = ledger, policy, outcomes
        self._budgeting = budgeting
        self._gives_outputs = self._asked_for_text = self._is_steered = False
        self._open_rounds = 0
        self._caller_knows = False
        """It has read `tools_allowed` for the next round, so the answer must not change."""
        self._caller_was_told: WrapUp | None = None

    def before_round(self, placement: Placement, results: Sequence[Result], now: int) -> None:
        placement.conversation, placement.carried = self.conversation, self.conversation.carried
        placement.is_steered = self._is_steered
        try:
            if self._budgeting:
                self._budgeting.before_request(placement, now, is_decided=self._caller_knows)
            # This comes first, as the caller may have read `tools_allowed` before these results.
            self._policy.apply_wrap_up(placement)
            self._open_rounds += 1
        finally:
            self._gives_outputs |= any(result.raw is not None for result in results)
            self._outcomes.take_in(self._ledger.close_unseen(self.open_calls, results), now)
            self.open_calls = []

    def end_round(self, placement: Placement, reply: Reply) -> None:
        """The loop may ask for the text and the limit before a round or inside it, no later."""
        self._open_rounds, self._caller_knows = max(self._open_rounds - 1, 0), False
        if placement.wrap_up is None and self._caller_was_told:
            placement.wrap_up = self._policy.wrap_up_of(self.conversation)
        if ending := placement.wrap_up:
            why_not = None if self._caller_was_told is ending else "not_asked_for"
            self._policy.report_wrap_up(ending, why_not)
        if reply.tool_calls and not self._asked_for_text:
            self._policy.take_text("not_asked_for")
        self._asked_for_text = False

    def _look_ahead(self, now: int) -> None:
        self._is_steered = True
        if self._budgeting and not self._open_rounds:
            self._budgeting.look_ahead(Placement(ANY_FORMAT, _UNSEEN, self.conversation), now)

    def take_text(self, now: int) -> str:
        self._look_ahead(now)
        conversation, closing, self._asked_for_text = self.conversation, "", True
        # The text is wanted before the next round brings any results, so we judge by what we know.
        waiting = [call for call in self.open_calls if call.key and not call.judged]
        if waiting and (not self._gives_outputs or all(call.is_decorated for call in waiting)):
            self._outcomes.judge_unseen(conversation, waiting)
        ending = self._policy.wrap_up_of(conversation)
        if ending and conversation.told_of is not ending:
            conversation.told_of, closing = ending, TEXTS[ending.reason]
        return paragraphs((*self._policy.take_text(), closing))

    def tools_allowed(self, now: int) -> bool:
        self._look_ahead(now)
        self._caller_knows = True
        self._caller_was_told = self._policy.wrap_up_of(self.conversation)
        return self._caller_was_told is None
