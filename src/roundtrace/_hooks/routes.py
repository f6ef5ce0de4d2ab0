"""Tells from an HTTP request whether it is a model call, and in which format."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from roundtrace._base.records import Endpoint
from roundtrace._formats.anthropic_messages import MESSAGES
from roundtrace._formats.base import Fields, Format, changed
from roundtrace._formats.bedrock_converse import CONVERSE
from roundtrace._formats.google_generate import GENERATE_WIRE
from roundtrace._formats.ollama import OLLAMA
from roundtrace._formats.openai_chat import CHAT
from roundtrace._formats.openai_responses import RESPONSES
from roundtrace._formats.usage_only import COMPACTION, EMBEDDINGS, MEDIA, OTHER_TEXT
from roundtrace._runtime.run import RunState

from .endpoints import endpoint_at
from .exchange import Exchange, begin
from .readers import parsed

_INVOKE = r"/invoke(?:-with-response-stream)?"
# Each route has the end of a path, which may name the model; the format; the provider to assume
# if we do not know the host; and the keys of which the body must have one, as any service may have
# a path such as /responses.
_ROUTES: tuple[tuple[str, Format, str, tuple[str, ...]], ...] = (
    (r"/deployments/([^/]+)/chat/completions", CHAT, "azure.ai.openai", ("messages",)),
    (r"/(?:chat|agents)/completions", CHAT, "openai", ("messages",)),
    (r"/serving-endpoints/([^/]+)/invocations", CHAT, "databricks", ("messages",)),
    (r"/responses", RESPONSES, "openai", ("input", "prompt", "previous_response_id")),
    (r"/v1/messages", MESSAGES, "anthropic", ("messages",)),
    (
        r"/anthropic/models/([^/:]+):(?:streamR|r)awPredict",
        MESSAGES,
        "gcp.vertex_ai",
        ("messages",),
    ),
    (rf"/model/(.*anthropic\..+?){_INVOKE}", MESSAGES, "aws.bedrock", ("messages",)),
    (rf"/model/(arn.+?){_INVOKE}", MESSAGES, "aws.bedrock", ("anthropic_version",)),
    (r"/([^/:]+):(?:streamG|g)enerateContent", GENERATE_WIRE, "gcp.gemini", ("contents",)),
    (r"/model/(.+)/converse(?:-stream)?", CONVERSE, "aws.bedrock", ()),
    (r"/api/(?:chat|generate)", OLLAMA, "ollama", ("messages", "prompt")),
    (r"/api/embed(?:dings)?", EMBEDDINGS, "ollama", ("input", "prompt")),
    (r"/deployments/([^/]+)/embeddings", EMBEDDINGS, "azure.ai.openai", ("input",)),
    (r"/embeddings", EMBEDDINGS, "openai", ("input",)),
    (r"/([^/:]+):(?:embedContent|batchEmbedContents)", EMBEDDINGS, "gcp.gemini", ()),
    (r"/models/([^/:]*embedding[^/:]*):predict", EMBEDDINGS, "gcp.vertex_ai", ()),
    (rf"/model/(.*embed.*?){_INVOKE}", EMBEDDINGS, "aws.bedrock", ()),
    (r"/v[12]/embed", EMBEDDINGS, "cohere", ("texts", "inputs")),
    (r"/responses/compact", COMPACTION, "openai", ("input", "previous_response_id")),
    (r"/completions", OTHER_TEXT, "openai", ("prompt",)),
    (r"/v[12]/chat", OTHER_TEXT, "cohere", ("messages", "message")),
    (r"/v\d\w*/interactions", OTHER_TEXT, "gcp.gemini", ("input",)),
    (r"/v1/conversations", OTHER_TEXT, "mistral", ("inputs",)),
    (r"/publishers/[^/]+/models/([^/:]+):\w*[pP]redict\w*", OTHER_TEXT, "gcp.vertex_ai", ()),
    (rf"/model/([\w-]+\.[^/]+|arn.+?){_INVOKE}", OTHER_TEXT, "aws.bedrock", ()),
    (r"/(?:images/(?:generations|edits|variations)|audio/\w+|videos|rerank|ocr)", MEDIA, "", ()),
)
_STREAMING_PATH = re.compile(r"(:stream\w+|-stream)$")


class Route(NamedTuple):
    """What a URL says of a call."""

    format: Format
    endpoint: Endpoint
    model: str | None
    is_stream: bool
    body_keys: tuple[str, ...]


@lru_cache(maxsize=256)
def routes_to(url: str) -> list[Route]:
    """The model calls that a POST to this URL may be, the likeliest first."""
    parts, found = urlsplit(url), []
    path, (version, *_) = parts.path.rstrip("/"), parse_qs(parts.query).get("api-version", [None])
    for pattern, format_, provider, keys in _ROUTES:
        if match := re.search(f"{pattern}$", path):
            base = f"{parts.scheme}://{parts.netloc}{path[: match.start()]}"
            endpoint, model = endpoint_at(base, provider, version), match.lastindex and match[1]
            if endpoint.provider:
                is_stream = bool(_STREAMING_PATH.search(path))
                found.append(
                    Route(format_, endpoint, unquote(model or "") or None, is_stream, keys)
                )
    return found


def _fitting(routes: list[Route], body: Fields | None) -> Route | None:
    for route in routes:
        keys, fields = route.body_keys, body or {}
        has_a_model = route.model or route.endpoint.is_known or isinstance(fields.get("model"), str)
        if has_a_model and not (keys and fields.keys().isdisjoint(keys)):
            return route
    is_unreadable = body is None and routes and routes[0].endpoint.is_known
    return routes[0]._replace(format=OTHER_TEXT) if is_unreadable else None


def is_signed(headers: Iterable[tuple[str, str]]) -> bool:
    """A signature, such as AWS's, covers the body, which therefore must stay as it is."""
    return any(
        (name.lower() == "authorization" and value.startswith(("AWS4", "Signature", "HMAC")))
        or name.lower().endswith(("signature", "digest", "-md5", "-sha256"))
        for name, value in headers
    )


def begin_post(
    run: RunState, routes: list[Route], content: Any, *, editable: bool, is_read_by_caller: bool
) -> tuple[Exchange | None, bytes | None]:
    """The exchange, if it is a model call, and the body to send in place of `content`, if any.

    Without `is_read_by_caller` the client reads the whole reply first, so no chunk can be hidden.
    """
    # The body may be compressed, a form, or an iterator that we must not use up.
    given = parsed(content or b"{}") if isinstance(content, bytes | bytearray | str) else None
    readable = given if isinstance(given, dict) else None
    if (route := _fitting(routes, readable)) is None:
        return None, None
    (format_, endpoint, model, is_stream, _), sent = route, readable or {}
    body = {"model": model, **sent, "modelId": model} if model else sent
    stream = is_stream or body.get("stream", format_.streams_lines) is True
    exchange, changes = begin(
        run, format_, body, endpoint, stream, editable and bool(sent), is_read_by_caller
    )
    return exchange, json.dumps(changed(sent, changes)).encode() if changes else None
