"""Wrapping up: the one way in which the round limit and `stop_after` end a loop in an answer."""

from roundtrace._base.errors import LimitExceeded, RoundLimitExceeded
from roundtrace._base.records import LimitReason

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
}
REFUSALS: dict[LimitReason, str] = {
    "round_limit": "Not run: this task has used all of its tool rounds. Answer with what you have.",
    "stuck": "Not run: this task keeps repeating its tool calls. Answer with what you have.",
}

_ANSWER_RETRIES = 3  # A framework asks again if the answer tool's arguments are invalid.


class WrapUp:
    """The model must answer. If it asks for tools twice more, no further request goes out."""

    def __init__(self, reason: LimitReason, threshold: int) -> None:
        self.reason: LimitReason = reason
        self.threshold = threshold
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
        kept_asking = "the model kept asking for tools past"
        if self.reason == "round_limit":
            raise RoundLimitExceeded(f"{kept_asking} max_tool_rounds={self.threshold}")
        raise LimitExceeded(f"{kept_asking} stop_after={self.threshold}", self.reason)
