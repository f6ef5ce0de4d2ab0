"""`roundtrace doctor`: where telemetry will go, whether it is accepted, and which hooks work."""

import importlib.metadata
import logging
import os
import time
import warnings

from roundtrace._export.destination import (
    Destination,
    Signal,
    destination,
    exporters_named,
    has_own_endpoint,
    sdk_is_disabled,
)
from roundtrace._export.exporters import MetricSender
from roundtrace._export.pipeline import Pipeline
from roundtrace._export.router import application_providers
from roundtrace._telemetry import content, names

from .mock_provider import mock_provider
from .probes import PROBES, works

_SERVICE = "roundtrace-doctor"
_SECONDS = 3

_Finding = tuple[bool, str]
"""Whether all is well, and what to print."""


def _destination(signal: Signal, provider: object) -> Destination | _Finding:
    if sdk_is_disabled():
        return False, "nowhere: OTEL_SDK_DISABLED is true"
    if provider is not None:
        return True, f"the application's {type(provider).__name__}"
    try:
        to = destination(signal)
    except ValueError as error:
        return False, f"nowhere: {error}"
    named = exporters_named(signal)
    if to is None and named == ["none"]:
        return True, "turned off"
    if to is None and "otlp" not in named:
        return False, f"nowhere: OTEL_{signal.upper()}_EXPORTER does not name otlp"
    if to is None and signal == "metrics" and has_own_endpoint("traces"):
        return True, "not sent, as there is an endpoint only for traces"
    return to or (False, "nowhere: set OTEL_EXPORTER_OTLP_ENDPOINT")


def _send_a_sample(destinations: dict[Signal, Destination | None]) -> dict[Signal, _Finding]:
    """Send a span and a count as an application would. An empty request would prove nothing."""
    os.environ["OTEL_TRACES_SAMPLER"] = "always_on"
    os.environ["OTEL_EXPORTER_OTLP_TIMEOUT"] = str(_SECONDS)
    pipeline = Pipeline(destinations, _SERVICE)
    if pipeline.tracer_provider:
        pipeline.tracer_provider.get_tracer(names.SCOPE).start_span("roundtrace doctor").end()
    if pipeline.meter_provider:
        pipeline.meter_provider.get_meter(names.SCOPE).create_counter("roundtrace.doctor").add(1)
    pipeline.flush(time.monotonic() + _SECONDS + 1)

    findings: dict[Signal, _Finding] = {}
    for signal in destinations:
        sender = pipeline.spans if signal == "traces" else pipeline.metrics
        if sender is None:
            findings[signal] = False, f"NOT sent: {pipeline.bad_settings.get(signal)}"
        elif isinstance(sender, MetricSender) and sender.stopped_at:
            findings[signal] = True, "not taken, as this endpoint is for traces only"
        elif sender.delivered_at:
            findings[signal] = True, "accepted"
        else:
            findings[signal] = False, f"NOT accepted: {sender.problem or 'no answer'}"
    return findings


def _check_export() -> dict[str, _Finding]:
    traces, meters = application_providers()
    found: dict[Signal, Destination | _Finding] = {
        "traces": _destination("traces", traces),
        "metrics": _destination("metrics", meters),
    }
    sent = _send_a_sample({s: to if type(to) is Destination else None for s, to in found.items()})
    return {
        signal: (sent[signal][0], f"{to.shown} over {to.protocol}: {sent[signal][1]}")
        if isinstance(to, Destination)
        else to
        for signal, to in found.items()
    }


def _check_hook(distribution: str, url: str) -> _Finding:
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return True, "not installed"
    try:
        if works(distribution, url):
            return True, f"{version}: hooked"
    except Exception as error:
        return False, f"{version}: NOT checked, as a mock call raised {type(error).__name__}"
    return False, f"{version}: NOT hooked, as a mock call was not recorded as it should be"


def doctor() -> bool:
    """Print the report, and return whether all is well."""
    logging.getLogger("roundtrace").addHandler(logging.NullHandler())  # The report says it all.
    warnings.simplefilter("ignore")
    checks = _check_export()
    checks["content"] = True, "captured" if content.enabled_by_environment() else "not captured"
    # The mock calls must stay on this machine, and importing LiteLLM downloads a file by default.
    os.environ.update(NO_PROXY="*", no_proxy="*", LITELLM_LOCAL_MODEL_COST_MAP="True")
    with mock_provider() as url:
        checks |= {distribution: _check_hook(distribution, url) for distribution in PROBES}
    width = max(map(len, checks)) + 2
    for subject, (_, finding) in checks.items():
        print(f"{subject:<{width}}{''.join(c if c.isprintable() else ' ' for c in finding)}")
    print("Providers that your application sets in its own code come before these endpoints.")
    return all(fine for fine, _ in checks.values())
