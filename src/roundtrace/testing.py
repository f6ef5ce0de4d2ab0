"""Assert on what roundtrace records: enter `capture()`, run the agent, read plain data."""

import difflib
import gc
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import HistogramDataPoint, InMemoryMetricReader
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Sampler
from opentelemetry.trace import StatusCode

from ._export.router import router
from ._runtime.run import live_runs
from ._telemetry import names
from ._telemetry.backend import Backend, backend_on

__all__ = ["Captured", "Event", "Point", "Span", "capture"]

_OUR_NAMES = {
    *(name for name in vars(names).values() if isinstance(name, str)),
    *(names.GUARD_PREFIX + detail for detail in ("kind", "level", "reason")),
}


@dataclass(frozen=True)
class Event:
    """A span event, such as a guard's decision."""

    name: str
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Span:
    """A finished span. Its content attributes are parsed from their JSON text."""

    name: str
    attributes: dict[str, Any]
    events: list[Event]
    failed: bool
    trace_id: int
    span_id: int
    parent_id: int | None
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class Point:
    """One series of a metric. For a histogram, `value` is the sum and `count` the number."""

    attributes: dict[str, Any]
    value: float
    count: int | None = None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _span(span: ReadableSpan) -> Span:
    context = span.context
    attributes = _plain(span.attributes or {})
    if span.instrumentation_scope and span.instrumentation_scope.name == names.SCOPE:
        content = attributes.keys() & names.CONTENT
        attributes |= {name: json.loads(attributes[name]) for name in content}
    return Span(
        span.name,
        attributes,
        [Event(event.name, _plain(event.attributes or {})) for event in span.events],
        span.status.status_code is StatusCode.ERROR,
        context.trace_id if context else 0,
        context.span_id if context else 0,
        span.parent.span_id if span.parent else None,
        span.start_time or 0,
        span.end_time or 0,
    )


def _require_known(kind: str, name: str, known: set[str]) -> None:
    if name not in known:
        closest = difflib.get_close_matches(name, known, 1)
        hint = f"; did you mean {closest[0]!r}?" if closest else ""
        raise ValueError(f"there is no {kind} {name!r}{hint}")


class Captured:
    """What has been recorded so far. Spans are the finished ones, in the order they started."""

    def __init__(self, sampler: Sampler) -> None:
        self._exporter = InMemorySpanExporter()
        self._reader = InMemoryMetricReader()
        self.tracer_provider = TracerProvider(sampler, shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.meter_provider = MeterProvider([self._reader], shutdown_on_exit=False)

    @property
    def spans(self) -> list[Span]:
        return sorted(map(_span, self._exporter.get_finished_spans()), key=lambda s: s.start_ns)

    def _with(self, attribute: str) -> list[Span]:
        return [span for span in self.spans if attribute in span.attributes]

    @property
    def runs(self) -> list[Span]:
        return self._with(names.RUN_OUTCOME)

    @property
    def rounds(self) -> list[Span]:
        return self._with(names.ROUND_INDEX)

    @property
    def tools(self) -> list[Span]:
        return self._with(names.TOOL_OUTCOME)

    @property
    def events(self) -> list[Event]:
        """The guard events of all spans."""
        events = (event for span in self.spans for event in span.events)
        return [event for event in events if event.name.startswith(names.EVENT_PREFIX)]

    @property
    def metrics(self) -> dict[str, list[Point]]:
        data = self._reader.get_metrics_data()
        return {
            metric.name: [
                Point(dict(point.attributes or {}), point.sum, point.count)
                if isinstance(point, HistogramDataPoint)
                else Point(dict(point.attributes or {}), getattr(point, "value", 0))
                for point in metric.data.data_points
            ]
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
        }

    def total(self, metric: str, attributes: Mapping[str, Any] | None = None) -> float:
        """The sum of a metric over the series that have these attributes.

        Raises:
            ValueError: If a name is misspelt, as a total of 0 would pass any check of a limit.
        """
        recorded, wanted = self.metrics, (attributes or {}).items()
        _require_known("metric", metric, {*recorded, *(each.name for each in names.METRICS)})
        points = recorded.get(metric, [])
        for key, _ in wanted if points else ():
            _require_known("attribute", key, _OUR_NAMES.union(*(p.attributes for p in points)))
        return sum(point.value for point in points if wanted <= point.attributes.items())


def _waits_for_a_stream(backend: Backend) -> bool:
    """Whether a run on this backend has returned, and is kept open by an unread stream."""
    runs = (run for run in list(live_runs) if run.telemetry.backend is backend)
    return any(run.returned_at and run.open_rounds for run in runs)


@contextmanager
def capture(*, sampler: Sampler = ALWAYS_ON) -> Iterator[Captured]:
    """Keep all of roundtrace's telemetry in memory during the block, from every thread.

    The global providers are neither used nor changed.

    Args:
        sampler: Decides which traces are kept. Metrics count every run regardless.

    Example:
        >>> with roundtrace.testing.capture() as captured, roundtrace.run("research"):
        ...     pass
        >>> captured.runs[0].attributes["roundtrace.run.outcome"]
        'completed'
    """
    captured = Captured(sampler)
    backend = backend_on(captured.tracer_provider, captured.meter_provider)
    with router.diverted_to(backend):
        yield captured
        if _waits_for_a_stream(backend):
            gc.collect()  # A dropped stream may be waiting in a reference cycle.
