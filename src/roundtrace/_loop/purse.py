"""A run's use of the budgets that bind it: its own, and those of the runs around it.

Each request is foreseen before it goes out. Room is held back for every request in flight, and for
the answer of every line that waits for its tools. When a tool round and its answer no longer fit
beside those, the budget has run out, and from then on every line under it is wrapped up.
"""

import copy
from collections.abc import Iterable, Sequence

from roundtrace._base.budget import Budget, BudgetKind
from roundtrace._base.errors import LimitExceeded
from roundtrace._base.prices import Price, token_cost
from roundtrace._base.records import Usage
from roundtrace._base.safety import warn_once
from roundtrace._guards.allowance import Allowance
from roundtrace._guards.forecast import HIGH_PRICE, NOTHING, Forecast, Spend, Trend

from .lines import Line, Ticket

_ROUNDS_OF_WARNING = 3
_SHARE_AT_WARNING = 0.8
_TIME_MARGIN = 1.1
_WAITING_LINES_KEPT = 64  # A call that only extracts data is never answered, so such lines pile up.


class Purse:
    """One run's part in its budgets. All the purses of a tree of runs are used under one lock."""

    def __init__(self, budget: Budget | None, outer: "Purse | None", now: int) -> None:
        self._own = Allowance(budget, now) if budget else None
        around = (outer, *outer._around) if outer else ()
        self._around: list[Purse] = [purse for purse in around if not purse._is_closed]
        """The purses of the enclosing runs, the nearest first."""
        self._allowances = [purse._own for purse in (self, *self._around) if purse._own]
        self.counts_cost = any(allowance.budget.cost for allowance in self._allowances)
        self.counts_tokens = self.counts_cost or any(a.budget.tokens for a in self._allowances)
        self.was_cut_short = False
        """A budget has wrapped up this run, or one that is nested in it."""
        self._waiting: dict[Line, None] = {}
        self._latest: Line | None = None
        self._first_round: Trend | None = outer._first_round if outer else None
        """How the latest line began, which is the best guess at how the next one will."""
        self._standby: Spend | None = None
        """Held back for this run's own answer, while its code runs nested agents."""
        self._has_spare_request = True
        self._is_closed: bool = False

    def new_line(self) -> Line:
        return Line(Trend(self._first_round))

    def _hold(self, amount: Spend, times: int = 1) -> None:
        for allowance in self._allowances if any(amount) else ():
            allowance.held = allowance.held.plus(amount, times)

    def _hold_for(self, line: Line, *, is_waiting: bool) -> None:
        expected = line.unstarted_calls * line.has_helpers
        held = line.answer._replace(openings=expected) if is_waiting else NOTHING
        self._hold(held.plus(line.held, -1))
        line.held, line.is_waiting = held, is_waiting
        if not is_waiting:
            self._waiting.pop(line, None)
            return
        self._waiting[line] = None
        if len(self._waiting) > _WAITING_LINES_KEPT:
            self._hold_for(next(iter(self._waiting)), is_waiting=False)

    def _lacking(
        self, line: Line, forecast: Forecast, tool_rounds: int, now: int, share: float = 1
    ) -> tuple[Allowance, BudgetKind] | None:
        """The outermost budget that has no room for so many tool rounds and then an answer."""
        trend = line.trend
        wanted = forecast.answer if tool_rounds else forecast.request
        wanted = wanted.plus(forecast.request, tool_rounds).plus(line.held, -1)
        seconds = trend.slowest_round + tool_rounds * (trend.slowest_round + trend.slowest_tools)
        for allowance in reversed(self._allowances):
            if kind := allowance.lacks(wanted, seconds * _TIME_MARGIN, line.depth, now, share):
                return allowance, kind
        return None

    def _ran_out(self) -> tuple[Allowance, BudgetKind] | None:
        return next(((a, a.ran_out) for a in reversed(self._allowances) if a.ran_out), None)

    def look_ahead(self, line: Line, forecast: Forecast, now: int) -> BudgetKind | None:
        """Give the line its wrap-up if that is due, or else say which budget is running low.

        This binds no other line, as the request may never be sent.
        """
        if line.is_waiting:
            line.trend.slowest_tools = max(line.trend.slowest_tools, (now - line.replied_at) / 1e9)
        ran_out = self._ran_out()
        if not (
            ran_out or self._lacking(line, forecast, _ROUNDS_OF_WARNING, now, _SHARE_AT_WARNING)
        ):
            return None  # This is stricter than each of the tests below, and is the usual case.
        if lacking := ran_out or self._lacking(line, forecast, 1, now):
            line.run_out_of(lacking[1])
            return None
        low = self._lacking(line, forecast, _ROUNDS_OF_WARNING, now)
        low = low or self._lacking(line, forecast, 0, now, _SHARE_AT_WARNING)
        return low[1] if low else None

    def start(self, line: Line, forecast: Forecast) -> bool:
        """Note a request that is about to be judged. True if room was held back for it."""
        is_owed = line.is_waiting or self._standby is not None
        self._hold(self._standby or NOTHING, -1)
        self._standby = None
        if not line.has_started:
            line.has_started = True
            for allowance in self._allowances:
                allowance.opening = forecast.request
            is_owed |= self._start_below_the_others(line)
        return is_owed

    def _start_below_the_others(self, line: Line) -> bool:
        """Make room for the answers of those who wait for a new line. True if one expected it."""
        was_expected = False
        for purse in (self, *self._around):
            if purse._waiting and not line.depth:
                callers = (each for each in purse._waiting if each.unstarted_calls)
                caller = next(callers, None) or next(iter(purse._waiting))
                was_expected = caller.unstarted_calls > 0
                caller.unstarted_calls -= was_expected
                caller.has_helpers, line.depth = True, caller.depth + 1
                purse._hold_for(caller, is_waiting=True)
            elif purse is not self:
                purse._stand_by()
        line.depth += any(purse._standby for purse in self._around)
        return was_expected

    def _stand_by(self) -> None:
        if not (self._waiting or self._standby or self._is_closed or self._ran_out()):
            self._standby = self._latest.answer if self._latest else Spend(guesses=1)
            self._hold(self._standby)

    def admit(
        self, line: Line, forecast: Forecast, size: float, now: int, *, is_owed: bool, loops: bool
    ) -> Ticket:
        """Hold back room for a request. `loops` says that a tool round may come of it.

        Raises `LimitExceeded` if the budget has run out, and nothing has made room for the request.
        """
        overdrawn = self._lacking(line, forecast, 0, now)
        lacking = self._ran_out() or overdrawn
        if loops and line.wrap_up:
            lacking = lacking or self._lacking(line, forecast, 1, now)
        if lacking:
            line.run_out_of(lacking[1])
            self._run_out(*lacking)
        if overdrawn and not is_owed:
            self._take_spare_request(*overdrawn)
        was_waiting, line.answer, self._latest = line.is_waiting, forecast.answer, line
        held = forecast.request.plus(forecast.answer, loops and not line.wrap_up)
        self._hold(held.plus(line.held, -1))
        line.held, line.is_waiting = NOTHING, False
        self._waiting.pop(line, None)
        return Ticket(line, size, held, now, was_waiting)

    def _run_out(self, allowance: Allowance, kind: BudgetKind) -> None:
        allowance.ran_out = allowance.ran_out or kind
        for purse in (self, *self._around):
            purse.was_cut_short |= allowance in purse._allowances

    def _take_spare_request(self, allowance: Allowance, kind: BudgetKind) -> None:
        if not (self._has_spare_request and allowance.spare_requests):
            raise LimitExceeded(f"the budget for {kind} is spent", "budget")
        self._has_spare_request = False
        allowance.spare_requests -= 1

    def expect_results(self, line: Line, calls: int, at: int) -> None:
        """The line's latest reply has asked for this many calls so far."""
        line.unstarted_calls, line.replied_at = 0 if line.wrap_up else calls, at
        self._hold_for(line, is_waiting=not self._is_closed)

    def release(self, ticket: Ticket, *, failed: bool) -> None:
        """A request has ended. A line whose request failed may try again."""
        self._hold(ticket.held, -1)
        if failed and ticket.was_waiting and not (ticket.line.wrap_up or self._is_closed):
            self._hold_for(ticket.line, is_waiting=True)

    def charge(
        self, usage: Usage, cost: float | None, price: Price | None, *, rounds: int
    ) -> Spend:
        """Take a call's usage out of every budget. An unknown cost is taken at a high price."""
        if cost is None:
            cost = token_cost(price or HIGH_PRICE, usage) or 0
            if price is None and self.counts_cost:
                warn_once(_NO_PRICE)
        spend = Spend(cost, (usage.input_tokens or 0) + (usage.output_tokens or 0), rounds)
        for allowance in self._allowances:
            allowance.spent = allowance.spent.plus(spend)
        return spend

    def learn(
        self, ticket: Ticket, usage: Usage, spend: Spend, price: Price | None, at: int
    ) -> None:
        line, seconds = ticket.line, (at - ticket.sent_at) / 1e9
        is_first = not line.trend.has_rounds
        line.trend.learn(usage, ticket.size, spend.cost, price or HIGH_PRICE, seconds)
        for allowance in self._allowances:
            allowance.slowest_round = max(allowance.slowest_round, seconds)
            allowance.opening = spend if is_first else allowance.opening
        if is_first:
            first_round = copy.copy(line.trend)
            for purse in (self, *self._around):
                purse._first_round = first_round

    def foresee_answer(self, line: Line, answer: Spend) -> None:
        line.answer = answer
        self._hold_for(line, is_waiting=line.is_waiting)

    def _capping(self, tool: str) -> Sequence[Allowance]:
        return [allowance for allowance in self._allowances if tool in allowance.calls_left]

    def take_call(self, tool: str) -> int | None:
        """Count a call. Gives how many are left: -1 if this one is too many, None with no cap."""
        capping = self._capping(tool)
        left = min((allowance.calls_left[tool] for allowance in capping), default=None)
        for allowance in capping if left else ():
            allowance.calls_left[tool] -= 1
        return None if left is None else left - 1

    def note_refusable(self, tool: str) -> None:
        for allowance in self._capping(tool):
            allowance.refusable_tools.add(tool)

    def tools_to_withdraw(self) -> Iterable[str]:
        """The tools that have no calls left, and that we could not keep from running."""
        for allowance in self._allowances:
            spent = (tool for tool, left in allowance.calls_left.items() if not left)
            yield from (tool for tool in spent if tool not in allowance.refusable_tools)

    def close(self) -> None:
        for line in list(self._waiting):
            self._hold_for(line, is_waiting=False)
        self._hold(self._standby or NOTHING, -1)
        self._standby, self._around, self._is_closed = None, [], True


_NO_PRICE = (
    f"roundtrace has no price for a model, so a budget counts it at ${HIGH_PRICE.input:g} for a "
    f"million input tokens and ${HIGH_PRICE.output:g} for output. set_prices() gives the real ones."
)
