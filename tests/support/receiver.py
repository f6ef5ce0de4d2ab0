"""A loopback OTLP receiver over HTTP or gRPC, and a way to run a program against it."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from signal import SIGKILL

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as traces_grpc

from .model import QuietHandler, QuietServer

LIMIT = 4 * 1024 * 1024
_REQUESTS = {
    "traces": traces.ExportTraceServiceRequest,
    "metrics": metrics.ExportMetricsServiceRequest,
}


class Receiver:
    """Takes at most `limit` bytes a request: 4 MiB, like a Collector over gRPC."""

    def __init__(self, protocol="http"):
        self.trace_requests, self.metric_requests = [], []
        self.status, self.delay, self.limit = 200, 0, LIMIT
        self.unknown_signals, self.rejected_spans, self.page = (), 0, None
        self.arrivals = []
        """The signal and the headers of every request, taken or not."""
        self.open = threading.Event()
        """While it is clear, requests wait."""
        self.open.set()
        self.env = {}
        if protocol == "http":
            self._server = QuietServer(_HttpHandler)
            self._server.receiver = self
            self.url, self.stop = self._server.url, self._server.stop
        else:
            server = grpc.server(
                ThreadPoolExecutor(8), options=[("grpc.max_receive_message_length", LIMIT)]
            )
            traces_grpc.add_TraceServiceServicer_to_server(_Service(self, "traces"), server)
            metrics_grpc.add_MetricsServiceServicer_to_server(_Service(self, "metrics"), server)
            self.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            server.start()
            self.stop = lambda: server.stop(None)
            self.env["OTEL_EXPORTER_OTLP_PROTOCOL"] = "grpc"
        self.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = self.url

    def take(self, signal, request, headers):
        """The HTTP status and the response."""
        self.arrivals.append((signal, headers))
        self.open.wait(120)
        time.sleep(self.delay)
        status = 404 if signal in self.unknown_signals else self.status
        status = 413 if request.ByteSize() > self.limit else status
        if signal == "metrics":
            self.metric_requests += [request] * (status == 200)
            return status, metrics.ExportMetricsServiceResponse()
        self.trace_requests += [request] * (status == 200)
        # Back ends do quote what they were sent.
        partial = {"rejected_spans": self.rejected_spans, "error_message": str(headers)}
        return status, traces.ExportTraceServiceResponse(
            partial_success=partial if self.rejected_spans else None
        )

    @property
    def spans(self):
        return [
            span
            for request in self.trace_requests
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]

    def total(self, name):
        """A counter's latest value, summed over series and processes."""
        latest = {}
        for request in self.metric_requests:
            for resource in request.resource_metrics:
                for metric in (m for scope in resource.scope_metrics for m in scope.metrics):
                    for point in metric.sum.data_points if metric.name == name else ():
                        series = str(resource.resource), str(point.attributes)
                        latest[series] = max(latest.get(series, 0), point.as_int or point.as_double)
        return sum(latest.values())


class _Service:
    def __init__(self, receiver, signal):
        self._receiver, self._signal = receiver, signal

    def Export(self, request, context):  # noqa: N802
        headers = dict(context.invocation_metadata())
        status, response = self._receiver.take(self._signal, request, headers)
        if status == 413:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Received message larger than max")
        if status != 200:
            code = grpc.StatusCode.UNIMPLEMENTED if status == 404 else grpc.StatusCode.UNKNOWN
            context.abort(code, str(headers))
        return response


class _HttpHandler(QuietHandler):
    def do_POST(self):  # noqa: N802
        receiver, body = self.server.receiver, self.read_body()
        signal = self.path.partition("?")[0].removeprefix("/v1/")
        if receiver.page or signal not in _REQUESTS:
            return self.send_whole(200 if receiver.page else 404, "text/html", receiver.page or b"")
        headers = {name.lower(): value for name, value in self.headers.items()}
        status, response = receiver.take(signal, _REQUESTS[signal].FromString(body), headers)
        return self.send_whole(status, "application/x-protobuf", response.SerializeToString())


def run_python(*arguments, env=None, check=True, timeout=120, faults=False):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert not check or done.returncode == 0, done.stderr
    assert faults or "roundtrace failed while" not in done.stderr, done.stderr
    return done


def run_program(source, **settings):
    return run_python("-c", textwrap.dedent(source), **settings)


@contextmanager
def started(source, env, command=()):
    """A running program. It and its children are killed afterwards, whatever the test did."""
    with subprocess.Popen(
        [*command, sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, SIGKILL)
