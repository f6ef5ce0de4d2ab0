"""A loopback OTLP receiver over HTTP or gRPC, and a way to run a program against it."""

import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as traces_grpc

from .model import QuietHandler, QuietServer

LIMIT = 4 * 1024 * 1024


class Receiver:
    """Takes at most 4 MiB a request, like a Collector over gRPC."""

    def __init__(self, protocol="http"):
        self.trace_requests, self.metric_requests = [], []
        self.status, self.delay = 200, 0
        self.env = {}
        if protocol == "http":
            self._server = QuietServer(_HttpHandler)
            self._server.receiver = self
            self.url, self.stop = self._server.url, self._server.stop
        else:
            server = grpc.server(
                ThreadPoolExecutor(2), options=[("grpc.max_receive_message_length", LIMIT)]
            )
            traces_grpc.add_TraceServiceServicer_to_server(
                _Service(self.trace_requests, traces.ExportTraceServiceResponse), server
            )
            metrics_grpc.add_MetricsServiceServicer_to_server(
                _Service(self.metric_requests, metrics.ExportMetricsServiceResponse), server
            )
            self.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            server.start()
            self.stop = lambda: server.stop(None)
            self.env["OTEL_EXPORTER_OTLP_PROTOCOL"] = "grpc"
        self.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = self.url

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
    def __init__(self, received, response):
        self._received, self._response = received, response

    def Export(self, request, context):  # noqa: N802
        self._received.append(request)
        return self._response()


class _HttpHandler(QuietHandler):
    def do_POST(self):  # noqa: N802
        receiver, body = self.server.receiver, self.read_body()
        time.sleep(receiver.delay)
        status = 413 if len(body) > LIMIT else receiver.status
        if status == 200 and self.path == "/v1/traces":
            receiver.trace_requests.append(traces.ExportTraceServiceRequest.FromString(body))
        elif status == 200 and self.path == "/v1/metrics":
            receiver.metric_requests.append(metrics.ExportMetricsServiceRequest.FromString(body))
        elif status == 200:
            status = 404
        self.send_whole(status, "application/x-protobuf", b"")


def run_python(*arguments, env=None, check=True, timeout=120):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert not check or done.returncode == 0, done.stderr
    assert "roundtrace failed while" not in done.stderr, done.stderr
    return done


def run_program(source, **settings):
    return run_python("-c", textwrap.dedent(source), **settings)
