"""Reads the standard variables that say where OTLP goes. No error here quotes an endpoint."""

import os
from typing import Literal, NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from roundtrace._base.safety import warn_once

Signal = Literal["traces", "metrics"]

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PROTOCOLS = {"grpc": "grpc", "http/protobuf": "http/protobuf", "http": "http/protobuf"}


class Destination(NamedTuple):
    """Where one signal goes."""

    protocol: str
    url: str
    login: str | None = None
    """The `user:password` that the endpoint was given with, which `url` leaves out."""

    @property
    def shown(self) -> str:
        """The URL without its query, which may hold a key."""
        return self.url.partition("?")[0]


def variable(name: str) -> str:
    """An environment variable, without the quotes that Docker's --env-file keeps."""
    value = os.environ.get(name, "").strip()
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1].strip() if is_quoted else value


def setting(signal: Signal, name: str) -> str:
    """An OTLP setting, such as `HEADERS`: the signal's own, or else the one for all signals."""
    own = variable(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
    return own or variable(f"OTEL_EXPORTER_OTLP_{name}")


def sdk_is_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def endpoint_is_set() -> bool:
    return any(
        variable(f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT") for signal in ("", "TRACES_", "METRICS_")
    )


def has_own_endpoint(signal: Signal) -> bool:
    return bool(variable(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT"))


def exporters_named(signal: Signal) -> list[str]:
    """The list in `OTEL_TRACES_EXPORTER` or `OTEL_METRICS_EXPORTER`."""
    named = variable(f"OTEL_{signal.upper()}_EXPORTER").lower() or "otlp"
    return [name.strip() for name in named.split(",")]


def _wants_otlp(signal: Signal) -> bool:
    named = exporters_named(signal)
    if others := [name for name in named if name != "none" and not name.startswith("otlp")]:
        warn_once(
            f"roundtrace's own providers have no {others[0]!r} exporter for {signal}; "
            "set up a provider in the application, or run it under opentelemetry-instrument"
        )
    return any(name.startswith("otlp") for name in named)


def _split(given: str) -> SplitResult:
    try:
        parts = urlsplit(given if "://" in given else f"//{given}")
    except ValueError:
        raise ValueError("the OTLP endpoint is not a URL") from None
    # A password with one of these characters would be taken for the host, and shown as one.
    if "@" in parts.path + parts.query + parts.fragment:
        raise ValueError(
            "the OTLP endpoint has an @ after its host: in a password, write / ? and # as "
            "%2F %3F and %23, and elsewhere write @ as %40"
        )
    try:
        _ = parts.port
    except ValueError:
        raise ValueError("the OTLP endpoint's port must be a number up to 65535") from None
    return parts


def destination(signal: Signal, endpoint: str | None = None) -> Destination | None:
    """Where one signal goes. `endpoint` stands in for the endpoint variables."""
    given = (endpoint or "").strip() or setting(signal, "ENDPOINT")
    if not given or not _wants_otlp(signal):
        return None
    parts = _split(given)
    login, _, address = parts.netloc.rpartition("@")
    parts = parts._replace(netloc=address)

    named = setting(signal, "PROTOCOL").lower() or ("grpc" if parts.port == 4317 else "http")
    protocol = _PROTOCOLS.get(named)
    if protocol is None:
        raise ValueError(f"the OTLP protocol must be grpc or http/protobuf; got {named!r}")
    if not parts.scheme and parts.hostname in _LOOPBACK:
        parts = parts._replace(scheme="http")

    if not parts.scheme and protocol == "grpc":
        url = address  # The exporter's own rule applies: TLS, unless it is told otherwise.
    elif parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("the OTLP endpoint must start with http:// or https:// and name a host")
    elif protocol == "grpc":
        url = f"{parts.scheme}://{address}"
    elif has_own_endpoint(signal) and not endpoint:
        url = parts.geturl()
    else:
        base = parts.path.rstrip("/").removesuffix("/v1/traces").removesuffix("/v1/metrics")
        url = parts._replace(path=f"{base}/v1/{signal}").geturl()
    return Destination(protocol, url, unquote(login) or None)
