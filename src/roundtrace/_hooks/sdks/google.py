"""The google-genai SDK, below automatic function calling, so that each request is a round."""

from functools import partial
from types import ModuleType
from typing import Any

from roundtrace._base.safety import report_fault
from roundtrace._formats.base import Format
from roundtrace._formats.google_generate import GENERATE
from roundtrace._formats.usage_only import EMBEDDINGS
from roundtrace._hooks.endpoints import endpoint_at
from roundtrace._hooks.exchange import Exchange, begin
from roundtrace._hooks.patching import replace_method
from roundtrace._hooks.readers import Chunks
from roundtrace._hooks.sending import Outgoing, sending, sending_async
from roundtrace._hooks.streams import Watch
from roundtrace._runtime.run import RunState


def patch(module: ModuleType) -> None:
    whole = partial(_intercept, GENERATE, False), Exchange.finish_with
    streamed = partial(_intercept, GENERATE, True), _follow_stream
    embedding = partial(_intercept, EMBEDDINGS, False), Exchange.finish_with
    replace_method(module, "Models._embed_content", sending(*embedding))
    replace_method(module, "AsyncModels._embed_content", sending_async(*embedding))
    # A long reply that the SDK continues over several requests is one round.
    continues = hasattr(module.Models, "_generate_content_with_continuation")
    suffix = "_with_continuation" if continues else ""
    replace_method(module, f"Models._generate_content{suffix}", sending(*whole))
    replace_method(module, f"AsyncModels._generate_content{suffix}", sending_async(*whole))
    replace_method(module, f"Models._generate_content_stream{suffix}", sending(*streamed))
    # The newer method is an async generator, and the older one a coroutine that returns one.
    wrap = sending if continues else sending_async
    replace_method(module, f"AsyncModels._generate_content_stream{suffix}", wrap(*streamed))


def _intercept(
    format_: Format, stream: bool, run: RunState, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Outgoing:
    try:
        client = args[0]._api_client
        provider = "gcp.vertex_ai" if client.vertexai else "gcp.gemini"
        endpoint = endpoint_at(client._http_options.base_url or "", provider)
    except Exception as fault:
        report_fault("reading a request", fault)
        return args, kwargs, None
    exchange, changes = begin(run, format_, kwargs, endpoint, stream)
    return args, kwargs | changes, exchange


def _follow_stream(exchange: Exchange, chunks: Any) -> Any:
    watch = Watch(exchange)
    iterate = watch.iterate_async if hasattr(chunks, "__anext__") else watch.iterate
    watched = iterate(chunks, Chunks(exchange))
    watch.end_on_drop(watched)
    return watched
