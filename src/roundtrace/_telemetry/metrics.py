"""The instruments.

An SDK point costs a hundred times a dict update, so counters are totals of our own that the
SDK reads when it collects. Histograms have no such form, and go to the SDK point by point.
"""

import os
import threading
from collections.abc import Iterable, Mapping
from functools import partial

from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, Meter, Observation

from .._records import GuardEvent, Reply, Request
from . import names
from .names import Metric

Labels = tuple[tuple[str, str | int | bool], ...]

MAX_SERIES = 1999
"""For each counter; with the overflow series, the SDK's own default limit."""

_OVERFLOW: Labels = (("otel.metric.overflow", True),)
_UNKNOWN_MODALITY = ((names.MODALITY, "unknown"),)
# Holds no span, so the SDK spends no time on an exemplar. An empty one would be replaced.
_NO_EXEMPLAR = Context({"roundtrace.no_exemplar": True})

# Re-entrant, because the garbage collector can end a dropped stream's round at any point.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock  # noqa: PLW0603
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def _observe(totals: dict[Labels, float], _: CallbackOptions) -> Iterable[Observation]:
    return [
        Observation(total, dict(labels), _NO_EXEMPLAR) for labels, total in totals.copy().items()
    ]


def _with_error(labels: Mapping[str, str | int], error_type: str | None) -> Mapping[str, str | int]:
    return {**labels, names.ERROR_TYPE: error_type} if error_type else labels


class Instruments:
    def __init__(self, meter: Meter) -> None:
        self._totals: dict[str, dict[Labels, float]] = {}
        self._histograms = {}
        for name, unit, description, buckets in names.METRICS:
            if buckets:
                self._histograms[name] = meter.create_histogram(
                    name, unit, description, explicit_bucket_boundaries_advisory=buckets
                )
            else:
                totals = self._totals[name] = {}
                meter.create_observable_counter(
                    name, [partial(_observe, totals)], unit, description
                )

    def _add(self, counter: Metric, labels: Labels, amount: float = 1) -> None:
        totals = self._totals[counter.name]
        with _lock:
            if labels not in totals:
                if len(totals) >= MAX_SERIES:
                    labels = _OVERFLOW
                totals.setdefault(labels, 0)
            totals[labels] += amount

    def _record(
        self,
        histogram: Metric,
        value: float,
        labels: Mapping[str, str | int],
        context: Context = _NO_EXEMPLAR,
    ) -> None:
        self._histograms[histogram.name].record(value, labels, context)

    def round_ended(
        self,
        agent: str,
        request: Request,
        reply: Reply,
        *,
        outcome: str,
        error_type: str | None,
        cost: float | None,
        seconds: float,
        first_chunk_seconds: float | None,
        context: Context,
    ) -> None:
        base = inference_labels(request)
        by_agent: Labels = (*base.items(), (names.AGENT, agent))
        if reply.model:
            base[names.RESPONSE_MODEL] = reply.model
        by_model: Labels = (*base.items(), (names.AGENT, agent))

        by_outcome = (*by_agent, (names.ROUND_OUTCOME, outcome))
        if reply.refusal:
            by_outcome += ((names.ROUND_REFUSAL_REASON, reply.refusal),)
        self._add(names.ROUNDS, by_outcome)
        if reply.usage.known:
            self._count_tokens(reply, by_model)
        else:
            self._add(names.UNKNOWN_USAGE_ROUNDS, by_outcome)
        if cost is not None:
            self._add(names.COST, by_model, cost)

        # Latency by agent is what a dashboard needs, though the conventions do not list it.
        base[names.AGENT] = agent
        labels = _with_error(base, error_type)
        self._record(names.ROUND_SECONDS, seconds, labels, context)
        self._record(names.ROUND_INPUT, reply.usage.input_tokens or 0, labels)
        self._record(names.ROUND_OUTPUT, reply.usage.output_tokens or 0, labels)
        if first_chunk_seconds is not None:
            self._record(names.FIRST_CHUNK_SECONDS, first_chunk_seconds, base, context)

    def _count_tokens(self, reply: Reply, labels: Labels) -> None:
        usage = reply.usage
        unassigned = labels + _UNKNOWN_MODALITY
        for counter, total in (
            (names.INPUT_TOTAL, usage.input_tokens),
            (names.OUTPUT_TOTAL, usage.output_tokens),
            (names.CACHE_READ_TOTAL, usage.cache_read_tokens),
            (names.CACHE_WRITE_TOTAL, usage.cache_write_tokens),
        ):
            rest = total or 0
            if rest and reply.usage_details:
                for detail, amount in reply.usage_details.items():
                    part = names.MODALITY_PARTS.get(detail)
                    if part and part[0] is counter and amount <= rest:
                        self._add(counter, (*labels, (names.MODALITY, part[1])), amount)
                        rest -= amount
            if rest:
                self._add(counter, unassigned, rest)
        if usage.reasoning_tokens:
            self._add(names.REASONING_TOTAL, labels, usage.reasoning_tokens)

    def tool_ended(
        self,
        agent: str,
        tool: str,
        *,
        outcome: str,
        inferred: bool,
        error_type: str | None,
        seconds: float,
        context: Context,
    ) -> None:
        labels: dict[str, str | int] = {names.AGENT: agent, names.TOOL_NAME: tool}
        self._add(names.TOOL_CALLS, (*labels.items(), (names.TOOL_OUTCOME, outcome)))
        if outcome != "refused":
            labels[names.TOOL_TYPE] = "function"
            # An inferred duration is only an upper bound, so it can be told apart.
            timed = {**labels, names.TOOL_INFERRED: True} if inferred else labels
            self._record(names.TOOL_SECONDS, seconds, _with_error(timed, error_type), context)

    def guard_decided(self, agent: str, event: GuardEvent) -> None:
        labels: Labels = (
            (names.AGENT, agent),
            (names.GUARD_EVENT, event.name),
            (names.GUARD_APPLIED, event.applied),
            *(
                (names.GUARD_PREFIX + key, value)
                for key, value in event.details.items()
                if isinstance(value, str)  # the counts among the details are unbounded
            ),
        )
        if event.tool_label:
            labels += ((names.TOOL_NAME, event.tool_label),)
        self._add(names.GUARD_EVENTS, labels)

    def run_ended(
        self,
        agent: str,
        *,
        outcome: str,
        error_type: str | None,
        seconds: float,
        rounds: int,
        tool_calls: int,
        context: Context,
    ) -> None:
        self._add(names.RUNS, ((names.AGENT, agent), (names.RUN_OUTCOME, outcome)))
        labels = {names.OPERATION: "invoke_agent", names.AGENT: agent}
        self._record(names.RUN_SECONDS, seconds, _with_error(labels, error_type), context)
        self._record(names.ROUNDS_PER_RUN, rounds, labels, context)
        self._record(names.TOOL_CALLS_PER_RUN, tool_calls, labels)


def inference_labels(request: Request) -> dict[str, str | int]:
    """What identifies a kind of round, on its span and on its metrics."""
    endpoint = request.endpoint
    labels: dict[str, str | int] = {
        names.OPERATION: request.operation,
        names.PROVIDER: endpoint.provider,
    }
    if request.model:
        labels[names.REQUEST_MODEL] = request.model
    if endpoint.host:
        labels[names.SERVER_ADDRESS] = endpoint.host
    if endpoint.port:
        labels[names.SERVER_PORT] = endpoint.port
    return labels
