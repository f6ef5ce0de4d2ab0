"""`Budget`, as users give it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, get_args

from .checks import require, require_count, require_text

BudgetKind = Literal["cost", "tokens", "seconds", "rounds"]
BUDGET_KINDS: tuple[BudgetKind, ...] = get_args(BudgetKind)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What a run may use, together with all the runs that are nested in it.

    The model is warned when the budget runs low. When one more tool round and an answer would no
    longer fit, tools are forbidden so that it answers, and the run's outcome is `budget`. A request
    in flight is never cut. Every field is optional, and of nested budgets the tightest binds.

    Args:
        cost: US dollars.
        tokens: Input and output tokens together, cached ones included.
        seconds: The time from the start of the run.
        rounds: Model calls of any kind, so this also bounds an agent that calls tools in prose.
        tool_calls: The most calls of single tools, by name. The other tools go on working.

    Raises:
        ValueError: If a field is invalid. The message names the field.

    Example:
        >>> @roundtrace.agent(budget=roundtrace.Budget(cost=0.50, tool_calls={"search": 3}))
        ... def support(ticket): ...
    """

    cost: float | None = None
    tokens: int | None = None
    seconds: float | None = None
    rounds: int | None = None
    tool_calls: Mapping[str, int] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        for name in "cost", "seconds":
            if (amount := getattr(self, name)) is not None:
                is_number = isinstance(amount, int | float | Decimal) and type(amount) is not bool
                require(
                    is_number and 0 < float(amount) < math.inf, name, "a number above 0", amount
                )
                object.__setattr__(self, name, float(amount))
        for name in "tokens", "rounds":
            if (count := getattr(self, name)) is not None:
                is_whole = type(count) is float and count.is_integer()  # Such as 2e5.
                object.__setattr__(self, name, int(count) if is_whole else count)
                require_count(name, getattr(self, name), 1)
        if (caps := self.tool_calls) is not None:
            require(isinstance(caps, Mapping), "tool_calls", "such as {'search': 3}", caps)
            for tool, most in caps.items():
                require_text("a key of tool_calls", tool)
                require_count(f"tool_calls[{tool!r}]", most, 0)
            object.__setattr__(self, "tool_calls", dict(caps))


def tightest(first: Budget, second: Budget) -> Budget:
    limits = {
        kind: min(filter(None, (getattr(first, kind), getattr(second, kind))), default=None)
        for kind in BUDGET_KINDS
    }
    caps = dict(first.tool_calls or {})
    for tool, most in (second.tool_calls or {}).items():
        caps[tool] = min(most, caps.get(tool, most))
    return Budget(**limits, tool_calls=caps or None)
