"""Tells from a URL whether a POST to it may be a model call, and in which format."""

import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from roundtrace._base.records import Endpoint
from roundtrace._formats.anthropic_messages import MESSAGES
from roundtrace._formats.base import Format
from roundtrace._formats.bedrock_converse import CONVERSE
from roundtrace._formats.google_generate import GENERATE_WIRE
from roundtrace._formats.ollama import OLLAMA
from roundtrace._formats.openai_chat import CHAT
from roundtrace._formats.openai_responses import RESPONSES
from roundtrace._formats.usage_only import COMPACTION, EMBEDDINGS, MEDIA, OTHER_TEXT

from .endpoints import endpoint_at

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
    (r"(?:/batches|:batchGenerateContent)", MEDIA, "", ()),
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
