"""What a run's rounds add up to."""

import json
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from roundtrace._base.records import UNKNOWN_USAGE, ToolCost, Usage, known_sum, total_usage
from roundtrace._pricing.costs import cost_of
from roundtrace._telemetry import names
from roundtrace._telemetry.metrics import RoundFigures

from .round import Round, is_whole

_USAGES_KEPT = 64  # Adding many at once is cheaper than adding each as it comes.
_TOOLS_ON_THE_SPAN = 20


class Sums:
    """The usage and the cost of some calls that have ended."""

    def __init__(self) -> None:
        self.usages: list[Usage] = []
        self.cost: float | None = None
        self.holes = 0
        """How many of the calls may have cost more than is known."""
        self.has_unread_calls = False
        self.by_tool: dict[str, tuple[float, float | None]] = {}

    def usage(self) -> Usage:
        if len(self.usages) > 1:
            self.usages = [total_usage(self.usages)]
        return self.usages[0] if self.usages else UNKNOWN_USAGE

    def add(self, figures: RoundFigures) -> None:
        self.usages.append(figures.usage)
        if len(self.usages) > _USAGES_KEPT:
            self.usage()
        if figures.cost is not None:
            self.cost = (self.cost or 0) + figures.cost
        self.holes += not figures.cost_is_complete
        for tool, tokens, cost in figures.by_tool:
            so_far, cost_so_far = self.by_tool.get(tool, (0, None))
            self.by_tool[tool] = (
                so_far + tokens,
                cost_so_far if cost is None else cost + (cost_so_far or 0),
            )


def usage_of(parts: Sequence[Sums], open_rounds: Iterable[Round]) -> Usage:
    running = [round_.peek_at_usage().usage for round_ in open_rounds]
    return total_usage([*(part.usage() for part in parts), *running])


def cost_so_far(parts: Sequence[Sums], open_rounds: Iterable[Round]) -> float | None:
    running = (cost_of(r.request, r.peek_at_usage()).dollars for r in open_rounds)
    return known_sum([*(part.cost for part in parts), *running])


def is_complete(parts: Sequence[Sums], open_rounds: Iterable[Round]) -> bool:
    replies = ((round_.request, round_.peek()) for round_ in open_rounds)
    return not any(part.holes or part.has_unread_calls for part in parts) and all(
        is_whole(cost_of(request, reply), reply) for request, reply in replies
    )


def cost_by_tool(parts: Sequence[Sums], _: Iterable[Round] = ()) -> dict[str, ToolCost]:
    """The tool with the most tokens comes first."""
    found = {}
    for tool in {tool for part in parts for tool in part.by_tool}:
        tokens, costs = zip(*(p.by_tool[tool] for p in parts if tool in p.by_tool), strict=True)
        found[tool] = ToolCost(round(sum(tokens)), known_sum(costs))
    return dict(sorted(found.items(), key=lambda item: (-item[1].input_tokens, item[0])))


def _as_json(by_tool: dict[str, ToolCost], longest: int | None) -> str | None:
    """As many of the dearest tools as fit, since the SDK's own cut would leave broken JSON."""
    shown = {
        tool: {"input_tokens": tokens, "cost_usd": cost and round(cost, 8)}
        for tool, (tokens, cost) in islice(by_tool.items(), _TOOLS_ON_THE_SPAN)
    }
    while shown:
        if len(text := json.dumps(shown)) <= (longest or len(text)):
            return text
        shown.popitem()
    return None


class Totals:
    """A run's sums over ended calls. Whoever reads them adds the calls that are still open."""

    def __init__(self) -> None:
        self.rounds = 0
        """How many have started."""
        self.own, self.nested = Sums(), Sums()
        self._last_usage = UNKNOWN_USAGE
        self._last_index = -1
        self._model_refusals = 0

    def add(self, index: int, figures: RoundFigures) -> None:
        self.own.add(figures)
        if index > self._last_index:
            self._last_index, self._last_usage = index, figures.usage
        if figures.refusal:
            self._model_refusals += 1

    def last_round_usage(self, open_rounds: Iterable[Round]) -> Usage:
        latest = max(open_rounds, key=lambda round_: round_.index, default=None)
        return (
            latest.peek_at_usage().usage
            if latest and latest.index > self._last_index
            else self._last_usage
        )

    def attributes(self, longest: int | None, *, has_open_runs: bool) -> dict[str, Any]:
        parts = self.own, self.nested
        own = self.own.usage()
        total = own + self.nested.usage() if self.nested.usages else own
        totals = {
            names.RUN_ROUNDS: self.rounds,
            names.RUN_INPUT_TOKENS: own.input_tokens,
            names.RUN_OUTPUT_TOKENS: own.output_tokens,
            names.RUN_COST: self.own.cost,
            names.RUN_UNPRICED_ROUNDS: self.own.holes or None,
            names.RUN_TOTAL_INPUT_TOKENS: total.input_tokens,
            names.RUN_TOTAL_OUTPUT_TOKENS: total.output_tokens,
            names.RUN_TOTAL_COST: cost_so_far(parts, ()),
            names.RUN_COST_IS_COMPLETE: not has_open_runs and is_complete(parts, ()),
            names.RUN_COST_BY_TOOL: _as_json(cost_by_tool(parts), longest),
            names.RUN_MODEL_REFUSALS: self._model_refusals,
        }
        return {name: value for name, value in totals.items() if value is not None}
