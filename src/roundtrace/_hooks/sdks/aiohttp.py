"""Any client that posts a known wire format through aiohttp."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from roundtrace._base.values import DICTS
from roundtrace._hooks.exchange import Exchange
from roundtrace._hooks.patching import replace_method
from roundtrace._hooks.posts import Post, posting
from roundtrace._hooks.readers import Reader, reader_for
from roundtrace._hooks.sending import Arguments, argument, sending_async
from roundtrace._hooks.streams import Watch, read_at_once
from roundtrace._runtime.round import Round


def patch(module: ModuleType) -> None:
    replace_method(module, "ClientSession._request", sending_async(posting(_read), _follow))


def _read(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Post | None:
    given = kwargs.get("headers") or {}
    if argument(args, kwargs, 1, "method").upper() != "POST" or isinstance(given, Iterator):
        return None  # Reading an iterator of headers would use it up.
    session, key = args[0], "data" if kwargs.get("json") is None else "json"
    try:
        url = session._build_url(argument(args, kwargs, 2, "str_or_url"))
    except (TypeError, ValueError):  # aiohttp will report this.
        return None
    headers = type(session.headers)(given)
    is_form = key == "data" and isinstance(kwargs.get(key), DICTS)

    def with_content(edited: Any) -> Arguments:
        headers.popall("content-length", None)
        return args, {**kwargs, key: edited, "headers": headers}

    all_headers = [*session.headers.items(), *headers.items()]
    return Post(str(url), all_headers, None if is_form else kwargs.get(key), with_content)


class _Tap(deque[bytes]):
    """Takes the place of a body's buffer, as the caller has too many ways of reading that."""

    def __init__(self, round_: Round, reader: Reader) -> None:
        self._round, self._reader = round_, reader

    def append(self, piece: bytes, /) -> None:
        super().append(piece)
        self._round.active_at = time.time_ns()
        if not self._reader.skim(piece):
            self._reader.read(piece)


def _follow(exchange: Exchange, response: Any) -> None:
    exchange.status, body = response.status, response.content
    reader = reader_for(exchange, response.headers.get("content-type", ""))
    if body.is_eof():  # A middleware may have read the body already.
        read_at_once(exchange, reader, response._body or b"".join(getattr(body, "_buffer", ())))
        return
    watch, tap = Watch(exchange), _Tap(exchange.round, reader)
    for piece in body._buffer:
        tap.append(piece)
    body._buffer = tap

    def at_the_end() -> None:
        reader.flush()
        watch.end(None)

    def leave(original: Callable[[], Any]) -> Any:
        watch.end(body.exception() or GeneratorExit())
        return original()

    body.on_eof(at_the_end)
    for method in "close", "release":
        watch.override(response, method, partial(leave, getattr(response, method)))
    watch.end_on_drop(response)
