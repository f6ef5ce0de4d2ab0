"""LiteLLM's own HTTP client, which it uses for the providers whose SDKs it bypasses.

Reading the provider's wire format gives the reported usage, where LiteLLM may estimate it.
"""

import json
import re
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from roundtrace._base.safety import contained, report_fault
from roundtrace._formats.anthropic_messages import MESSAGES
from roundtrace._formats.base import Format, changed
from roundtrace._formats.bedrock_converse import CONVERSE
from roundtrace._formats.google_generate import GENERATE_WIRE
from roundtrace._formats.openai_chat import CHAT
from roundtrace._formats.openai_responses import RESPONSES
from roundtrace._hooks.endpoints import endpoint_at
from roundtrace._hooks.exchange import begin
from roundtrace._hooks.patching import replace_method
from roundtrace._hooks.sending import Outgoing, sending, sending_async
from roundtrace._hooks.streams import watch_response
from roundtrace._runtime.run import RunState

# Each route has the end of a path, which may name the model, then the format, and then the
# provider to assume if the host is not one that we know.
_ROUTES: list[tuple[re.Pattern[str], Format, str]] = [
    (re.compile(pattern), format_, provider)
    for pattern, format_, provider in (
        (r"/chat/completions$", CHAT, "openai"),
        (r"/responses$", RESPONSES, "openai"),
        (r"/v1/messages$", MESSAGES, "anthropic"),
        (r"/anthropic/models/([^/:]+):(?:streamR|r)awPredict$", MESSAGES, "gcp.vertex_ai"),
        (
            r"/model/([^/]*anthropic\.[^/]+)/invoke(?:-with-response-stream)?$",
            MESSAGES,
            "aws.bedrock",
        ),
        (r"/([^/:]+):(?:streamG|g)enerateContent$", GENERATE_WIRE, "gcp.gemini"),
        (r"/model/(.+)/converse(?:-stream)?$", CONVERSE, "aws.bedrock"),
    )
]
_STREAMING_PATH = re.compile(r"(:stream\w+|-stream)$")


def patch(module: ModuleType) -> None:
    for handler, wrap, is_async in ("", sending, False), ("Async", sending_async, True):
        wrapper = wrap(_intercept, partial(watch_response, is_async))
        replace_method(module, f"{handler}HTTPHandler.post", wrapper)


def _intercept(run: RunState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outgoing:
    try:
        url = str(kwargs["url"] if "url" in kwargs else args[1]).partition("?")[0]
        routes = ((m, form, name) for pattern, form, name in _ROUTES if (m := pattern.search(url)))
        route = next(routes, None)
        carrier = next((key for key in ("json", "data", "content") if kwargs.get(key)), "json")
        if route is None or not isinstance(kwargs.get(carrier), (dict, str, bytes)):
            return args, kwargs, None
        match, format_, provider = route
        sent = kwargs[carrier] if isinstance(kwargs[carrier], dict) else json.loads(kwargs[carrier])
        model = unquote(match[1]) if match.groups() else None
        body = {**sent, "model": model, "modelId": model} if model else sent
        stream = body.get("stream") is True or bool(_STREAMING_PATH.search(url))
        headers = kwargs.get("headers") or {}
        editable = not _is_signed(headers)
        endpoint = endpoint_at(url[: match.start()], provider)
    except Exception as fault:
        report_fault("reading a request", fault)
        return args, kwargs, None
    exchange, changes = begin(run, format_, body, endpoint, stream, editable=editable)
    if changes:
        with contained("editing a request"):
            edited = changed(sent, changes)
            content = edited if sent is kwargs[carrier] else json.dumps(edited)
            kept = {
                name: value for name, value in headers.items() if name.lower() != "content-length"
            }
            kwargs = {**kwargs, carrier: content, "headers": kept}
    return args, kwargs, exchange


def _is_signed(headers: Mapping[str, str]) -> bool:
    """A signature, such as AWS's, covers the body, which therefore must stay as it is."""
    return any(
        k.lower() == "authorization" and str(v).startswith(("AWS4", "Signature"))
        for k, v in headers.items()
    )
