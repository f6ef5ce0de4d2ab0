"""Bedrock's Converse and InvokeModel, streamed or not, through botocore and aiobotocore."""

import copy
import inspect
import sys
from types import ModuleType
from typing import Any
from urllib.parse import quote

from roundtrace._base.safety import report_fault
from roundtrace._formats.bedrock_converse import CONVERSE
from roundtrace._formats.fields import changed, view
from roundtrace._formats.usage_only import UsageOnly
from roundtrace._hooks.endpoints import endpoint_at
from roundtrace._hooks.exchange import Exchange, begin
from roundtrace._hooks.patching import replace_method, require_attributes
from roundtrace._hooks.posts import begin_post
from roundtrace._hooks.readers import Chunks, WholeBody, parsed
from roundtrace._hooks.routes import routes_to
from roundtrace._hooks.sending import Outgoing, sending, sending_async
from roundtrace._hooks.streams import Watch
from roundtrace._runtime.run import RunState
from roundtrace._runtime.unread import note_unread_call

_PATHS = {
    "Converse": "converse",
    "ConverseStream": "converse-stream",
    "InvokeModel": "invoke",
    "InvokeModelWithResponseStream": "invoke-with-response-stream",
}
_OF_AGENTS = (
    "InvokeAgent",
    "InvokeFlow",
    "InvokeInlineAgent",
    "RetrieveAndGenerate",
    "RetrieveAndGenerateStream",
)


def patch(module: ModuleType) -> None:
    if module.__name__.startswith("aio"):
        replace_method(module, "AioBaseClient._make_api_call", sending_async(_intercept, _follow))
    else:
        replace_method(module, "BaseClient._make_api_call", sending(_intercept, _follow))


def _intercept(run: RunState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outgoing:
    if len(args) == 3 and args[1] in _OF_AGENTS:
        note_unread_call("Bedrock Agents")
    if len(args) != 3 or args[1] not in _PATHS:
        return args, kwargs, None
    client, operation, given = args
    try:
        if client.meta.service_model.service_name != "bedrock-runtime":
            return args, kwargs, None
        base, path = client.meta.endpoint_url, _PATHS[operation]
        routes = routes_to(f"{base}/model/{quote(str(given.get('modelId')), safe='')}/{path}")
    except Exception as fault:
        report_fault("reading a request", fault)
        return args, kwargs, None
    if path.startswith("converse"):
        endpoint = endpoint_at(base, "aws.bedrock")
        exchange, changes = begin(run, CONVERSE, given, endpoint, path.endswith("stream"))
    else:
        exchange, edited = begin_post(run, routes, given.get("body"))
        changes = {"body": edited} if edited else {}
    return (client, operation, changed(given, changes)) if changes else args, kwargs, exchange


class _InvokedChunks(Chunks):
    """InvokeModel wraps each of the model's own events."""

    def read(self, item: Any) -> bool:
        return super().read(parsed(view(view(item).get("chunk")).get("bytes") or b""))


async def _already_parsed(event: Any) -> Any:
    return event


def _follow(exchange: Exchange, response: Any) -> None:
    is_invoked = exchange.format is not CONVERSE
    if exchange.streamed:
        reader = (_InvokedChunks if is_invoked else Chunks)(exchange)
        _watch_events(exchange, response["body" if is_invoked else "stream"], reader)
    elif is_invoked:
        _watch_body(exchange, response)
    else:
        exchange.finish_with(response)


def _watch_body(exchange: Exchange, response: Any) -> None:
    headers = view(response.get("ResponseMetadata")).get("HTTPHeaders") or {}
    if isinstance(exchange.format, UsageOnly):  # The headers have all that we need.
        given = (headers.get(f"x-amzn-bedrock-{side}-token-count") for side in ("input", "output"))
        input_tokens, output_tokens = (int(tokens) if tokens else None for tokens in given)
        exchange.finish_with(
            {"usage": {"input_tokens": input_tokens, "output_tokens": output_tokens}}
        )
        return
    body, watch = inspect.unwrap(response["body"]), Watch(exchange)
    # `with body` gives the raw stream below it, which every other way of reading uses too.
    source = body if inspect.iscoroutinefunction(body.read) else body.__enter__()
    watch.end_on_read(source, WholeBody(exchange), int(headers.get("content-length", sys.maxsize)))
    _end_on_either_close(watch, source, source)
    watch.end_on_drop(body)


def _watch_events(exchange: Exchange, events: Any, reader: Chunks) -> None:
    # The SDK's generator refers to its stream, and that cycle would hide a dropped stream from us.
    # So a copy of the stream does the reading, and the caller's object hands on the copy's events.
    stream = inspect.unwrap(events)  # Other instrumentation may have wrapped it.
    if not type(stream).__name__.endswith("EventStream"):  # It is a Stubber's canned reply.
        exchange.abandon()
        return
    require_attributes(stream, "_event_generator", "_parse_event", "_create_raw_event_generator")
    twin = copy.copy(stream)
    twin._event_generator = twin._create_raw_event_generator()
    watch = Watch(exchange)
    if hasattr(stream, "__aiter__"):
        stream._event_generator = watch.iterate_async(aiter(twin), reader)
        stream._parse_event = _already_parsed
    else:
        stream._event_generator = watch.iterate(twin, reader)
        stream._parse_event = lambda event: event
    _end_on_either_close(watch, stream, twin)
    watch.end_on_drop(stream)


def _end_on_either_close(watch: Watch, reply: Any, closer: Any) -> None:
    for method in "close", "aclose":
        if hasattr(reply, method):
            watch.end_on_close(reply, method, closer)
