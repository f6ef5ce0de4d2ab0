"""`roundtrace doctor`: where telemetry will go, whether it is accepted, and what is hooked."""

import importlib
import importlib.metadata
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from opentelemetry.sdk.metrics.export import MetricsData

from . import _hooks
from ._hooks.patching import patched
from ._telemetry import content
from ._telemetry.backend import application_providers
from ._telemetry.destination import Destination, Signal, destination
from ._telemetry.exporters import metric_exporter, span_exporter

_PROBE_SECONDS = 3


class _FirstMessage(logging.Handler):
    message = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.message = self.message or record.getMessage()


@contextmanager
def _exporter_log() -> Iterator[_FirstMessage]:
    """The exporters say why they failed only in their log."""
    handler, logger = _FirstMessage(logging.WARNING), logging.getLogger("opentelemetry.exporter")
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)


def _problem_sending(signal: Signal, to: Destination) -> str | None:
    """Send an export request that holds no data, with the real exporter and its settings."""
    with _exporter_log() as log:
        if signal == "traces":
            result = span_exporter(to, _PROBE_SECONDS).export([]).name
        else:
            result = metric_exporter(to, _PROBE_SECONDS, split=False).export(MetricsData([])).name
    return None if result == "SUCCESS" else log.message or "no answer"


def _shown(url: str) -> str:
    """Without the user name, the password and the query, which may be secrets."""
    parts = urlsplit(url if "://" in url else f"//{url}")
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl().lstrip("/")


def _check_signal(signal: Signal, provider: object) -> tuple[bool, str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False, "nowhere: OTEL_SDK_DISABLED is true"
    if provider is not None:
        return True, f"the application's {type(provider).__name__}"
    try:
        to = destination(signal)
    except ValueError as error:
        return False, f"nowhere: {error}"
    if to is None:
        turned_off = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() == "none"
        return (
            turned_off,
            "turned off" if turned_off else "nowhere: set OTEL_EXPORTER_OTLP_ENDPOINT",
        )
    problem = _problem_sending(signal, to)
    verdict = f"NOT accepted: {problem}" if problem else "accepted"
    return problem is None, f"{_shown(to.url)} over {to.protocol}: {verdict}"


def _check_sdk(module: str, distribution: str) -> tuple[bool, str]:
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return True, "not installed"
    try:
        importlib.import_module(module)
    except Exception as error:
        return False, f"{version}: NOT hooked, importing it failed: {error}"
    points = {point: found for point, found in patched.items() if point.startswith(f"{module}.")}
    if points and all(points.values()):
        return True, f"{version}: hooked"
    missing = ", ".join(point for point, found in points.items() if not found) or module
    return False, f"{version}: NOT hooked at {missing}"


def doctor() -> bool:
    """Print the report, and return whether all is well."""
    os.environ.setdefault(
        "LITELLM_LOCAL_MODEL_COST_MAP", "True"
    )  # or importing it downloads a file
    _hooks.install()
    traces, meters = application_providers()
    checks = {
        "traces": _check_signal("traces", traces),
        "metrics": _check_signal("metrics", meters),
        "content": (True, "captured" if content.enabled_by_environment() else "not captured"),
    }
    for module, hook in _hooks.HOOKS.items():
        if hook.distribution:
            checks[hook.distribution] = _check_sdk(module, hook.distribution)
    for subject, (_, finding) in checks.items():
        print(f"{subject:<13}{''.join(c if c.isprintable() else ' ' for c in finding)}")
    print("Providers that your application sets in its own code come before these endpoints.")
    return all(fine for fine, _ in checks.values())
