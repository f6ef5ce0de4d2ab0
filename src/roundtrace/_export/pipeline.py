"""Providers of our own, for an application that has set none. They are never made global."""

import importlib
import os
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import (
    SERVICE_INSTANCE_ID,
    SERVICE_NAME,
    OTELResourceDetector,
    Resource,
)
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.version import __version__ as sdk_version

from roundtrace._base.safety import contained, warn, warn_once

from .destination import Destination, Signal, has_own_endpoint
from .exporters import MetricSender, SpanQueue
from .otlp import Sender

METRIC_INTERVAL_SECONDS = 10
SECONDS_WITHOUT_PROGRESS = 2.5
_LONGEST_RESOURCE_VALUE = 4096
_USUAL_RESOURCE = {
    SERVICE_NAME: f"unknown_service:{os.path.basename(sys.executable or 'python')}",
    "telemetry.sdk.language": "python",
    "telemetry.sdk.name": "opentelemetry",
    "telemetry.sdk.version": sdk_version,
}


class _Flusher:
    """Flushes on a thread, as the SDK's `force_flush` ignores its timeout.

    The thread starts early, because Python may refuse to start one at exit.
    """

    def __init__(self, flush: Callable[[], object]) -> None:
        self._flush = flush
        self._requests: deque[threading.Event] = deque()
        self._requested = threading.Event()
        threading.Thread(target=self._serve, name="roundtrace-flush", daemon=True).start()

    def request(self) -> threading.Event:
        done = threading.Event()
        self._requests.append(done)
        self._requested.set()
        return done

    def _serve(self) -> None:
        while self._requested.wait():
            self._requested.clear()
            waiting = [self._requests.popleft() for _ in range(len(self._requests))]
            if waiting:
                with contained("flushing"):
                    self._flush()
            for done in waiting:
                done.set()


@contextmanager
def _without_fork_hooks() -> Iterator[None]:
    """Keep the SDK objects that are built in this block from reviving themselves after a fork.

    A child builds providers of its own, so it needs no such hook. Worse, the hooks wait for new
    threads. Under gevent that wait lets the child run the parent's other greenlets.
    """
    register = getattr(os, "register_at_fork", None)
    if register is None:  # Windows has no fork.
        yield
        return
    builder = threading.current_thread()

    def register_unless_the_sdks(**hooks: Callable[[], object]) -> None:
        modules = [getattr(hook, "__module__", None) or "" for hook in hooks.values()]
        is_the_sdks = all(module.startswith("opentelemetry.sdk") for module in modules)
        if not (is_the_sdks and threading.current_thread() is builder):
            register(**hooks)

    os.register_at_fork = register_unless_the_sdks  # type: ignore[assignment]
    try:
        yield
    finally:
        os.register_at_fork = register


def _detected(service_name: str | None) -> Resource:
    """`Resource.create` is left for the user's own detectors, as it needs a thread pool.

    A pool is refused once the main thread is done, and hangs if gevent has patched only the queues.
    """
    named = {SERVICE_NAME: service_name} if service_name else {}
    if os.environ.get("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS"):
        with suppress(RuntimeError):
            return Resource.create(named)
    return Resource({**_USUAL_RESOURCE, **OTELResourceDetector().detect().attributes, **named})


def _resource(service_name: str | None, applications: Resource | None) -> Resource:
    resource = applications or _detected(service_name)
    bounded = {
        name: value[:_LONGEST_RESOURCE_VALUE].encode(errors="replace").decode()
        if isinstance(value, str)
        else value
        for name, value in resource.attributes.items()
    }
    # Older SDKs set no instance id, and then the counters of two processes overwrite each other.
    return Resource({SERVICE_INSTANCE_ID: str(uuid.uuid4()), **bounded}, resource.schema_url)


