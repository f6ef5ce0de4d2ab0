"""What a run's rounds add up to."""

from collections.abc import Iterable
from typing import Any

from roundtrace._base.records import UNKNOWN_USAGE, Usage, total_usage
from roundtrace._pricing import cost_of
from roundtrace._telemetry import names
from roundtrace._telemetry.metrics import RoundFigures

from .round import Round

_USAGES_KEPT = 64  # Adding many at once is cheaper than adding each as it comes.


class Totals:
    """The sums over ended rounds. The readers add the open rounds, as far as those have come."""

    def __init__(self) -> None:
        self.rounds = 0
        """How many have started."""
        self._usages: list[Usage] = []
        self._last_usage = UNKNOWN_USAGE
        self._last_index = -1
        self._cost: float | None = None
        self._unpriced_rounds = 0
        self._model_refusals = 0

    def add(self, index: int, figures: RoundFigures, *, was_rejected: bool) -> None:
        """A request that the provider rejected costs nothing, so its price is not missing."""
        self._usages.append(figures.usage)
        if len(self._usages) > _USAGES_KEPT:
            self._usages = [total_usage(self._usages)]
        if index > self._last_index:
            self._last_index, self._last_usage = index, figures.usage
        if figures.cost is not None:
            self._cost = (self._cost or 0) + figures.cost
        elif not was_rejected:
            self._unpriced_rounds += 1
        if figures.refusal:
            self._model_refusals += 1

    def usage(self, open_rounds: Iterable[Round]) -> Usage:
        return total_usage([*self._usages, *(round_.peek().usage for round_ in open_rounds)])

    def last_round_usage(self, open_rounds: Iterable[Round]) -> Usage:
        latest = max(open_rounds, key=lambda round_: round_.index, default=None)
        return (
            latest.peek().usage if latest and latest.index > self._last_index else self._last_usage
        )

    def cost(self, open_rounds: Iterable[Round]) -> float | None:
        costs = [self._cost, *(cost_of(round_.request, round_.peek()) for round_ in open_rounds)]
        known = [cost for cost in costs if cost is not None]
        return sum(known) if known else None

    def attributes(self) -> dict[str, Any]:
        usage = total_usage(self._usages)
        totals = {
            names.RUN_ROUNDS: self.rounds,
            names.RUN_INPUT_TOKENS: usage.input_tokens,
            names.RUN_OUTPUT_TOKENS: usage.output_tokens,
            names.RUN_COST: self._cost,
            names.RUN_UNPRICED_ROUNDS: self._unpriced_rounds or None,
            names.RUN_MODEL_REFUSALS: self._model_refusals,
        }
        return {name: value for name, value in totals.items() if value is not None}
