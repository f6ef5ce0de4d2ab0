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
from .copying import Redact
from .metrics import Instruments, Owner


class Backend(NamedTuple):
    """Our tracer and our instruments, on one pair of providers."""

    tracer_provider: trace.TracerProvider
    tracer: trace.Tracer
    instruments: Instruments
    longest_attribute: int | None
    """The length at which the SDK cuts a span's attribute, if a limit is set."""


# A meter ignores a second registration of a counter, so each provider has one set for good.
_instruments: WeakKeyDictionary[metrics.MeterProvider, Instruments] = WeakKeyDictionary()


def backend_on(traces: trace.TracerProvider, meters: metrics.MeterProvider) -> Backend:
    if meters not in _instruments:
        _instruments[meters] = Instruments(meters.get_meter(names.SCOPE, VERSION, names.SCHEMA_URL))
    tracer = traces.get_tracer(names.SCOPE, VERSION, names.SCHEMA_URL)
    # The SDK has no public way to ask for its limits.
    longest = getattr(getattr(traces, "_span_limits", None), "max_span_attribute_length", None)
    return Backend(traces, tracer, _instruments[meters], longest)


@dataclass(slots=True)
class RunTelemetry:
    """What every span and metric of one run needs to know."""

    backend: Backend
    agent: str
    owner: Owner
    capture: content.Capture | None
    """None while content is off."""
    shows_any_name: bool
    """A name or an id that the model made up may be exported as it is."""
    attributes: dict[str, Any]
    """These go on every span."""


def _innermost(merged: Mapping[str, Any] | None, most: int) -> dict[str, Any]:
    """Nested runs can add keys without end, and a full span would drop ours."""
    return dict(list(merged.items())[-most:]) if merged else {}


def run_telemetry(options: Options, backend: Backend, redact: Redact | None) -> RunTelemetry:
    agent, setting = short(options.get("name")) or "agent", options.get("capture_content")
    labels = _innermost(options.get("labels"), MAX_LABELS)
    attributes = {**_innermost(options.get("attributes"), MAX_ATTRIBUTES), **labels}
    attributes[names.AGENT] = agent
    if conversation_id := short(options.get("conversation_id")):
        attributes[names.CONVERSATION] = conversation_id
    is_on = content.enabled_by_environment() if setting is None else setting
    capture = content.Capture(redact, backend.longest_attribute) if is_on else None
    owner = agent, tuple(sorted(labels.items()))
    return RunTelemetry(backend, agent, owner, capture, bool(capture and not redact), attributes)
