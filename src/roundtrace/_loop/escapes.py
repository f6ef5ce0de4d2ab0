"""Notices the shapes of loop that the round limit would otherwise not count."""

from roundtrace._base.safety import warn_once
from roundtrace._formats.base import ANY_TOOL

from .conversations import Placement
from .policy import Policy

MAX_UNCOUNTED_ROUNDS = 20
_LEAST_ROUNDS_OF_PROSE = 5
_IN_PROSE = (
    "roundtrace saw a conversation grow past max_tool_rounds with no tool call in the provider's "
    "format. If this agent calls its tools in prose, the limit cannot count or end those rounds."
)


class Escapes:
    """Watches for endless side calls, and for an agent that calls its tools in prose."""

    def __init__(self, policy: Policy) -> None:
        self.running_tools = 0
        self.has_answered = False
        """The latest reply in the run's own loop was an answer."""
        self._policy = policy
        self._uncounted_rounds = 0
        self._rounds_of_prose = 0
        self._last_length = 0

    def may_be_side_call(self) -> bool:
        """Only while a decorated tool runs do we know that a tool is what makes such requests."""
        return self.running_tools > 0 or self._uncounted_rounds < MAX_UNCOUNTED_ROUNDS

    def extracts_after_the_answer(self, placement: Placement) -> bool:
        """Once the loop has answered, forcing one tool is structured output, not defiance."""
        format_, request = placement.format, placement.request
        if not (self.has_answered and self._policy.wrap_up_of(None)):
            return False
        forced = format_.forced_tool(request.body)
        is_one = bool(forced) and (
            forced != ANY_TOOL or len(format_.definitions(request.tools)) == 1
        )
        return is_one and not any(map(format_.results, request.messages[-1:]))

    def saw_tool_calls(self, *, uncounted: bool) -> None:
        self._uncounted_rounds = self._uncounted_rounds + 1 if uncounted else 0
        self._rounds_of_prose = 0

    def saw_answer(self, placement: Placement) -> None:
        budget, request = self._policy.tool_rounds, placement.request
        self.has_answered |= not placement.is_side_call
        if budget is None or request.tools or placement.is_side_call:
            return
        has_grown, self._last_length = (
            len(request.messages) > self._last_length,
            len(request.messages),
        )
        self._rounds_of_prose = self._rounds_of_prose + 1 if has_grown else 1
        if self._rounds_of_prose == max(budget.limit + 2, _LEAST_ROUNDS_OF_PROSE):
            warn_once(_IN_PROSE)
            self._policy.report("round_limit", {"limit": budget.limit}, "no_tool_calls")
