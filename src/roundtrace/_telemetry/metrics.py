"""The instruments.

Recording a point with the SDK costs a hundred times as much as an addition. So each counter is a
total of our own, which the SDK reads when it collects. Histogram measurements are queued and
recorded in batches of up to 32, which takes a third of the CPU of recording each at once.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, Meter, Observation

from roundtrace._base.records import (
    Details,
    Endpoint,
    GuardEvent,
    RefusalReason,
    RoundOutcome,
    Usage,
)
from roundtrace._base.safety import LOCKING_MODULES, report_fault, warn_once

from . import names
from .names import Metric
from .open_runs import OpenRuns

Labels = dict[str, str | int]
Pairs = tuple[tuple[str, str | int], ...]
Totals = dict[Pairs, list[float]]
"""Each total is in a list of one, so that a series can keep it and add to it in place."""
Owner = tuple[str, Pairs]
"""Whose work is counted: the agent's name, and the labels that the user gave its run."""

MAX_SERIES = 1999
"""The most for one counter. With the overflow series, that is the SDK's own default limit."""
MAX_SERIES_WITH_LABELS = 1000
"""Series with the user's labels may fill a counter this far. The rest is kept for the alerts."""

NO_EXEMPLAR = Context({"roundtrace.no_exemplar": True})
"""A context with no span, which saves the SDK an exemplar. The SDK would replace an empty one."""

_MOST_WAITING = 32
_OVERFLOW: Pairs = (("otel.metric.overflow", True),)
_LABELS_DROPPED: Pairs = ((names.LABELS_DROPPED, True),)
_TOO_MANY_LABELS = (
    f"roundtrace's counters have {MAX_SERIES_WITH_LABELS} series, so new ones go without their "
    "labels. Give values of which there are many, such as a user's id, as attributes instead."
)
_UNKNOWN_MODALITY: Pairs = ((names.MODALITY, "unknown"),)

# Re-entrant, because a signal handler or a finalizer can end a round at any point.
_lock = threading.RLock()
LOCKING_MODULES.append(__name__)


def _renew_lock() -> None:
    global _lock  # noqa: PLW0603
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@lru_cache(maxsize=256)
def inference_labels(operation: str, endpoint: Endpoint, model: str | None) -> Labels:
    """What identifies a kind of round. The result is cached, so callers must not change it."""
    labels = {
        names.OPERATION: operation,
        names.PROVIDER: endpoint.provider,
        names.REQUEST_MODEL: model,
        names.SERVER_ADDRESS: endpoint.host,
        names.SERVER_PORT: endpoint.port,
    }
    return {name: value for name, value in labels.items() if value}


@dataclass(slots=True)
class RoundFigures:
    """What is counted of a round that has ended. It holds no content, as it waits in a queue."""

    series: tuple[Owner, str, Endpoint, str | None, str | None]
    """The owner, the operation, the endpoint, the request's model and the response's model."""
    outcome: RoundOutcome
    refusal: RefusalReason | None
    error_type: str | None
    usage: Usage
    usage_details: Details
    cost: float | None
    cost_is_complete: bool
    seconds: float
    first_chunk_seconds: float | None
    declined_in_text: bool = False
    by_tool: Sequence[tuple[str, float, float | None]] = ()
    """For each tool whose results are in the input: its label, their tokens and their cost."""


class _Series:
    """One set of labels, with its totals in each counter. Callers hold the lock."""

    def __init__(self, counters: dict[Metric, Totals], labels: Labels, users: Pairs) -> None:
        self.labels, self._users = labels, users
        self.labels_without_agent = {k: v for k, v in labels.items() if k != names.AGENT}
        self._counters = counters
        self._found: dict[tuple[Metric, Pairs], list[float]] = {}

    def add(self, counter: Metric, amount: float, extra: Pairs = ()) -> None:
        total = self._found.get((counter, extra))
        if total is None:
            totals, pairs = self._counters[counter], (*self.labels.items(), *extra)
            if (*pairs, *self._users) in totals or len(totals) < MAX_SERIES_WITH_LABELS:
                pairs += self._users
            elif self._users:
                pairs += _LABELS_DROPPED
                warn_once(_TOO_MANY_LABELS)
            if pairs not in totals and len(totals) >= MAX_SERIES:
                pairs = _OVERFLOW
            total = self._found[counter, extra] = totals.setdefault(pairs, [0])
        total[0] += amount


