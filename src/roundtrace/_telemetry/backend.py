"""Chooses the providers: the application's if it has set them, else our own, else none."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from opentelemetry import metrics, trace
from opentelemetry.metrics._internal import _ProxyMeterProvider

from .._safety import contained, warn_once
from .._version import VERSION
from . import names
from .destination import Destination, Signal, destination, endpoint_is_set
from .metrics import Instruments

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor

    from .pipeline import Pipeline

_NOWHERE = (
    "roundtrace has nowhere to send telemetry. Set OTEL_EXPORTER_OTLP_ENDPOINT, "
    "or call roundtrace.setup() to print each run in the terminal."
)
_NO_TRACES = trace.NoOpTracerProvider()
_NO_METRICS = metrics.NoOpMeterProvider()


class Backend(NamedTuple):
    tracer_provider: trace.TracerProvider
    tracer: trace.Tracer
    instruments: Instruments


class Setup(NamedTuple):
    """What `roundtrace.setup()` asked for."""

    endpoint: str | None = None
    service_name: str | None = None
    console: "SpanProcessor | None" = None


# A meter ignores a second registration of a counter, so each provider has one set for good.
_instruments: WeakKeyDictionary[metrics.MeterProvider, Instruments] = WeakKeyDictionary()


def backend_on(traces: trace.TracerProvider, meters: metrics.MeterProvider) -> Backend:
    if meters not in _instruments:
        _instruments[meters] = Instruments(meters.get_meter(names.SCOPE, VERSION, names.SCHEMA_URL))
    tracer = traces.get_tracer(names.SCOPE, VERSION, names.SCHEMA_URL)
    return Backend(traces, tracer, _instruments[meters])


def application_providers() -> tuple[trace.TracerProvider | None, metrics.MeterProvider | None]:
    with contained("finding the application's providers"):  # a variable may name a missing one
        traces, meters = trace.get_tracer_provider(), metrics.get_meter_provider()
        return (
            None if type(traces) is trace.ProxyTracerProvider else traces,
            None if type(meters) is _ProxyMeterProvider else meters,
        )
    return None, None


class _Router:
    def __init__(self) -> None:
        self.before_exit: list[Callable[[], None]] = []
        self._setup = Setup()
        self._override: Backend | None = None
        self._pipelines: list[Pipeline] = []
        self._consoles_added: set[object] = set()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._pipeline: Pipeline | None = None
        self._chosen: tuple[object, Backend] | None = None

    def current(self) -> Backend:
        if self._override is not None:
            return self._override
        # Asked each time, as the application may set its providers after our first run.
        providers = application_providers()
        # Until there is somewhere to send, the variables may yet be loaded, from a .env file say.
        basis = providers, self._pipeline is None and None in providers and endpoint_is_set()
        chosen = self._chosen
        if chosen is None or chosen[0] != basis:
            with self._lock:
                chosen = self._chosen
                if chosen is None or chosen[0] != basis:
                    chosen = self._chosen = basis, self._choose_or_nothing(*providers)
        return chosen[1]

    def _choose_or_nothing(
        self, traces: trace.TracerProvider | None, meters: metrics.MeterProvider | None
    ) -> Backend:
        with contained("setting up telemetry"):
            return self._choose(traces, meters)
        return backend_on(_NO_TRACES, _NO_METRICS)

    def _choose(
        self, traces: trace.TracerProvider | None, meters: metrics.MeterProvider | None
    ) -> Backend:
        console = self._setup.console
        if (
            console
            and console not in self._consoles_added
            and hasattr(traces, "add_span_processor")
        ):
            self._consoles_added.add(console)
            traces.add_span_processor(console)  # type: ignore[union-attr]
        to_traces = None if traces else self._destination("traces")
        to_metrics = None if meters else self._destination("metrics")
        if self._pipeline is None and (to_traces or to_metrics or (console and not traces)):
            from .pipeline import Pipeline

            # Metrics join their traces by the resource, so ours take the application's.
            resource = getattr(traces, "resource", None)
            self._pipeline = Pipeline(to_traces, to_metrics, self._setup, resource)
            self._pipelines.append(self._pipeline)
        if self._pipeline is not None:
            traces = traces or self._pipeline.tracer_provider
            meters = meters or self._pipeline.meter_provider
        if not traces and not meters:
            warn_once(_NOWHERE)
        # Registered anew, so that it runs before the exit handlers of the providers just found.
        atexit.unregister(self.at_exit)
        atexit.register(self.at_exit)
        return backend_on(traces or _NO_TRACES, meters or _NO_METRICS)

    def _destination(self, signal: Signal) -> Destination | None:
        try:
            return destination(signal, self._setup.endpoint)
        except ValueError as error:
            warn_once(f"roundtrace exports nothing: {error}")
            return None

    def configure(self, setup: Setup) -> None:
        with self._lock:
            if setup != self._setup:
                # An earlier pipeline stays alive for the runs that are using it.
                self._setup, self._pipeline, self._chosen = setup, None, None
            self.current()

    @contextmanager
    def diverted_to(self, backend: Backend) -> Iterator[None]:
        earlier, self._override = self._override, backend
        try:
            yield
        finally:
            self._override = earlier

    def flush(self, timeout: float) -> bool:
        """Flush our own providers. False if something was not delivered in time."""
        results = [pipeline.flush(timeout) for pipeline in self._pipelines]
        return all(results)

    def outermost_run_ended(self) -> None:
        if self._pipeline is not None:
            self._pipeline.outermost_run_ended()

    def at_exit(self) -> None:
        with contained("flushing at exit"):
            for finish in self.before_exit:
                finish()
            while self._pipelines:
                self._pipelines.pop().close()

    def after_fork(self) -> None:
        """A child builds its own providers; the inherited ones hold the parent's totals."""
        self._pipelines = []
        self._start_afresh()


router = _Router()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=router.after_fork)
