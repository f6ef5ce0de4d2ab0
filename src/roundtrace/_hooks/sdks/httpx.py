"""Any client that posts a known wire format through httpx: LiteLLM, mistralai, ollama, your own.

Reading the wire gives the usage that the provider reported, where a client may estimate it.
"""

from functools import partial
from types import ModuleType
from typing import Any

from roundtrace._base.safety import contained, report_fault
from roundtrace._hooks.exchange import Exchange
from roundtrace._hooks.patching import is_hooked, replace_method
from roundtrace._hooks.routes import begin_post, is_signed, routes_to
from roundtrace._hooks.sending import Outgoing, sending, sending_async
from roundtrace._hooks.streams import watch_response
from roundtrace._runtime.run import RunState

# These SDKs send requests while their streams are read, which their own hooks have counted.
_SDKS_BY_AGENT = {
    "google-genai-sdk/": "google.genai.models",
    "Anthropic/": "anthropic._base_client",
}


def patch(module: ModuleType) -> None:
    for client, wrap, is_async in ("", sending, False), ("Async", sending_async, True):
        replace_method(module, f"{client}Client.send", wrap(_intercept, partial(_follow, is_async)))


def _is_counted_by_its_sdk(request: Any) -> bool:
    agent = request.headers.get("user-agent", "")
    is_sdks = any(name in agent and is_hooked(hook) for name, hook in _SDKS_BY_AGENT.items())
    return is_sdks and request.url.path.endswith(("GenerateContent", "/v1/messages"))


def _content(request: Any) -> bytes | None:
    try:
        content: bytes = request.content
    except RuntimeError:  # The body is an iterator, which we must not use up.
        return None
    return content


def _intercept(run: RunState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outgoing:
    try:
        request = kwargs["request"] if "request" in kwargs else args[1]
        routes = request.method == "POST" and routes_to(str(request.url))
        if not routes or _is_counted_by_its_sdk(request):
            return args, kwargs, None
        content, editable = _content(request), not is_signed(request.headers.items())
    except Exception as fault:
        report_fault("reading a request", fault)
        return args, kwargs, None
    exchange, edited = begin_post(
        run, routes, content, editable=editable, is_read_by_caller=bool(kwargs.get("stream"))
    )
    if edited:
        with contained("editing a request"):
            headers = request.headers.copy()
            headers.pop("content-length", None)
            copy = type(request)(
                "POST", request.url, headers=headers, content=edited, extensions=request.extensions
            )
            if "request" in kwargs:
                kwargs = {**kwargs, "request": copy}
            else:
                args = (args[0], copy, *args[2:])
    return args, kwargs, exchange


def _follow(is_async: bool, exchange: Exchange, response: Any) -> None:
    exchange.status = response.status_code
    watch_response(is_async, exchange, response)
