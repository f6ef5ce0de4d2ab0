"""What spans and metrics are recorded with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from opentelemetry import metrics, trace

from roundtrace._base.attributes import MAX_ATTRIBUTES, MAX_LABELS
from roundtrace._base.options import Options
from roundtrace._base.records import short
from roundtrace._base.version import VERSION

from . import content, names
from .metrics import Instruments, Owner


class Backend(NamedTuple):
    """Our tracer and our instruments, on one pair of providers."""

    tracer_provider: trace.TracerProvider
    tracer: trace.Tracer
    instruments: Instruments


# A meter ignores a second registration of a counter, so each provider has one set for good.
_instruments: WeakKeyDictionary[metrics.MeterProvider, Instruments] = WeakKeyDictionary()


def backend_on(traces: trace.TracerProvider, meters: metrics.MeterProvider) -> Backend:
    if meters not in _instruments:
        _instruments[meters] = Instruments(meters.get_meter(names.SCOPE, VERSION, names.SCHEMA_URL))
    tracer = traces.get_tracer(names.SCOPE, VERSION, names.SCHEMA_URL)
    return Backend(traces, tracer, _instruments[meters])


@dataclass(slots=True)
class RunTelemetry:
    """What every span and metric of one run needs to know."""

    backend: Backend
    agent: str
    owner: Owner
    with_content: bool
    attributes: dict[str, Any]
    """These go on every span."""


def _innermost(merged: Mapping[str, Any] | None, most: int) -> dict[str, Any]:
    """Nested runs can add keys without end, and a full span would drop ours."""
    return dict(list(merged.items())[-most:]) if merged else {}


def run_telemetry(options: Options, backend: Backend) -> RunTelemetry:
    agent, capture = short(options.get("name")) or "agent", options.get("capture_content")
    labels = _innermost(options.get("labels"), MAX_LABELS)
    attributes = {**_innermost(options.get("attributes"), MAX_ATTRIBUTES), **labels}
    attributes[names.AGENT] = agent
    if conversation_id := short(options.get("conversation_id")):
        attributes[names.CONVERSATION] = conversation_id
    with_content = content.enabled_by_environment() if capture is None else bool(capture)
    return RunTelemetry(
        backend, agent, (agent, tuple(sorted(labels.items()))), with_content, attributes
    )
