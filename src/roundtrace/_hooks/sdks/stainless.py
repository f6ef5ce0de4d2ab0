"""The OpenAI and Anthropic SDKs, which come from one generator and share their plumbing.

Every call style passes through the client's `request` once, above the SDK's retries.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set, ValuesView
from functools import partial
from types import ModuleType
from typing import Any

from roundtrace._base.records import Endpoint
from roundtrace._base.safety import contained, report_fault
from roundtrace._formats.base import Format
from roundtrace._formats.fields import changed
from roundtrace._hooks.exchange import Exchange, begin
from roundtrace._hooks.httpx_responses import watch_bytes, watch_response
from roundtrace._hooks.patching import replace_method, require_attributes
from roundtrace._hooks.readers import Chunks, ServerSentEvents
from roundtrace._hooks.sending import Outgoing, argument, sending, sending_async, with_argument
from roundtrace._hooks.streams import Watch
from roundtrace._runtime.run import RunState

_PLACEHOLDERS = ("Omit", "NotGiven")
_PLAIN = frozenset({dict, list, str, int, float, bool, type(None)})


class Sdk(ABC):
    """What differs between the two SDKs."""

    formats: Mapping[str, Format]
    """By the path that a request is posted to."""
    _last_endpoint: tuple[object, Endpoint] = None, Endpoint("")

    @abstractmethod
    def endpoint(self, client: Any) -> Endpoint: ...

    def resume(self, run: RunState, path: str, stream: bool) -> Exchange | None:
        """The round that a request to any other path belongs to."""
        return None

    def patch(self, module: ModuleType) -> None:
        for client, wrap, is_async in ("Sync", sending, False), ("Async", sending_async, True):
            wrapper = wrap(self._intercept, partial(_follow, is_async))
            replace_method(module, f"{client}APIClient.request", wrapper)

    def _intercept(self, run: RunState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outgoing:
        try:
            stream = bool(kwargs.get("stream"))
            given = argument(args, kwargs, 2, "options")
            options = vars(given)
            path = options["url"].partition("?")[0]
            format_ = self.formats.get(path)
            if format_ is None or options["method"].lower() != "post":
                return args, kwargs, self.resume(run, path, stream)
            if not isinstance(options["json_data"], Mapping):
                return args, kwargs, None
            body = {**options["json_data"], **(options["extra_json"] or {})}
            # Turning a URL into text is slow, so the endpoint is kept while the URL object stays.
            url, (known_url, endpoint) = args[0].base_url, self._last_endpoint
            if url is not known_url:
                endpoint = self.endpoint(args[0])
                self._last_endpoint = url, endpoint
        except Exception as fault:
            report_fault("reading a request", fault)
            return args, kwargs, None

        drained = {}
        if not _PLAIN.issuperset(map(type, body.values())):
            body = {k: v for k, v in body.items() if type(v).__name__ not in _PLACEHOLDERS}
            drained = _drain(body, format_)
        exchange, changes = begin(run, format_, body, endpoint, stream)
        parsed = exchange if callable(options.get("post_parser")) and not stream else None
        if drained or changes or parsed:
            with contained("editing a request"):
                edited = _edited(given, drained | changes, parsed)
                args, kwargs = with_argument(args, kwargs, 2, "options", edited)
        return args, kwargs, exchange


def _drain(body: dict[str, Any], format_: Format) -> dict[str, Any]:
    """Reading an iterator empties it, so the SDK is given our list of its items instead.

    An exception from the iterator is the caller's own, and goes on to the caller.
    """
    drained = {}
    for key in format_.messages_key, "tools", "system":
        value = body.get(key)
        if type(value) not in _PLAIN and isinstance(value, (Iterator, ValuesView, Set)):
            drained[key] = body[key] = list(value)
    return drained


def _edited(options: Any, changes: dict[str, Any], parsed: Exchange | None) -> Any:
    options = copy.copy(options)
    if changes:
        options.json_data = changed(options.json_data, changes)
        if extra := options.extra_json:  # `extra_body` wins over the body.
            options.extra_json = {key: value for key, value in extra.items() if key not in changes}
    if parsed:
        parser = options.post_parser

        # `parse()` raises on a refused or cut reply, whose usage would be lost with it.
        def note_then_parse(reply: Any) -> Any:
            if not parsed.round.ended:
                parsed.received(reply)
            return parser(reply)

        options.post_parser = note_then_parse
    return options


def _follow(is_async: bool, exchange: Exchange, result: Any) -> None:
    fields = getattr(result, "__dict__", ())
    if "http_response" in fields:  # It is one of the two raw-response wrappers.
        watch_response(is_async, exchange, result.http_response)
    elif "is_stream_consumed" in fields:  # The caller asked for httpx's own response.
        watch_response(is_async, exchange, result)
    elif exchange.streamed:
        _watch_stream(exchange, result, is_async=is_async)
    else:
        exchange.finish_with(result)


def _watch_stream(exchange: Exchange, stream: Any, *, is_async: bool) -> None:
    is_sdks_own = type(stream).__module__.partition(".")[0] in ("openai", "anthropic")
    require_attributes(stream, "_iterator", "response")
    if is_sdks_own and "_iterator" in vars(stream) and hasattr(stream, "__stream__"):
        # The SDK's generator refers to its stream, and that cycle would hide a dropped stream from
        # us. The generator has not started, so a new one on a copy of the stream does the same.
        twin = copy.copy(stream)
        del twin._iterator
        source = twin.__stream__()
    else:
        source = stream._iterator
    watch = Watch(exchange)
    iterate = watch.iterate_async if is_async else watch.iterate
    stream._iterator = iterate(source, Chunks(exchange))
    # The stream helpers close the response and never the stream, and a proxy may read it itself.
    watch_bytes(watch, stream.response, partial(ServerSentEvents, exchange), is_async=is_async)
    watch.end_on_drop(stream)
