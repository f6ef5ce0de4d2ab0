"""Sends one signal through the SDK's OTLP exporter, and reports what the endpoint answered.

The exporters say only "success" or "failure". They count a redirect, a web page and rejected
spans as success, and their log lines can quote a header or the endpoint. So we listen to their
requests ourselves, and keep their log quiet while they work for us.
"""

import base64
import importlib
import importlib.metadata
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from google.protobuf import json_format
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.util.re import parse_env_headers

from roundtrace._base.safety import warn_once

from .destination import Destination, Signal, setting, variable
from .greenlets import without_blocking_greenlets

_EXPORTERS = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}
_RESPONSES = {"traces": ExportTraceServiceResponse, "metrics": ExportMetricsServiceResponse}
_HEADER_LOG = ("opentelemetry.util.re",)
_EXPORT_LOGS = ("opentelemetry.exporter", "urllib3")
_PRINTABLE = re.compile(r"[ -~]*")

_muted_logs: ContextVar[tuple[str, ...]] = ContextVar("roundtrace.muted_logs", default=())


class Answer(NamedTuple):
    """What became of one request."""

    problem: str | None = None
    """Why it was not taken whole, in words that are safe to log. None if it was."""
    rejected: int | None = None
    """How many items were rejected, if the endpoint took the rest."""
    unknown_signal: bool = False
    """The endpoint does not take this signal at all."""
    too_large: bool = False


def _is_not_muted(record: logging.LogRecord) -> bool:
    return not record.name.startswith(_muted_logs.get())


@contextmanager
def _muting(prefixes: tuple[str, ...]) -> Iterator[None]:
    """Drop what these loggers say in this thread. The application's own exporters still log."""
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(prefixes):
            logging.getLogger(name).addFilter(_is_not_muted)
    token = _muted_logs.set(prefixes)
    try:
        yield
    finally:
        _muted_logs.reset(token)


def _headers(signal: Signal, to: Destination) -> dict[str, str]:
    given = setting(signal, "HEADERS")
    headers = dict(parse_env_headers(given, liberal=True))
    if not all(map(_PRINTABLE.fullmatch, headers.values())):
        raise ValueError("an OTLP header's value has a line break or a character outside ASCII")
    entries = (entry for entry in given.split(",") if entry.strip())
    if not all(parse_env_headers(entry, liberal=True) for entry in entries):
        warn_once("roundtrace ignores an OTLP header that is not written as name=value")
    if to.login:
        login = to.login if ":" in to.login else f"{to.login}:"
        headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    return headers


def _session(signal: Signal) -> Any:
    """The session that the HTTP exporter would make for itself, if it were not given one."""
    prefix = "OTEL_PYTHON_EXPORTER_OTLP_HTTP"
    name = variable(f"{prefix}_CREDENTIAL_PROVIDER") or variable(
        f"{prefix}_{signal.upper()}_CREDENTIAL_PROVIDER"
    )
    if not name:
        return importlib.import_module("requests").Session()
    providers = importlib.metadata.entry_points(group="opentelemetry_otlp_credential_provider")
    if name not in providers.names:
        raise ValueError(f"the OTLP credential provider {name!r} is not installed")
    return providers[name].load()()


def _acceptance(response: Any) -> Answer:
    """Reads an OTLP response. Its error message is left out, as it may quote what we sent."""
    partial_success = response.partial_success
    rejected = getattr(partial_success, "rejected_spans", 0) or getattr(
        partial_success, "rejected_data_points", 0
    )
    return Answer("the endpoint rejected them", rejected) if rejected > 0 else Answer()


def exporter_class(signal: Signal, to: Destination) -> Any:
    """This makes all the slow imports that a `Sender` needs."""
    module, name = _EXPORTERS[signal]
    transport = to.protocol.partition("/")[0]
    importlib.import_module("grpc" if transport == "grpc" else "requests")
    package = f"opentelemetry.exporter.otlp.proto.{transport}"
    return getattr(importlib.import_module(f"{package}.{module}"), name)


class Sender:
    """One signal's exporter. Only one thread at a time may call `send`."""

    def __init__(self, signal: Signal, to: Destination) -> None:
        self._response_type: Any = _RESPONSES[signal]
        self._answer = Answer()
        kind = exporter_class(signal, to)
        with _muting(_HEADER_LOG):
            headers = _headers(signal, to)
            if to.protocol == "grpc":
                self.exporter = self._listening_to_grpc(kind)(to.url, headers=headers)
            else:
                session = _session(signal)
                session.send = partial(self._post, session.send)
                self.exporter = kind(to.url, headers=headers, session=session)

    def send(self, data: Any) -> Answer:
        """Export spans or metrics, with the exporter's own retries."""
        self._answer = Answer()
        try:
            with _muting(_EXPORT_LOGS):
                succeeded = self.exporter.export(data).name == "SUCCESS"
        except Exception as error:
            return self._answer if self._answer.problem else Answer(type(error).__name__)
        return self._answer if succeeded or self._answer.problem else Answer("the exporter failed")

    def _post(self, send: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            response = send(*args, **kwargs)
        except Exception as error:
            self._answer = Answer(type(error).__name__)
            raise
        self._answer = self._read_http(response)
        return response

    def _read_http(self, response: Any) -> Answer:
        status, content_type = response.status_code, response.headers.get("content-type", "")
        if not 200 <= status < 300:
            return Answer(f"HTTP {status}", None, status in (404, 405, 501), status == 413)
        if "html" in content_type and response.content.lstrip().startswith(b"<"):
            return Answer("a web page answered, not an OTLP endpoint", unknown_signal=True)
        parsed = self._response_type()
        with suppress(Exception):  # Some back ends answer with a body of their own.
            if "json" in content_type:
                json_format.Parse(response.content, parsed, ignore_unknown_fields=True)
            else:
                parsed.ParseFromString(response.content)
        return _acceptance(parsed)

    def _listening_to_grpc(self, kind: Any) -> Any:
        listen = self._call

        class Listening(kind):  # type: ignore[misc]
            def __setattr__(self, name: str, value: Any) -> None:
                # The exporter makes a new gRPC stub each time it reconnects.
                if hasattr(value, "Export") and not isinstance(value, type):
                    value.Export = partial(listen, value.Export)
                super().__setattr__(name, value)

        return Listening

    def _call(self, export: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            response = without_blocking_greenlets(partial(export, *args, **kwargs))
        except importlib.import_module("grpc").RpcError as error:
            status = error.code().name
            too_large = status == "RESOURCE_EXHAUSTED" and "larger than" in (error.details() or "")
            self._answer = Answer(f"gRPC {status}", None, status == "UNIMPLEMENTED", too_large)
            if too_large:  # The exporter would retry an RpcError, which cannot help.
                raise OverflowError from None
            raise
        self._answer = _acceptance(response)
        return response
