"""Providers of our own, for an application that has set none. They are never made global."""

import multiprocessing
import multiprocessing.util
import os
import queue
import threading
import time
from collections.abc import Callable

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider

from .._safety import contained, log
from .backend import Setup, router
from .destination import Destination
from .exporters import MetricSender, SpanQueue, metric_exporter, span_exporter

METRIC_INTERVAL_SECONDS = 10
EXIT_SECONDS = 5.0
EXIT_SECONDS_WITHOUT_PROGRESS = 2.5
POOL_WORKER_FLUSH_SECONDS = 1.0


class _Flusher:
    """Flushes on a thread, as the SDK's `force_flush` ignores its timeout.

    The thread starts early, because Python may refuse to start one at exit.
    """

    def __init__(self, flush: Callable[[], object]) -> None:
        self._flush = flush
        self._requests: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="roundtrace-flush", daemon=True).start()

    def request(self) -> threading.Event:
        done = threading.Event()
        self._requests.put(done)
        return done

    def _serve(self) -> None:
        while True:
            waiting = [self._requests.get()]
            while not self._requests.empty():
                waiting.append(self._requests.get())
            with contained("flushing"):
                self._flush()
            for done in waiting:
                done.set()


class Pipeline:
    def __init__(
        self,
        traces: Destination | None,
        metrics: Destination | None,
        setup: Setup,
        resource: Resource | None,
    ) -> None:
        named = {SERVICE_NAME: setup.service_name} if setup.service_name else {}
        resource = resource or Resource.create(named)
        self.tracer_provider: TracerProvider | None = None
        self.meter_provider: MeterProvider | None = None
        self._spans: SpanQueue | None = None
        self._metrics: MetricSender | None = None
        self._flushers: list[_Flusher] = []

        if traces or setup.console:
            self.tracer_provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            if setup.console:
                self.tracer_provider.add_span_processor(setup.console)
            if traces:
                self._spans = SpanQueue(span_exporter(traces))
                self.tracer_provider.add_span_processor(self._spans)
                self._flushers.append(_Flusher(self._spans.force_flush))
        if metrics:
            self._metrics = MetricSender(metric_exporter(metrics))
            interval = (
                None
                if "OTEL_METRIC_EXPORT_INTERVAL" in os.environ
                else METRIC_INTERVAL_SECONDS * 1000
            )
            reader = PeriodicExportingMetricReader(self._metrics, interval)
            self.meter_provider = MeterProvider([reader], resource, shutdown_on_exit=False)
            self._flushers.append(_Flusher(reader.force_flush))

        self._flushes_each_run = multiprocessing.current_process().daemon
        self._last_flush_worked = True
        self._lost_when_flushed = 0
        if multiprocessing.parent_process() is not None:
            # Such a child leaves by os._exit, which skips atexit.
            multiprocessing.util.Finalize(None, router.at_exit, exitpriority=0)

    def flush(self, timeout: float, patience: float | None = None) -> bool:
        """Wait up to `timeout`, or for `patience` seconds in which no span gets through."""
        started = time.monotonic()
        for done in [flusher.request() for flusher in self._flushers]:
            while not done.wait(0.02):
                now = time.monotonic()
                progress = max(started, self._spans.delivered_at if self._spans else 0)
                if now - started > timeout or (patience and now - progress > patience):
                    return False
        lost_before, self._lost_when_flushed = (
            self._lost_when_flushed,
            self._spans.lost if self._spans else 0,
        )
        return lost_before == self._lost_when_flushed and not (
            self._metrics and self._metrics.last_export_failed
        )

    def outermost_run_ended(self) -> None:
        # A pool kills its workers without warning, so each run's telemetry leaves with it.
        if self._flushes_each_run:
            wait = POOL_WORKER_FLUSH_SECONDS if self._last_flush_worked else 0
            self._last_flush_worked = self.flush(wait)

    def close(self) -> None:
        if not self.flush(EXIT_SECONDS, EXIT_SECONDS_WITHOUT_PROGRESS):
            log.warning(
                "roundtrace lost telemetry that the OTLP endpoint did not take in time "
                "(%d spans in all)",
                self._spans.waiting + self._spans.lost if self._spans else 0,
            )
