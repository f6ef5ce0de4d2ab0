"""Shows a run's requests, replies and tool calls to its `Purse`, and acts on what that says."""

from roundtrace._base.prices import Price
from roundtrace._base.records import Reply, Usage
from roundtrace._base.safety import warn_once
from roundtrace._formats.base import ANY_TOOL
from roundtrace._guards import allowance
from roundtrace._guards.forecast import Forecast
from roundtrace._guards.sizes import tokens_in

from .calls import Call
from .conversations import Placement
from .lines import Line
from .policy import Notice, Policy
from .purse import Purse

_NO_USAGE = "roundtrace got no usage for a round, so a budget counts an estimate from its size"


class Budgeting:
    """The part of a run's loop that exists only under a budget."""

    def __init__(self, purse: Purse, policy: Policy) -> None:
        self.purse, self._policy = purse, policy
        self._prose: Line | None = None
        """The latest line with no tools. An agent that calls its tools in prose carries it on."""

    def _line_of(self, placement: Placement) -> Line:
        conversation, request = placement.conversation, placement.request
        if conversation:
            conversation.line = conversation.line or self.purse.new_line()
            return conversation.line
        if request.tools or placement.is_side_call or not request.is_round:
            return self.purse.new_line()
        if not (
            self._prose and (request.server_held or self._prose.length < len(request.messages))
        ):
            self._prose = self.purse.new_line()
        return self._prose

    def _size(self, line: Line, placement: Placement) -> float:
        """Only the new messages are read, unless the history has been cut."""
        format_, request, trend = placement.format, placement.request, line.trend
        if not request.is_round:
            return tokens_in(dict(request.body))
        if request.server_held:
            known, new = trend.size + trend.last_output, request.messages
        elif 0 < line.length < len(request.messages):
            known, new = trend.size, request.messages[line.length :]
        else:
            instructions = format_.instructions(request.instructions)
            known, new = tokens_in([instructions, list(request.tools)]), request.messages
        return known + tokens_in([format_.message(message) for message in new])

    def _foresee(self, line: Line, placement: Placement, size: float) -> Forecast:
        is_cached = placement.format.keeps_cache_without_tools(placement.request)
        return line.trend.foresee(size, answer_is_cached=is_cached)

    def _may_loop(self, line: Line, placement: Placement) -> bool:
        """False for a single question or extraction, which has no tool rounds to give up."""
        request = placement.request
        if line.is_waiting or placement.is_steered:
            return True
        if not request.tools:
            return line.trend.has_rounds and line is self._prose
        return placement.format.forced_tool(request.body) in (None, ANY_TOOL)

    def look_ahead(self, placement: Placement, now: int) -> None:
        """For a caller that wants the guards' text before it makes its request."""
        line = self._line_of(placement)
        size = self._size(line, placement) if placement.request.messages else line.trend.size
        self._look_ahead(line, self._foresee(line, placement, size), now)

    def _look_ahead(self, line: Line, forecast: Forecast, now: int) -> None:
        low = self.purse.look_ahead(line, forecast, now)
        if low and line.trend.has_rounds:
            self._policy.warn_of_budget(low)

    def before_request(self, placement: Placement, now: int, *, is_decided: bool = False) -> None:
        """Raises `LimitExceeded`. With `is_decided`, the caller knows if it may use tools."""
        line, request = self._line_of(placement), placement.request
        if not line.trend.has_rounds:
            line.trend.price = placement.price or line.trend.price
        size = self._size(line, placement)
        forecast, loops = self._foresee(line, placement, size), self._may_loop(line, placement)
        is_owed = self.purse.start(line, forecast)
        if loops and not is_decided:
            self._look_ahead(line, forecast, now)
        placement.withdrawn_tools = set(self.purse.tools_to_withdraw())
        try:
            placement.ticket = self.purse.admit(
                line, forecast, size, now, is_owed=is_owed, loops=loops
            )
        finally:
            if line.wrap_up and not (loops and placement.ticket):
                self._policy.report_wrap_up(line.wrap_up, placement.ticket and "no_tool_calls")
        placement.may_loop = loops
        line.trend.size, line.length = size, -1 if request.server_held else len(request.messages)

    def count_call(self, call: Call) -> None:
        left = self.purse.take_call(call.name)
        call.is_over_cap = left == -1
        if left == 0 and call.conversation:
            self._policy.add_notice(Notice(call, allowance.cap_notice(call.name)))

    def after_round(
        self, placement: Placement, reply: Reply, cost: float | None, price: Price | None, at: int
    ) -> None:
        ticket, usage = placement.ticket, reply.usage
        if ticket is None:  # It is no round, but an embedding for instance.
            if not (usage.known or reply.was_rejected):
                usage = Usage(int(tokens_in(dict(placement.request.body))), 0)
            self.purse.charge(usage, cost, price, rounds=0)
            return
        self.purse.release(ticket, failed=not reply.complete)
        if reply.was_rejected:
            self.purse.charge(Usage(), 0, price, rounds=1)
            return
        if usage.input_tokens is None or usage.output_tokens is None:
            if self.purse.counts_tokens:
                warn_once(_NO_USAGE)
            usage = ticket.line.trend.filled_in(usage, ticket.size, tokens_in(reply.output()))
        spend = self.purse.charge(usage, cost, price, rounds=1)
        self.purse.learn(ticket, usage, spend, price, at)
        answer = self._foresee(ticket.line, placement, ticket.line.trend.size).answer
        self.purse.foresee_answer(ticket.line, answer)
