"""What is left of one budget. The run that has the budget shares this with its nested runs."""

import math
from collections import Counter

from roundtrace._base.budget import Budget, BudgetKind

from .forecast import NOTHING, Spend

WARNING = (
    "[Runtime notice] The budget for this task is running low. "
    "Use your next tool calls for what matters most, then answer."
)
SPARE_REQUESTS = 4
"""How many requests that nothing had made room for may still go out once the budget is spent."""

_MOST_FOR_GUESSES = 0.25
_SUMMED_KINDS: tuple[BudgetKind, ...] = ("cost", "tokens", "rounds")


def cap_notice(tool: str) -> str:
    return f'[Runtime notice] You have used all your calls of "{tool}". Do not call it again.'


def cap_refusal(tool: str) -> str:
    return f'Not run: this task has used all its calls of "{tool}". Go on without it.'


class Allowance:
    """One budget, what has been spent of it, and what is held back for requests to come."""

    def __init__(self, budget: Budget, started_at: int) -> None:
        self.budget = budget
        self.spent = self.held = NOTHING
        self.opening = Spend(rounds=1)
        """The latest first request of a conversation, which stands for those that are to come."""
        self.slowest_round = 0.0
        self.ran_out: BudgetKind | None = None
        """Set for good once a wrap-up has begun."""
        self.spare_requests = SPARE_REQUESTS
        self.calls_left = Counter(budget.tool_calls or {})
        self.refusable_tools: set[str] = set()
        """The capped tools that have shown themselves to be decorated."""
        self._started_at = started_at
        self._limits = [
            (Spend._fields.index(kind), kind, limit)
            for kind in _SUMMED_KINDS
            if (limit := getattr(budget, kind))
        ]

    def lacks(
        self, wanted: Spend, seconds: float, depth: int, now: int, share: float = 1
    ) -> BudgetKind | None:
        """What there is too little of for `wanted`, within this share of the budget.

        `depth` is how many conversations wait for this one, and will then answer one by one.
        """
        held = self.held
        for field, kind, limit in self._limits:
            needed = self.spent[field] + held[field] + wanted[field]
            if (held.openings or held.guesses) and (each := self.opening[field]):
                guesses = min(held.guesses, limit * _MOST_FOR_GUESSES // each)
                needed += (held.openings + guesses) * each
            if needed > limit * share and not math.isclose(needed, limit * share):
                return kind
        if limit := self.budget.seconds:
            waiting = min(depth, held.rounds + held.openings + held.guesses)
            elapsed = (now - self._started_at) / 1e9
            if elapsed + seconds + waiting * self.slowest_round > limit * share:
                return "seconds"
        return None
