"""lm15, the model client inside DSPy, which has an HTTP transport of its own."""

from dataclasses import replace
from types import ModuleType
from typing import Any

from roundtrace._base.safety import contained, report_fault
from roundtrace._hooks.exchange import Exchange
from roundtrace._hooks.patching import replace_method, require_attributes
from roundtrace._hooks.readers import reader_for
from roundtrace._hooks.routes import begin_post, is_signed, routes_to
from roundtrace._hooks.sending import Outgoing, sending, sending_async
from roundtrace._hooks.streams import Watch
from roundtrace._runtime.run import RunState


def patch(module: ModuleType) -> None:
    if module.__name__.endswith("_async"):
        replace_method(
            module, "StdlibAsyncTransport._do_stream", sending_async(_intercept, _follow)
        )
    else:
        replace_method(module, "StdlibTransport.stream", sending(_intercept, _follow))


def _intercept(run: RunState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outgoing:
    try:
        transport, request = args
        routes = request.method == "POST" and routes_to(request.url)
        if not routes:
            return args, kwargs, None
        content, editable = request.body, not is_signed(request.headers)
    except Exception as fault:
        report_fault("reading a request", fault)
        return args, kwargs, None
    exchange, edited = begin_post(run, routes, content, editable=editable, is_read_by_caller=True)
    if edited:
        with contained("editing a request"):
            headers = [pair for pair in request.headers if pair[0].lower() != "content-length"]
            args = transport, replace(request, headers=headers, body=edited)
    return args, kwargs, exchange


def _follow(exchange: Exchange, response: Any) -> None:
    require_attributes(response, "_chunks")
    exchange.status = response.status
    watch, reader = Watch(exchange), reader_for(exchange, response.header("content-type") or "")
    if hasattr(response, "aclose"):
        response._chunks = watch.iterate_async(response._chunks, reader)
        watch.end_on_aclose(response)
    else:
        response._chunks = watch.iterate(response._chunks, reader)
        watch.end_on_close(response)
    watch.end_on_drop(response)
