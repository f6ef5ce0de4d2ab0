"""The OpenAI and Anthropic SDKs, which come from one generator and share their plumbing.

Every call style passes through the client's `request` once, above the SDK's retries.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set, ValuesView
from functools import partial
from types import ModuleType
from typing import Any

from .._formats.base import Format
from .._records import Endpoint
from .._safety import contained
from .._state import RunState
from .exchange import Exchange, begin
from .patching import replace_method
from .readers import Chunks
from .sending import Call, sending, sending_async
from .streams import Watch, watch_response


class Sdk(ABC):
    formats: Mapping[str, Format]
    """By the path that a request is posted to."""
    _last_endpoint: tuple[object, Endpoint] = None, Endpoint("")

    @abstractmethod
    def endpoint(self, client: Any) -> Endpoint: ...

    def resume(self, run: RunState, path: str) -> Exchange | None:
        """The round that a request to any other path belongs to."""
        return None

    def patch(self, module: ModuleType) -> None:
        replace_method(module, "SyncAPIClient.request", sending(partial(self._intercept, False)))
        replace_method(
            module, "AsyncAPIClient.request", sending_async(partial(self._intercept, True))
        )

    def _endpoint_of(self, client: Any) -> Endpoint:
        # Spelling out a URL is slow, and a client keeps its URL object until it gets another.
        url, (known_url, endpoint) = client.base_url, self._last_endpoint
        if url is not known_url:
            endpoint = self.endpoint(client)
            self._last_endpoint = url, endpoint
        return endpoint

    def _intercept(
        self, is_async: bool, run: RunState, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        stream = bool(kwargs.get("stream"))
        follow = partial(_follow, stream=stream, is_async=is_async)
        format_ = None
        with contained("reading a request"):
            options = kwargs["options"] if "options" in kwargs else args[2]
            path = options.url.partition("?")[0]
            if options.method.lower() != "post" or path not in self.formats:
                return (
                    Call(args, kwargs, self.resume(run, path), follow)
                    if run.queued_rounds
                    else None
                )
            if isinstance(options.json_data, (dict, Mapping)):
                body = {**options.json_data, **(options.extra_json or {})}
                endpoint = self._endpoint_of(args[0])
                format_ = self.formats[path]
        if format_ is None:
            return None

        # Reading an iterator empties it, so the SDK gets our list. What it raises is the caller's.
        drained = {}
        for key in format_.messages_key, "tools", "system":
            if type(body.get(key)) not in _NEVER_ITERATORS and isinstance(
                body[key], (Iterator, ValuesView, Set)
            ):
                drained[key] = body[key] = list(body[key])
        exchange, changes = begin(run, format_, body, endpoint, stream=stream)
        parsed = None if stream or not callable(getattr(options, "post_parser", None)) else exchange
        if drained or changes or parsed:
            with contained("editing a request"):
                edited = _edited(options, drained | changes, parsed)
                if "options" in kwargs:
                    kwargs = {**kwargs, "options": edited}
                else:
                    args = (*args[:2], edited, *args[3:])
        return Call(args, kwargs, exchange, follow)


_NEVER_ITERATORS = (list, str, type(None))


def _edited(options: Any, changes: dict[str, Any], parsed: Exchange | None) -> Any:
    options, parser = copy.copy(options), options.post_parser
    if changes:
        options.json_data = {**options.json_data, **changes}
        if extra := options.extra_json:  # `extra_body` wins over the body
            options.extra_json = {key: changes.get(key, value) for key, value in extra.items()}
    if parsed:
        # `parse()` raises on a refused or cut reply, whose usage would be lost with it.
        def note_then_parse(reply: Any) -> Any:
            if not parsed.round.ended:
                parsed.received(reply)
            return parser(reply)

        options.post_parser = note_then_parse
    return options


def _follow(exchange: Exchange, result: Any, *, stream: bool, is_async: bool) -> None:
    fields = getattr(result, "__dict__", ())
    if "http_response" in fields:  # either raw-response wrapper
        watch_response(exchange, result.http_response, stream=stream, is_async=is_async)
    elif "is_stream_consumed" in fields:  # cast_to=httpx.Response
        watch_response(exchange, result, stream=stream, is_async=is_async)
    elif stream:
        _watch_stream(exchange, result, is_async=is_async)
    else:
        exchange.finish_with(result)


def _watch_stream(exchange: Exchange, stream: Any, *, is_async: bool) -> None:
    is_sdks_own = type(stream).__module__.partition(".")[0] in ("openai", "anthropic")
    if is_sdks_own and "_iterator" in vars(stream):
        # This generator refers to its stream, and the cycle would hide a dropped stream from us
        # until some later garbage collection. It has not started, so one on a twin does the same.
        del stream._iterator
        source = copy.copy(stream).__stream__()
    else:
        source = stream._iterator
    watch = Watch(exchange)
    stream._iterator = (watch.iterate_async if is_async else watch.iterate)(
        source, Chunks(exchange)
    )
    # The stream helpers close the response, and never the stream.
    (watch.end_on_aclose if is_async else watch.end_on_close)(stream.response)
    watch.end_on_drop(stream)
