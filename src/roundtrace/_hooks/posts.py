"""Begins the exchange of a model call that we see only as an HTTP request."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from roundtrace._base.safety import contained, report_fault
from roundtrace._base.values import DICTS
from roundtrace._formats.fields import Fields, changed
from roundtrace._formats.usage_only import OTHER_TEXT
from roundtrace._runtime.run import RunState

from .exchange import Exchange, begin
from .patching import is_hooked
from .readers import parsed
from .routes import Route, routes_to
from .sending import Arguments, Intercept, Outgoing

# These SDKs send requests while their streams are read, which their own hooks have counted.
_SDKS_BY_AGENT = {
    "google-genai-sdk/": "google.genai.models",
    "Anthropic/": "anthropic._base_client",
}


class Post(NamedTuple):
    """A POST that a client is about to send."""

    url: str
    headers: Iterable[tuple[str, str]]
    content: Any
    """Bytes or text, or a dict that the client will write as JSON. Nothing else is touched."""
    with_content: Callable[[Any], Arguments]
    """Gives the client's arguments for the same request with another body, of the same kind."""
    can_hide_chunks: bool = False
    """The caller will read the reply through us, so we may ask a stream for its usage."""


def posting(read: Callable[[tuple[Any, ...], dict[str, Any]], Post | None]) -> Intercept:
    """`read` is given a client's arguments. It gives None for a request that is no POST."""

    def intercept(run: RunState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outgoing:
        try:
            post = read(args, kwargs)
            if post is None or not (routes := routes_to(post.url)):
                return args, kwargs, None
            headers = {str(name).lower(): str(value) for name, value in post.headers}
            if _is_counted_by_its_sdk(post.url, headers):
                return args, kwargs, None
        except Exception as fault:
            report_fault("reading a request", fault)
            return args, kwargs, None
        exchange, edited = begin_post(
            run, routes, post.content, not _is_signed(headers), post.can_hide_chunks
        )
        if edited:
            with contained("editing a request"):
                args, kwargs = post.with_content(edited)
        return args, kwargs, exchange

    return intercept


def _is_counted_by_its_sdk(url: str, headers: dict[str, str]) -> bool:
    agent = headers.get("user-agent", "")
    is_sdks = any(name in agent and is_hooked(hook) for name, hook in _SDKS_BY_AGENT.items())
    return is_sdks and url.partition("?")[0].endswith(("GenerateContent", "/v1/messages"))


def _is_signed(headers: dict[str, str]) -> bool:
    """A signature, such as AWS's, covers the body, which therefore must stay as it is."""
    return headers.get("authorization", "").startswith(("AWS4", "Signature", "HMAC")) or any(
        name.endswith(("signature", "digest", "-md5", "-sha256")) for name in headers
    )


def _fitting(routes: list[Route], body: Fields | None) -> Route | None:
    for route in routes:
        keys, fields = route.body_keys, body or {}
        has_a_model = route.model or route.endpoint.is_known or isinstance(fields.get("model"), str)
        if has_a_model and not (keys and fields.keys().isdisjoint(keys)):
            return route
    is_unreadable = body is None and routes and routes[0].endpoint.is_known
    return routes[0]._replace(format=OTHER_TEXT) if is_unreadable else None


def begin_post(
    run: RunState,
    routes: list[Route],
    content: Any,
    editable: bool = True,
    can_hide_chunks: bool = True,
) -> tuple[Exchange | None, Any]:
    """The exchange, if it is a model call, and the body to send in place of `content`, if any."""
    given = parsed(content or b"{}") if isinstance(content, bytes | bytearray | str) else content
    # Otherwise the body is compressed, is a form, or is an iterator that we must not use up.
    readable = given if isinstance(given, DICTS) else None
    if (route := _fitting(routes, readable)) is None:
        return None, None
    (format_, endpoint, model, is_stream, _), sent = route, readable or {}
    body = {"model": model, **sent, "modelId": model} if model else sent
    stream = is_stream or body.get("stream", format_.streams_lines) is True
    exchange, changes = begin(
        run, format_, body, endpoint, stream, editable and bool(sent), can_hide_chunks
    )
    if not changes:
        return exchange, None
    edited = changed(sent, changes)
    return exchange, edited if given is content else json.dumps(edited).encode()
