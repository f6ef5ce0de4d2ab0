"""The SDK's OTLP exporters, with a queue and batches that are bounded by size."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry.sdk.metrics.export import MetricExporter, MetricExportResult, MetricsData
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from .._safety import log
from . import names
from .destination import Destination

MAX_QUEUE_BYTES = 64 * 1024 * 1024
MAX_BATCH_BYTES = 3 * 1024 * 1024  # a Collector takes 4 MiB over gRPC
MAX_METRIC_POINTS = 2000

_SPAN_BYTES = 2048
_LOSS_LOG_SECONDS = 10
_BACKLOG = 2048
_SPANS_BETWEEN_PAUSES = 16
_PAUSE_SECONDS = 0.0001


def span_exporter(to: Destination, timeout: float | None = None) -> SpanExporter:
    if to.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(to.url, timeout=timeout)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(to.url, timeout=timeout)


def metric_exporter(
    to: Destination, timeout: float | None = None, *, split: bool = True
) -> MetricExporter:
    points = MAX_METRIC_POINTS if split else None
    settings: dict[str, Any] = {"timeout": timeout, "max_export_batch_size": points}
    if to.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as grpc

        return grpc.OTLPMetricExporter(to.url, **settings)
    from opentelemetry.exporter.otlp.proto.http import metric_exporter as http

    return http.OTLPMetricExporter(to.url, **settings)


def _value_bytes(value: Any) -> int:
    if isinstance(value, str):
        return 8 + (len(value) if value.isascii() else len(value.encode(errors="replace")))
    if isinstance(value, dict):
        return 8 + sum(8 + _value_bytes(key) + _value_bytes(item) for key, item in value.items())
    return 8 + sum(map(_value_bytes, value)) if isinstance(value, tuple) else 16


def _span_bytes(span: ReadableSpan) -> int:
    """An estimate on the high side of a span's encoded size."""
    size = _SPAN_BYTES + 256 * len(span.events)
    attributes = span.attributes or {}
    # A span with content has one of these two.
    if names.INPUT_MESSAGES in attributes or names.TOOL_ARGUMENTS in attributes:
        size += _SPAN_BYTES + sum(_value_bytes(attributes.get(name)) for name in names.CONTENT)
    return size


class _BatchSplitter(SpanExporter):
    def __init__(self, exporter: SpanExporter, owner: "SpanQueue") -> None:
        self._exporter = exporter
        self._owner = owner

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        for batch, size in self._batches(spans):
            result = SpanExportResult.FAILURE
            try:
                result = self._exporter.export(batch)
            finally:
                self._owner.release(len(batch), size, delivered=result is SpanExportResult.SUCCESS)
        return SpanExportResult.SUCCESS

    def _batches(self, spans: Sequence[ReadableSpan]) -> Iterator[tuple[list[ReadableSpan], int]]:
        batch: list[ReadableSpan] = []
        total = 0
        for span in spans:
            size = _span_bytes(span)
            if batch and total + size > MAX_BATCH_BYTES:
                yield batch, total
                batch, total = [], 0
            batch.append(span)
            total += size
        yield batch, total


class SpanQueue(BatchSpanProcessor):
    """The SDK's queue holds 2048 spans of any size: too few for a burst, too many with content."""

    def __init__(self, exporter: SpanExporter) -> None:
        super().__init__(_BatchSplitter(exporter, self), MAX_QUEUE_BYTES // _SPAN_BYTES + 1)
        self.waiting = 0
        self.lost = 0
        self.delivered_at = 0.0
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

    def release(self, count: int, size: int, *, delivered: bool) -> None:
        with self._lock:
            self._bytes -= size
            self.waiting -= count
        if delivered:
            self.delivered_at = time.monotonic()
        else:
            self._lose(count, "the OTLP endpoint did not take them")

    def _lose(self, count: int, cause: str) -> None:
        with self._lock:
            self.lost += count
        if time.monotonic() - self._loss_logged_at > _LOSS_LOG_SECONDS:
            self._loss_logged_at = time.monotonic()
            log.warning("roundtrace is losing spans (%d so far): %s", self.lost, cause)


class MetricSender(MetricExporter):
    """Falls silent in a forked child, where it would report the parent's totals again."""

    def __init__(self, exporter: MetricExporter) -> None:
        super().__init__(exporter._preferred_temporality, exporter._preferred_aggregation)
        self.last_export_failed = False
        self._exporter = exporter
        self._process = os.getpid()

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **kwargs: Any
    ) -> MetricExportResult:
        if self._process != os.getpid():
            return MetricExportResult.SUCCESS
        result = self._exporter.export(metrics_data, timeout_millis, **kwargs)
        self.last_export_failed = result is not MetricExportResult.SUCCESS
        return result

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return True

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        self._exporter.shutdown(timeout_millis, **kwargs)
