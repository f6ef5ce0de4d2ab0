"""Chooses the providers: the application's if it has set them, else our own, else none."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from opentelemetry import metrics, trace

from roundtrace._base.asyncs import in_asyncio_loop
from roundtrace._base.safety import contained, warn_once
from roundtrace._telemetry.backend import Backend, backend_on

from .destination import Destination, Signal, destination, endpoint_is_set

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor

    from .pipeline import Pipeline

EXIT_SECONDS = 5.0
POOL_WORKER_FLUSH_SECONDS = 1.0

_NOWHERE = (
    "roundtrace has nowhere to send telemetry. Set OTEL_EXPORTER_OTLP_ENDPOINT, "
    "or call roundtrace.setup() to print each run in the terminal."
)
_NO_TRACES = trace.NoOpTracerProvider()
_NO_METRICS = metrics.NoOpMeterProvider()


class Setup(NamedTuple):
    """What `roundtrace.setup()` asked for."""

    endpoint: str | None = None
    service_name: str | None = None
    console: "SpanProcessor | None" = None


def _unless_placeholder(get_provider: Callable[[], Any], no_op: type) -> Any:
    """Until the application sets a provider, the API hands out a placeholder of its own."""
    with contained("finding the application's providers"):  # A variable may name a missing one.
        provider = get_provider()
        kind = type(provider)
        is_the_apis = kind.__module__.startswith(("opentelemetry.trace", "opentelemetry.metrics"))
        return None if is_the_apis and kind is not no_op else provider
    return None


def application_providers() -> tuple[trace.TracerProvider | None, metrics.MeterProvider | None]:
    return (
        _unless_placeholder(trace.get_tracer_provider, trace.NoOpTracerProvider),
        _unless_placeholder(metrics.get_meter_provider, metrics.NoOpMeterProvider),
    )


def _start_flushing(providers: Sequence[object], deadline: float) -> Callable[[], bool]:
    """Flush on threads, as a provider may ignore its timeout. The result waits for the verdict."""
    flushed: list[bool] = []

    def flush(provider: Any) -> None:
        with contained("flushing the application's providers"):
            milliseconds = max(int((deadline - time.monotonic()) * 1000), 0)
            flushed.append(provider.force_flush(milliseconds) is not False)

    threads = [
        threading.Thread(target=flush, args=(provider,), name="roundtrace-flush", daemon=True)
        for provider in providers
        if hasattr(provider, "force_flush")
    ]
    for thread in threads:
        try:
            thread.start()
        except RuntimeError:  # Python starts no thread at exit.
            thread.run()

    def wait() -> bool:
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(deadline - time.monotonic())
        return flushed.count(True) == len(threads)

    return wait


class _Router:
    """Knows where each new run's telemetry goes, and flushes it when the process ends."""

    def __init__(self) -> None:
        self.before_exit: list[Callable[[], object]] = []
        self._setup = Setup()
        self._override: Backend | None = None
        self._consoles_added: set[object] = set()
        self.start_afresh()

    def start_afresh(self) -> None:
        """A forked child builds its own providers; the inherited ones hold the parent's totals."""
        self._lock = threading.RLock()
        self._pipeline: Pipeline | None = None
        self._pipelines: list[Pipeline] = []
        self._chosen: tuple[object, Backend] | None = None
        self._has_bad_setting = False
        self._wait_after_each_run: float | None = None
        """Set in a process that will be killed without warning. It exports after every run."""

    def current(self) -> Backend:
        if self._override is not None:
            return self._override
        # We ask each time, as the application may set its providers after our first run.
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

    def needs_providers_of_our_own(self) -> bool:
        """Whether the next run will build them, which takes a tenth of a second of imports."""
        is_first = self._chosen is None and self._override is None
        return is_first and endpoint_is_set() and None in application_providers()

    def import_what_they_need(self) -> None:
        with suppress(ValueError):  # A bad setting is reported when they are built.
            from . import otlp, pipeline, sigterm  # noqa: F401

            for signal in get_args(Signal):
                if to := destination(signal):
                    otlp.exporter_class(signal, to)

    def _choose_or_nothing(
        self, traces: trace.TracerProvider | None, meters: metrics.MeterProvider | None
    ) -> Backend:
        with contained("setting up telemetry"):
            return self._choose(traces, meters)
        self._has_bad_setting = True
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
        self._has_bad_setting = False
        destinations: dict[Signal, Destination | None] = {
            "traces": None if traces else self._destination("traces"),
            "metrics": None if meters else self._destination("metrics"),
        }
        if self._pipeline is None and (any(destinations.values()) or (console and not traces)):
            try:
                from .pipeline import Pipeline
            except ValueError as error:  # The SDK reads its span limits as it is imported.
                warn_once(f"roundtrace exports nothing: {error}")
                raise
            # Metrics join their traces by the resource, so ours take the application's.
            resource = getattr(traces, "resource", None)
            self._pipeline = Pipeline(destinations, self._setup.service_name, console, resource)
            self._pipelines.append(self._pipeline)
        if (pipeline := self._pipeline) is not None:
            self._has_bad_setting |= any(map(destinations.get, pipeline.bad_settings))
            traces, meters = traces or pipeline.tracer_provider, meters or pipeline.meter_provider
        if traces or meters:
            with contained("preparing for the end of the process"):
                self._prepare_for_the_end()
        elif not self._has_bad_setting:
            warn_once(_NOWHERE)
        return backend_on(traces or _NO_TRACES, meters or _NO_METRICS)

    def _destination(self, signal: Signal) -> Destination | None:
        try:
            return destination(signal, self._setup.endpoint)
        except ValueError as error:
            self._has_bad_setting = True
            warn_once(f"roundtrace exports no {signal}: {error}")
            return None

    def _prepare_for_the_end(self) -> None:
        # Exit handlers run last first, and ours must run before those of the providers just found.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process() is not None:
            from multiprocessing.util import Finalize

            Finalize(None, self._before_sudden_exit, exitpriority=0)  # It leaves by os._exit.

        from . import sigterm

        sigterm.watch(self._before_sudden_exit, self._hurry)
        in_daemon = multiprocessing and multiprocessing.current_process().daemon
        if in_daemon and not sigterm.CAN_BE_CAUGHT:
            self._wait_after_each_run = POOL_WORKER_FLUSH_SECONDS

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
        """Flush every provider. False if something was not delivered in time, or never can be."""
        deadline = time.monotonic() + timeout
        applications_flushed = _start_flushing(application_providers(), deadline)
        results = [pipeline.flush(deadline) for pipeline in self._pipelines]
        return applications_flushed() and all(results) and not self._has_bad_setting

    def outermost_run_ended(self) -> None:
        wait, pipeline = self._wait_after_each_run, self._pipeline
        if wait is None or pipeline is None:
            return
        is_failing = pipeline.spans is not None and pipeline.spans.problem is not None
        if wait and not is_failing and not in_asyncio_loop():
            pipeline.flush(time.monotonic() + wait)
        else:
            pipeline.start_flush()

    def _hurry(self) -> None:
        self._wait_after_each_run = 0
        self.outermost_run_ended()

    def _at_exit(self, other_providers: Sequence[object] = ()) -> None:
        with contained("flushing at exit"):
            deadline = time.monotonic() + EXIT_SECONDS
            for finish in self.before_exit:
                finish()
            wait_for_the_others = _start_flushing(other_providers, deadline)
            for pipeline in self._pipelines:
                pipeline.flush_before_exit(deadline)
            wait_for_the_others()

    def _before_sudden_exit(self) -> None:
        """No exit handler will run, so the application's providers would lose our spans too."""
        self._at_exit(application_providers())


router = _Router()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=router.start_afresh)