class Instruments:
    """All our instruments on one meter."""

    def __init__(self, meter: Meter) -> None:
        self._counters: dict[Metric, Totals] = {}
        self._record: dict[Metric, Callable[[float, Labels, Context], None]] = {}
        self._waiting: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        for metric in names.METRICS:
            name, unit, description = metric.name, metric.unit, metric.description
            if metric.buckets:
                self._record[metric] = meter.create_histogram(
                    name, unit, description, explicit_bucket_boundaries_advisory=metric.buckets
                ).record
            elif not metric.is_gauge:
                totals = self._counters[metric] = {}
                meter.create_observable_counter(
                    name, [partial(self._observe, totals)], unit, description
                )
        self.open_runs = OpenRuns(meter)
        self._round_series = lru_cache(1024)(self._new_round_series)
        self._agent_series = lru_cache(1024)(self._new_agent_series)

    def _observe(self, totals: Totals, _: CallbackOptions) -> Iterable[Observation]:
        self._catch_up()
        return [
            Observation(total, dict(pairs), NO_EXEMPLAR)
            for pairs, (total,) in totals.copy().items()
        ]

    def later[*Figures](self, count: Callable[[*Figures], None], *figures: *Figures) -> None:
        """Have one of the methods below called with these figures, before the next export."""
        self._waiting.append((count, figures))
        if len(self._waiting) >= _MOST_WAITING:
            self._catch_up()

    def _catch_up(self) -> None:
        while True:
            try:
                count, figures = self._waiting.popleft()
            except IndexError:
                return
            try:
                count(*figures)
            except Exception as fault:
                report_fault("recording metrics", fault)

    def _new_round_series(
        self,
        owner: Owner,
        operation: str,
        endpoint: Endpoint,
        model: str | None,
        answered_by: str | None,
    ) -> _Series:
        labels = {**inference_labels(operation, endpoint, model), names.AGENT: owner[0]}
        labels |= {names.RESPONSE_MODEL: answered_by} if answered_by else {}
        return _Series(self._counters, labels, owner[1])

    def _new_agent_series(self, owner: Owner, tool: str | None) -> _Series:
        labels: Labels = {names.AGENT: owner[0], **({names.TOOL_NAME: tool} if tool else {})}
        return _Series(self._counters, labels, owner[1])

    def round_ended(self, figures: RoundFigures, context: Context) -> None:
        series, usage = self._round_series(*figures.series), figures.usage
        ending: Pairs = ((names.ROUND_OUTCOME, figures.outcome),)
        if figures.refusal:
            ending += ((names.ROUND_REFUSAL_REASON, figures.refusal),)
        with _lock:
            series.add(names.ROUNDS, 1, ending)
            if usage.known:
                _count_tokens(series, usage, figures.usage_details)
            else:
                series.add(names.UNKNOWN_USAGE_ROUNDS, 1, ending)
            if figures.declined_in_text:
                series.add(names.DECLINES, 1)
            if figures.cost is not None:
                series.add(names.COST, figures.cost)
            for tool, tokens, cost in figures.by_tool:
                of_tool = self._agent_series(figures.series[0], tool)
                of_tool.add(names.TOOL_INPUT_ESTIMATE, tokens)
                if cost is not None:
                    of_tool.add(names.TOOL_COST_ESTIMATE, cost)

        # The conventions do not list the agent here, but a dashboard needs latency by agent.
        timed, sized, record = series.labels, series.labels_without_agent, self._record
        if figures.first_chunk_seconds is not None:
            record[names.FIRST_CHUNK_SECONDS](figures.first_chunk_seconds, timed, context)
        if figures.error_type:
            failure = {names.ERROR_TYPE: figures.error_type}
            timed, sized = timed | failure, sized | failure
        record[names.ROUND_SECONDS](figures.seconds, timed, context)
        record[names.ROUND_INPUT](usage.input_tokens or 0, sized, NO_EXEMPLAR)
        record[names.ROUND_OUTPUT](usage.output_tokens or 0, sized, NO_EXEMPLAR)

    def other_call_ended(self, figures: RoundFigures, context: Context) -> None:
        """For a call that is paid for but is no round, which must stay out of every rate."""
        series = self._round_series(*figures.series)
        with _lock:
            _count_tokens(series, figures.usage, figures.usage_details)
            if figures.cost is not None:
                series.add(names.COST, figures.cost)

    def tool_ended(
        self,
        owner: Owner,
        tool: str,
        outcome: str,
        inferred: bool,
        error_type: str | None,
        seconds: float,
        context: Context,
    ) -> None:
        series = self._agent_series(owner, tool)
        with _lock:
            series.add(names.TOOL_CALLS, 1, ((names.TOOL_OUTCOME, outcome),))
        if outcome == "refused":
            return
        labels = {**series.labels, names.TOOL_TYPE: "function"}
        if inferred:  # The duration is only an upper bound, which a query may want to leave out.
            labels[names.TOOL_INFERRED] = True
        if error_type:
            labels[names.ERROR_TYPE] = error_type
        self._record[names.TOOL_SECONDS](seconds, labels, context)

    def guard_decided(self, owner: Owner, event: GuardEvent) -> None:
        # The numbers among the details have no bound, so they cannot be labels.
        details = (
            (names.GUARD_PREFIX + k, v) for k, v in event.details.items() if isinstance(v, str)
        )
        extra = ((names.GUARD_EVENT, event.name), (names.GUARD_APPLIED, event.applied), *details)
        with _lock:
            self._agent_series(owner, event.tool_label).add(names.GUARD_EVENTS, 1, extra)

    def run_ended(
        self,
        owner: Owner,
        *,
        outcome: str,
        error_type: str | None,
        seconds: float,
        rounds: int,
        tool_calls: int,
        context: Context,
    ) -> None:
        self._catch_up()
        with _lock:
            self._agent_series(owner, None).add(names.RUNS, 1, ((names.RUN_OUTCOME, outcome),))
        labels: Labels = {names.OPERATION: "invoke_agent", names.AGENT: owner[0]}
        self._record[names.ROUNDS_PER_RUN](rounds, labels, context)
        self._record[names.TOOL_CALLS_PER_RUN](tool_calls, labels, NO_EXEMPLAR)
        timed = labels | {names.ERROR_TYPE: error_type} if error_type else labels
        self._record[names.RUN_SECONDS](seconds, timed, context)


def _count_tokens(series: _Series, usage: Usage, details: Details) -> None:
    for counter, rest in (
        (names.INPUT_TOTAL, usage.input_tokens),
        (names.OUTPUT_TOTAL, usage.output_tokens),
        (names.CACHE_READ_TOTAL, usage.cache_read_tokens),
        (names.CACHE_WRITE_TOTAL, usage.cache_write_tokens),
    ):
        if rest and details:
            for detail, amount in details.items():
                part = names.MODALITY_PARTS.get(detail)
                if part and part[0] is counter and amount <= rest:
                    series.add(counter, amount, ((names.MODALITY, part[1]),))
                    rest -= amount  # noqa: PLW2901
        if rest:
            series.add(counter, rest, _UNKNOWN_MODALITY)
    if usage.reasoning_tokens:
        series.add(names.REASONING_TOTAL, usage.reasoning_tokens)
