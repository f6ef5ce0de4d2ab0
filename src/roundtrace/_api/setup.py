"""`setup()` and `flush()`."""

from roundtrace._base.checks import require_text
from roundtrace._base.safety import contained, warn_once
from roundtrace._export.destination import destination
from roundtrace._export.router import Setup, application_providers, router


def setup(
    *, endpoint: str | None = None, service_name: str | None = None, console: bool | None = None
) -> None:
    """Send telemetry to an OTLP endpoint or, with none, print each finished run as a tree.

    It is not needed once `OTEL_EXPORTER_OTLP_ENDPOINT` is set, but does at start-up the work that
    would otherwise fall on the first run. Providers that the application has set come first.

    Args:
        endpoint: The OTLP endpoint. By default, that of the `OTEL_EXPORTER_OTLP_*` variables.
        service_name: By default, `OTEL_SERVICE_NAME`.
        console: True prints the trees as well as exporting, and False never prints them.

    Raises:
        ValueError: If the endpoint or the protocol is invalid.

    Example:
        >>> roundtrace.setup(service_name="shop")
    """
    for option, value in ("endpoint", endpoint), ("service_name", service_name):
        if value is not None:
            require_text(option, value)
    exports = [destination("traces", endpoint), destination("metrics", endpoint)]
    if endpoint and any(application_providers()):
        warn_once("roundtrace uses the application's own providers ahead of setup(endpoint=...)")
    tree_printer = None
    if console or (console is None and not any(exports)):
        from roundtrace._export.console import printer

        tree_printer = printer
    router.configure(Setup(endpoint, service_name, tree_printer))


def flush(timeout: float = 5.0) -> bool:
    """Export what is waiting, as a serverless handler must before it returns.

    It never raises. A normal exit and SIGTERM both flush without it.

    Args:
        timeout: The longest wait, in seconds.

    Returns:
        Whether everything since the last flush was delivered in that time.

    Example:
        >>> roundtrace.flush(timeout=2)
        True
    """
    with contained("flushing"):
        return router.flush(timeout)
    return False