class Pipeline:
    """A tracer provider and a meter provider, each of which works without the other."""

    def __init__(
        self,
        destinations: Mapping[Signal, Destination | None],
        service_name: str | None = None,
        console: SpanProcessor | None = None,
        resource: Resource | None = None,
    ) -> None:
        self.tracer_provider: TracerProvider | None = None
        self.meter_provider: MeterProvider | None = None
        self.spans: SpanQueue | None = None
        self.metrics: MetricSender | None = None
        self.bad_settings: dict[Signal, str] = {}
        """Why a signal that has a destination is not exported."""
        self._flushers: dict[Signal, _Flusher] = {}
        self._lost_when_flushed = 0
        self._gave_up = False
        self._application_traces = resource is not None

        resource = _resource(service_name, resource)
        with suppress(RuntimeError):  # gevent's resolver needs this, and cannot import it at exit.
            importlib.import_module("concurrent.futures.thread")
        with _without_fork_hooks():
            with self._setting_up("traces"):
                self._set_up_traces(destinations["traces"], resource, console)
            with self._setting_up("metrics"):
                self._set_up_metrics(destinations["metrics"], resource)

    @contextmanager
    def _setting_up(self, signal: Signal) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The message is about a setting, and the secret ones have been checked before.
            self.bad_settings[signal] = f"{type(error).__name__}: {error}"
            warn_once(f"roundtrace exports no {signal}: {self.bad_settings[signal]}")

    def _set_up_traces(
        self, to: Destination | None, resource: Resource, console: SpanProcessor | None
    ) -> None:
        if not (to or console):
            return
        self.tracer_provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        if console:
            self.tracer_provider.add_span_processor(console)
        if to:
            self.spans = SpanQueue(Sender("traces", to).send)
            self.tracer_provider.add_span_processor(self.spans)
            self._flushers["traces"] = _Flusher(self.spans.force_flush)

    def _set_up_metrics(self, to: Destination | None, resource: Resource) -> None:
        if to is None:
            return
        sender = MetricSender(Sender("metrics", to), self._may_take_only_traces)
        is_set = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL")
        reader = PeriodicExportingMetricReader(
            sender, None if is_set else METRIC_INTERVAL_SECONDS * 1000
        )
        self.meter_provider = MeterProvider([reader], resource, shutdown_on_exit=False)
        self.metrics = sender
        self._flushers["metrics"] = _Flusher(reader.force_flush)

    def _may_take_only_traces(self) -> bool:
        if has_own_endpoint("metrics"):
            return False
        if self.spans is None:  # We can only assume that the application's own traces arrive.
            return self._application_traces
        self._flushers["traces"].request().wait()
        return bool(self.spans.delivered_at) and self.spans.problem is None

    def start_flush(self) -> list[threading.Event]:
        """Have everything that is waiting exported now. Each event is set when a signal is done."""
        return [flusher.request() for flusher in self._flushers.values()]

    def flush(self, deadline: float, patience: float | None = None) -> bool:
        """Whether all since the last flush was delivered by `deadline`, in monotonic seconds.

        With `patience`, it gives up sooner if no span gets through for that long.
        """
        started = time.monotonic()
        for done in self.start_flush():
            while not done.wait(0.02):
                now = time.monotonic()
                progress = max(started, self.spans.delivered_at if self.spans else 0)
                if now > deadline or (patience and now - progress > patience):
                    return False
        lost_before = self._lost_when_flushed
        self._lost_when_flushed = self.spans.lost if self.spans else 0
        lost_metrics = self.metrics is not None and self.metrics.problem is not None
        return not (self._lost_when_flushed > lost_before or lost_metrics)

    def flush_before_exit(self, deadline: float) -> None:
        # A process may be told twice that it is ending, and should not wait in vain twice.
        if self._gave_up or self.flush(deadline, SECONDS_WITHOUT_PROGRESS):
            return
        self._gave_up = True
        spans = self.spans.waiting + self.spans.lost if self.spans else 0
        lost = f"{spans} spans in all" if spans else "the latest metrics"
        warn(f"roundtrace lost telemetry that the OTLP endpoint did not take in time: {lost}")
