"""Reads the standard variables that say where OTLP goes."""

import os
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

Signal = Literal["traces", "metrics"]

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PROTOCOLS = {"grpc": "grpc", "http/protobuf": "http/protobuf", "http": "http/protobuf"}


class Destination(NamedTuple):
    protocol: str
    url: str


def _variable(name: str) -> str:
    # Docker's --env-file keeps the quotes that a shell would remove.
    return os.environ.get(name, "").strip().strip("\"'")


def endpoint_is_set() -> bool:
    return any(
        _variable(f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT") for signal in ("", "TRACES_", "METRICS_")
    )


def destination(signal: Signal, endpoint: str | None = None) -> Destination | None:
    """Where one signal goes. `endpoint` stands in for the endpoint variables."""
    prefix = f"OTEL_EXPORTER_OTLP_{signal.upper()}"
    own = "" if endpoint else _variable(f"{prefix}_ENDPOINT")
    given = own or (endpoint or "").strip() or _variable("OTEL_EXPORTER_OTLP_ENDPOINT")
    if not given or _variable(f"OTEL_{signal.upper()}_EXPORTER").lower() == "none":
        return None
    try:
        parts = urlsplit(given if "://" in given else f"//{given}")
        port = parts.port
    except ValueError as error:
        raise ValueError(f"the OTLP endpoint is not a URL: {error}") from None

    named = _variable(f"{prefix}_PROTOCOL") or _variable("OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = _PROTOCOLS.get(named.lower() or ("grpc" if port == 4317 else "http"))
    if protocol is None:
        raise ValueError(f"the OTLP protocol must be grpc or http/protobuf; got {named!r}")
    if not parts.scheme and parts.hostname in _LOOPBACK:
        parts = parts._replace(scheme="http")
    if not parts.scheme and protocol == "grpc":
        return Destination(
            protocol, given
        )  # the exporter's own rule applies: TLS unless told not to
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("the OTLP endpoint must start with http:// or https:// and name a host")
    if protocol != "grpc" and not own:
        base = parts.path.rstrip("/").removesuffix("/v1/traces").removesuffix("/v1/metrics")
        parts = parts._replace(path=f"{base}/v1/{signal}")
    return Destination(protocol, parts.geturl())
