"""Spans written straight as OTLP, as any other program might send them."""

import os
import time

import httpx2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from stack.servers import eventually

SECRET = "private"
BROKEN = "\x7f"
"""Protobuf refuses to write broken UTF-8, so `post` can put a bad byte in place of this one."""


def text(length):
    return (f"{SECRET} " * (length // len(SECRET) + 1))[:length]


def value(plain):
    if isinstance(plain, dict):
        return AnyValue(kvlist_value={"values": pairs(plain)})
    if isinstance(plain, list):
        return AnyValue(array_value={"values": map(value, plain)})
    kind = {str: "string", bytes: "bytes", int: "int", float: "double"}[type(plain)]
    return AnyValue(**{f"{kind}_value": plain})


def pairs(attributes):
    return [KeyValue(key=key, value=value(plain)) for key, plain in attributes.items()]


def span(attributes=None, name="work", **fields):
    now = time.time_ns()
    return Span(
        trace_id=os.urandom(16),
        span_id=os.urandom(8),
        name=name,
        start_time_unix_nano=now - 1000,
        end_time_unix_nano=now,
        attributes=pairs(attributes or {}),
        **fields,
    )


def request(*spans, resource=None, scope=None):
    resource = {"attributes": pairs({"service.name": "other"} | (resource or {}))}
    return ExportTraceServiceRequest(
        resource_spans=[{"resource": resource, "scope_spans": [{"scope": scope, "spans": spans}]}]
    )


def post(stack, message):
    reply = httpx2.post(
        f"http://{stack.at['http']}/v1/traces",
        content=message.SerializeToString().replace(BROKEN.encode() * 8, b"\xff" * 8),
        headers={"content-type": "application/x-protobuf"},
        timeout=30,
    )
    assert reply.status_code == 200, reply.text


def find(stack, sent):
    """The span as Jaeger shows it, with its process, or None."""
    url = f"http://{stack.at['jaeger']}/api/traces/{sent.trace_id.hex()}"
    for trace in httpx2.get(url, timeout=30).json()["data"] or ():
        (found,) = trace["spans"]
        return found | {"process": trace["processes"][found["processID"]]}
    return None


def stored(stack, sent, seconds=30):
    return eventually(lambda: find(stack, sent), seconds)


def tags(holder, field="tags"):
    return {tag["key"]: tag["value"] for tag in holder[field]}


def joined(found, name):
    """An attribute's text, whether or not it was split into parts."""
    stored_tags = tags(found)
    count = sum(key.startswith(f"{name}.") for key in stored_tags)
    return "".join(stored_tags[f"{name}.{i}"] for i in range(count)) or stored_tags[name]


def quotes_a_span(log):
    # Badger quotes a key as a hex dump, whose lines can break a word in two.
    return SECRET in log or "00000000  " in log
