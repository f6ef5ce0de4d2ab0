"""Wrapping up: the one way in which the round limit, `stop_after` and budgets end in an answer."""

from roundtrace._base.errors import LimitExceeded, RoundLimitExceeded
from roundtrace._base.records import GuardEventName, LimitReason

# The names under which frameworks take the final answer as a tool call.
USUAL_ANSWER_TOOLS = frozenset(
    {
        "attempt_completion",
        "final_answer",
        "final_result",
        "finish",
        "json_tool_call",
        "set_model_response",
        "submit_final_answer",
    }
)
TEXTS: dict[LimitReason, str] = {
    "round_limit": "[Runtime notice] You have no tool rounds left. Give your final answer now.",
    "stuck": (
        "[Runtime notice] You keep repeating tool calls, so you have no tool rounds left. "
        "Give your final answer now, and say what you could not do."
    ),
    "budget": "[Runtime notice] The budget for this task is used up. Give your final answer now.",
}
REFUSALS: dict[LimitReason, str] = {
    "round_limit": "Not run: this task has used all of its tool rounds. Answer with what you have.",
    "stuck": "Not run: this task keeps repeating its tool calls. Answer with what you have.",
    "budget": "Not run: this task has used up its budget. Answer with what you have.",
}

# For each reason: its event, the event's detail, and the setting that an exception names.
_REPORTS: dict[LimitReason, tuple[GuardEventName, str, str]] = {
    "round_limit": ("round_limit", "limit", "max_tool_rounds={}"),
    "stuck": ("stuck", "count", "stop_after={}"),
    "budget": ("budget_limit", "kind", "the budget for {}"),
}
_ANSWER_RETRIES = 3  # A framework asks again if the answer tool's arguments are invalid.


class WrapUp:
    """The model must answer. If it asks for tools twice more, no further request goes out."""

    def __init__(self, reason: LimitReason, cause: int | str) -> None:
        """`cause` is the threshold that was reached, or the kind of budget that ran out."""
        self.reason: LimitReason = reason
        self.event, detail, setting = _REPORTS[reason]
        self.details = {detail: cause}
        self._setting = setting.format(cause)
        self.defiances = 0
        """How often the model has asked for tools all the same."""
        self.reported = False
        self._answer_retries = 0

    def defied(self, defiances_when_sent: int, *, only_answered: bool) -> None:
        """A request of the wrap-up got tool calls. Requests in flight together count as one."""
        if only_answered and self._answer_retries < _ANSWER_RETRIES:
            self._answer_retries += 1
        else:
            self.defiances = max(self.defiances, defiances_when_sent + 1)

    def check(self) -> None:
        """Raises if the model has asked again after it was shown the refusals."""
        if self.defiances <= 1:
            return
        kind = RoundLimitExceeded if self.reason == "round_limit" else LimitExceeded
        raise kind(f"the model kept asking for tools past {self._setting}", self.reason)
