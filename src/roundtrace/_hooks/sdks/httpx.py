"""Any client that posts a known wire format through httpx: LiteLLM, mistralai, ollama, your own.

Reading the wire gives the usage that the provider reported, where a client may estimate it.
"""

from functools import partial
from types import ModuleType
from typing import Any

from roundtrace._hooks.exchange import Exchange
from roundtrace._hooks.httpx_responses import watch_response
from roundtrace._hooks.patching import replace_method
from roundtrace._hooks.posts import Post, posting
from roundtrace._hooks.sending import Arguments, argument, sending, sending_async, with_argument


def patch(module: ModuleType) -> None:
    for client, wrap, is_async in ("", sending, False), ("Async", sending_async, True):
        wrapper = wrap(posting(_read), partial(_follow, is_async))
        replace_method(module, f"{client}Client.send", wrapper)


def _read(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Post | None:
    request = argument(args, kwargs, 1, "request")
    if request.method != "POST":
        return None
    try:
        content = request.content
    except RuntimeError:  # The body is an iterator.
        content = None

    def with_content(edited: bytes) -> Arguments:
        headers = request.headers.copy()
        headers.pop("content-length", None)
        copy = type(request)(
            "POST", request.url, headers=headers, content=edited, extensions=request.extensions
        )
        return with_argument(args, kwargs, 1, "request", copy)

    is_left_unread = bool(kwargs.get("stream"))
    return Post(str(request.url), request.headers.items(), content, with_content, is_left_unread)


def _follow(is_async: bool, exchange: Exchange, response: Any) -> None:
    exchange.status = response.status_code
    watch_response(is_async, exchange, response)
