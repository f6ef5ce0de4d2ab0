"""lm15, the model client inside DSPy, which has an HTTP transport of its own."""

from dataclasses import replace
from types import ModuleType
from typing import Any

from roundtrace._hooks.exchange import Exchange
from roundtrace._hooks.patching import replace_method, require_attributes
from roundtrace._hooks.posts import Post, posting
from roundtrace._hooks.readers import reader_for
from roundtrace._hooks.sending import Arguments, sending, sending_async
from roundtrace._hooks.streams import Watch


def patch(module: ModuleType) -> None:
    if module.__name__.endswith("_async"):
        method, wrap = "StdlibAsyncTransport._do_stream", sending_async
    else:
        method, wrap = "StdlibTransport.stream", sending
    replace_method(module, method, wrap(posting(_read), _follow))


def _read(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Post | None:
    transport, request = args
    if request.method != "POST":
        return None

    def with_content(edited: bytes) -> Arguments:
        headers = [pair for pair in request.headers if pair[0].lower() != "content-length"]
        return (transport, replace(request, headers=headers, body=edited)), kwargs

    return Post(request.url, request.headers, request.body, with_content, can_hide_chunks=True)


def _follow(exchange: Exchange, response: Any) -> None:
    require_attributes(response, "_chunks")
    exchange.status = response.status
    watch, reader = Watch(exchange), reader_for(exchange, response.header("content-type") or "")
    if hasattr(response, "aclose"):
        response._chunks = watch.iterate_async(response._chunks, reader)
        watch.end_on_close(response, "aclose")
    else:
        response._chunks = watch.iterate(response._chunks, reader)
        watch.end_on_close(response)
    watch.end_on_drop(response)
