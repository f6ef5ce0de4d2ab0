"""Follows an httpx response without reading it: the caller does that, or does not."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .exchange import Exchange
from .readers import Compressed, Reader, reader_for
from .streams import Watch, read_at_once


def _has_been_read(response: Any) -> bool:
    try:
        _ = response.content
    except RuntimeError:  # httpx raises ResponseNotRead.
        return False
    return True


def watch_response(is_async: bool, exchange: Exchange, response: Any) -> None:
    reader = reader_for(exchange, response.headers.get("content-type", ""))
    if _has_been_read(response) and not (exchange.streamed and exchange.can_hide_chunks):
        read_at_once(exchange, reader, response.content)
        return
    watch = Watch(exchange)
    watch_bytes(watch, response, lambda: reader, is_async=is_async)
    watch.end_on_drop(response)


def watch_bytes(
    watch: Watch, response: Any, get_reader: Callable[[], Reader], *, is_async: bool
) -> None:
    """Every way of reading a response goes through one of two methods."""
    decoded, raw = ("aiter_bytes", "aiter_raw") if is_async else ("iter_bytes", "iter_raw")
    exchange = watch.exchange

    def read(original: Callable[..., Any], is_raw: bool, /, *args: Any, **kwargs: Any) -> Any:
        vars(response).pop(raw, None)  # The other method calls it, and must not be watched twice.
        pieces = original(*args, **kwargs)
        if not exchange.round.idle:  # An SDK's stream is reading, and we watch its chunks.
            return pieces
        reader, headers = get_reader(), response.headers
        if is_raw and ("content-encoding" in headers or "content-length" in headers):
            exchange.hides_usage = False  # These bytes must match the response's headers.
        if is_raw and "content-encoding" in headers:
            reader = Compressed(exchange, reader, response)
        watch.end_on_drop(response)
        return (watch.iterate_async if is_async else watch.iterate)(pieces, reader)

    for method in decoded, raw:
        watch.override(response, method, partial(read, getattr(response, method), method == raw))
    watch.end_on_close(response, "aclose" if is_async else "close")
