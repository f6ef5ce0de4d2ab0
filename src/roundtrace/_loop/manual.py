"""The guards for a loop on `run.round(...)`, whose requests we can neither read nor change."""

from collections.abc import Sequence

from roundtrace._base.records import Reply
from roundtrace._formats.any_format import ANY_FORMAT
from roundtrace._formats.base import Result, paragraphs
from roundtrace._guards.wrap_up import TEXTS, WrapUp

from .calls import Call
from .conversations import Conversation, Placement
from .ledger import Ledger
from .outcomes import Outcomes
from .policy import Policy


class ManualLoop:
    """Takes the place of `Delivery`: the caller asks for the text, and forbids tools by itself."""

    def __init__(self, ledger: Ledger, policy: Policy, outcomes: Outcomes) -> None:
        self.conversation = Conversation(ANY_FORMAT, None)
        """All manual rounds count as one conversation, as do tools that run with no round."""
        self.open_calls: list[Call] = []
        """The next manual round answers these."""
        self._ledger, self._policy, self._outcomes = ledger, policy, outcomes
        self._gives_outputs = self._asked_for_text = False
        self._caller_was_told: WrapUp | None = None

    def before_round(self, placement: Placement, results: Sequence[Result], now: int) -> None:
        placement.conversation = self.conversation
        try:
            # This comes first, as the caller may have read `tools_allowed` before these results.
            self._policy.apply_wrap_up(placement)
        finally:
            self._gives_outputs |= any(result.raw is not None for result in results)
            self._outcomes.take_in(self._ledger.close_unseen(self.open_calls, results), now)
            self.open_calls = []

    def end_round(self, placement: Placement, reply: Reply) -> None:
        """The loop may ask for the text and the limit before a round or inside it, no later."""
        if placement.wrap_up is None and self._caller_was_told:
            placement.wrap_up = self._policy.wrap_up_of(self.conversation)
        if ending := placement.wrap_up:
            why_not = None if self._caller_was_told is ending else "not_asked_for"
            self._policy.report_wrap_up(ending, why_not)
        if reply.tool_calls and not self._asked_for_text:
            self._policy.take_text("not_asked_for")
        self._asked_for_text = False

    def take_text(self) -> str:
        conversation, closing, self._asked_for_text = self.conversation, "", True
        # The text is wanted before the next round brings any results, so we judge by what we know.
        waiting = [call for call in self.open_calls if call.key and not call.judged]
        if waiting and (not self._gives_outputs or all(call.is_decorated for call in waiting)):
            self._outcomes.judge_unseen(conversation, waiting)
        ending = self._policy.wrap_up_of(conversation)
        if ending and conversation.told_of is not ending:
            conversation.told_of, closing = ending, TEXTS[ending.reason]
        return paragraphs((*self._policy.take_text(), closing))

    def tools_allowed(self) -> bool:
        self._caller_was_told = self._policy.wrap_up_of(self.conversation)
        return self._caller_was_told is None
