"""Any client that posts a known wire format through requests."""

import sys
from types import ModuleType
from typing import Any

from roundtrace._hooks.exchange import Exchange
from roundtrace._hooks.patching import replace_method
from roundtrace._hooks.posts import Post, posting
from roundtrace._hooks.readers import reader_for
from roundtrace._hooks.sending import Arguments, argument, sending, with_argument
from roundtrace._hooks.streams import Watch, read_at_once


def patch(module: ModuleType) -> None:
    replace_method(module, "Session.send", sending(posting(_read), _follow))


def _read(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Post | None:
    request = argument(args, kwargs, 1, "request")
    if request.method != "POST":
        return None

    def with_content(edited: bytes) -> Arguments:
        copy = request.copy()
        copy.body = edited
        copy.prepare_content_length(edited)
        return with_argument(args, kwargs, 1, "request", copy)

    return Post(request.url, request.headers.items(), request.body, with_content)


def _follow(exchange: Exchange, response: Any) -> None:
    exchange.status = response.status_code
    reader = reader_for(exchange, response.headers.get("content-type", ""))
    if response._content is not False:
        read_at_once(exchange, reader, response.content or b"")
        return
    watch, original = Watch(exchange), response.iter_content
    decode = sys.modules["requests.utils"].stream_decode_response_unicode

    def iter_content(chunk_size: int | None = 1, decode_unicode: bool = False) -> Any:
        pieces = watch.iterate(original(chunk_size), reader)
        return decode(pieces, response) if decode_unicode else pieces

    watch.override(response, "iter_content", iter_content)
    watch.end_on_close(response)
    watch.end_on_drop(response)
