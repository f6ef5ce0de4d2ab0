"""`setup()` and `flush()`."""

from ._options import require_text
from ._safety import contained, warn_once
from ._telemetry.backend import Setup, application_providers, router
from ._telemetry.destination import destination


def setup(
    *, endpoint: str | None = None, service_name: str | None = None, console: bool | None = None
) -> None:
    """Send telemetry to an OTLP endpoint or, with none, print each finished run as a tree.

    `endpoint` defaults to the `OTEL_EXPORTER_OTLP_*` variables. `console=True` prints the trees
    as well as exporting. Providers that the application has set are used in place of an endpoint.
    """
    for option, value in ("endpoint", endpoint), ("service_name", service_name):
        if value is not None:
            require_text(option, value)
    exports = [destination("traces", endpoint), destination("metrics", endpoint)]
    if endpoint and any(application_providers()):
        warn_once("roundtrace uses the application's own providers ahead of setup(endpoint=...)")
    printer = None
    if console or (console is None and not any(exports)):
        from . import _console

        printer = _console.printer
    router.configure(Setup(endpoint, service_name, printer))


def flush(timeout: float = 5.0) -> bool:
    """Export what is waiting, as a serverless handler must before it returns.

    Returns False if something was not delivered within `timeout` seconds.
    """
    with contained("flushing"):
        return router.flush(timeout)
    return False
