"""Turns what closed calls brought into outcomes, and into results for the repeat guard."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from roundtrace._base.records import GuardEvent, ToolOutcome
from roundtrace._base.values import digest
from roundtrace._formats.parts import Result
from roundtrace._guards import repeats
from roundtrace._guards.failures import has_failed
from roundtrace._guards.sizes import tokens_in

from .calls import FORGOTTEN, Call
from .conversations import Conversation
from .ledger import Closed
from .policy import Policy

_UNANSWERED = Result()


class InferredCall(NamedTuple):
    """A call that no decorated tool ran. All that we know of it is what the messages say."""

    call: Call
    arguments: Any
    outcome: ToolOutcome
    result: Any
    ended_at: int
    event: GuardEvent | None


class Outcomes:
    """Passes every closed call through the policy."""

    def __init__(self, policy: Policy) -> None:
        self.inferred: list[InferredCall] = []
        """These wait for their spans."""
        self._policy = policy

    def take_in(self, closed: Sequence[Closed], at: int, beside: Sequence[Any] = ()) -> None:
        """`beside` is what came with the results, which counts as part of each."""
        answered: dict[Conversation, dict[Call, repeats.Brought]] = {}
        for call, given in closed:
            result = given or _UNANSWERED
            failed = result.failed or has_failed(result.output)
            failed = result.failed if failed is None else failed
            if not call.is_decorated:
                # A call that is never answered may be no tool at all, but a structured answer.
                call.forbidden_by = call.forbidden_by if given else None
                call.is_over_cap &= bool(given)
                self._infer(call, result.output, at, failed=failed)
            if given and call.conversation:
                call.conversation.carried.add(call.label, tokens_in(result.output))
            if given and call.key and call.conversation and not call.judged:
                brought = _brought(
                    call, [result.raw, *beside] if beside else result.raw, failed=failed
                )
                answered.setdefault(call.conversation, {})[call] = brought
            call.arguments = FORGOTTEN
        for conversation, results in answered.items():
            self._policy.judge(conversation, results)

    def _infer(self, call: Call, output: Any, at: int, *, failed: bool | None) -> None:
        """An undecorated call is admitted and counted like any other, only after the fact."""
        outcome: ToolOutcome = "unknown" if failed is None else "error" if failed else "ok"
        event = self._policy.admit(call, can_refuse=False).event
        self._policy.count_outcome(call, outcome, None, None)
        self.inferred.append(InferredCall(call, call.arguments, outcome, output, at, event))

    def judge_unseen(self, conversation: Conversation, calls: Sequence[Call]) -> None:
        """For calls whose results no request shows us. A decorated tool's own result serves."""
        self._policy.judge(
            conversation, {call: _brought(call, None, failed=None) for call in calls}
        )


def _brought(call: Call, sent: Any, *, failed: bool | None) -> repeats.Brought:
    return repeats.Brought(
        call.name,
        call.key or 0,
        digest=call.returned if sent is None else digest(sent),
        failed=bool(failed or call.failed),
        refused=call.refused,
        ordinal=call.repeat_count,
    )
