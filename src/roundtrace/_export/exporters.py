"""Between the SDK's processors and a `Sender`: bounds on size, and a count of losses."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opentelemetry.sdk.metrics.export import MetricExporter, MetricExportResult, MetricsData
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from roundtrace._base.safety import LOCKING_MODULES, warn, warn_once
from roundtrace._telemetry import names

from .otlp import Answer, Sender

MAX_QUEUE_BYTES = 64 * 1024 * 1024
MAX_BATCH_BYTES = 3 * 1024 * 1024  # A Collector takes 4 MiB over gRPC.
MAX_METRIC_POINTS = 2000

_SPAN_BYTES = 2048
_LOSS_LOG_SECONDS = 10
_SECONDS_TO_ASK_AGAIN = 600
_BACKLOG = 2048
_SPANS_BETWEEN_PAUSES = 16
_PAUSE_SECONDS = 0.0001

LOCKING_MODULES.append(__name__)


def _span_bytes(span: ReadableSpan) -> int:
    """An estimate of a span's encoded size."""
    size = _SPAN_BYTES + 256 * len(span.events)
    attributes = span.attributes or {}
    # A span with content has one of these two.
    if names.INPUT_MESSAGES in attributes or names.TOOL_ARGUMENTS in attributes:
        texts = (str(attributes.get(name, "")) for name in names.CONTENT)
        size += sum(len(text if text.isascii() else text.encode()) for text in texts)
    return size


def _batches(spans: Sequence[ReadableSpan]) -> Iterator[list[ReadableSpan]]:
    batch: list[ReadableSpan] = []
    total = 0
    for span in spans:
        size = _span_bytes(span)
        if batch and total + size > MAX_BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(span)
        total += size
    yield batch


class _ExportTo(SpanExporter):
    def __init__(self, send: Callable[[Sequence[ReadableSpan]], None]) -> None:
        self._send = send

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        for batch in _batches(spans):
            self._send(batch)
        return SpanExportResult.SUCCESS


class SpanQueue(BatchSpanProcessor):
    """The SDK's queue holds 2048 spans of any size: too few for a burst, too many with content."""

    def __init__(self, send: Callable[[Sequence[ReadableSpan]], Answer]) -> None:
        super().__init__(_ExportTo(self._deliver), MAX_QUEUE_BYTES // _SPAN_BYTES + 1)
        self.waiting = 0
        self.lost = 0
        self.problem: str | None = None
        """What went wrong with the latest batch."""
        self.delivered_at = 0.0
        self._send = send
        self._bytes = 0
        self._loss_logged_at = -float("inf")
        self._lock = threading.RLock()
        self._process = os.getpid()

    def on_end(self, span: ReadableSpan) -> None:
        # A span that was open during a fork is the parent's to send.
        if self._process != os.getpid() or not (span.context and span.context.trace_flags.sampled):
            return
        size = _span_bytes(span)
        with self._lock:
            fits = self._bytes + size <= MAX_QUEUE_BYTES
            if fits:
                self._bytes += size
                self.waiting += 1
        if not fits:
            self._lose(1, "the export queue is full")
            return
        super().on_end(span)
        if self.waiting > _BACKLOG and not self.waiting % _SPANS_BETWEEN_PAUSES:
            # A busy thread that keeps dropping and retaking the GIL starves the export thread.
            time.sleep(_PAUSE_SECONDS)

    def _deliver(self, batch: Sequence[ReadableSpan]) -> None:
        if self._process != os.getpid():  # Under gevent, the export thread survives a fork.
            return
        answer = self._send(batch)
        if answer.too_large and len(batch) > 1:
            self._deliver(batch[: len(batch) // 2])
            self._deliver(batch[len(batch) // 2 :])
            return
        size = sum(map(_span_bytes, batch))
        with self._lock:
            self._bytes -= size
            self.waiting -= len(batch)
        self.problem = answer.problem
        if answer.problem:
            self._lose(min(answer.rejected or len(batch), len(batch)), answer.problem)
        else:
            self.delivered_at = time.monotonic()

    def _lose(self, count: int, cause: str) -> None:
        with self._lock:
            self.lost += count
        if time.monotonic() - self._loss_logged_at > _LOSS_LOG_SECONDS:
            self._loss_logged_at = time.monotonic()
            warn(f"roundtrace is losing spans ({self.lost} so far): {cause}")


def _requests(data: MetricsData) -> Iterator[MetricsData]:
    """All of `data` at once if it is small, and otherwise a part of one metric at a time."""
    found = [
        (resource, scope, metric)
        for resource in data.resource_metrics
        for scope in resource.scope_metrics
        for metric in scope.metrics
    ]
    if sum(len(metric.data.data_points) for *_, metric in found) <= MAX_METRIC_POINTS:
        yield data
        return
    for resource, scope, metric in found:
        points: Any = metric.data.data_points
        for start in range(0, len(points), MAX_METRIC_POINTS):
            some = replace(metric.data, data_points=points[start : start + MAX_METRIC_POINTS])
            in_scope = replace(scope, metrics=[replace(metric, data=some)])
            yield MetricsData([replace(resource, scope_metrics=[in_scope])])


class MetricSender(MetricExporter):
    """Sends metrics, until the endpoint turns out to take only traces.

    `may_take_only_traces` tells such an endpoint from a wrong address, which refuses both.
    """

    def __init__(self, sender: Sender, may_take_only_traces: Callable[[], bool]) -> None:
        # The exporter has read the variables for these two, and has no public way to tell.
        super().__init__(
            getattr(sender.exporter, "_preferred_temporality", None),
            getattr(sender.exporter, "_preferred_aggregation", None),
        )
        self.problem: str | None = None
        """What went wrong with the latest export."""
        self.stopped_at: float | None = None
        """When the endpoint last turned out to take no metrics."""
        self.delivered_at = 0.0
        self._sender = sender
        self._may_take_only_traces = may_take_only_traces
        self._process = os.getpid()

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **kwargs: Any
    ) -> MetricExportResult:
        # A forked child would report its parent's totals again.
        if self._process != os.getpid():
            return MetricExportResult.SUCCESS
        # The refusal may have come from a proxy that was still starting, so we ask again, rarely.
        if self.stopped_at and time.monotonic() - self.stopped_at < _SECONDS_TO_ASK_AGAIN:
            return MetricExportResult.SUCCESS
        problem = self.stopped_at = None
        for request in _requests(metrics_data):
            answer = self._sender.send(request)
            if answer.unknown_signal and not self.delivered_at and self._may_take_only_traces():
                self.stopped_at = time.monotonic()
                warn_once("the OTLP endpoint takes no metrics, so roundtrace sends it only traces")
                break
            problem = problem or answer.problem
            if answer.problem and not (answer.rejected or answer.too_large):
                break  # The other parts would each wait and fail too.
        if problem and problem != self.problem:
            warn(f"roundtrace could not deliver metrics: {problem}")
        if not (problem or self.stopped_at):
            self.delivered_at = time.monotonic()
        self.problem = problem
        return MetricExportResult.FAILURE if problem else MetricExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return True

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        pass
