"""Bedrock's Converse and ConverseStream, through botocore and aiobotocore."""

import copy
from types import ModuleType
from typing import Any

from .._formats.bedrock_converse import CONVERSE
from .._safety import contained
from .._state import RunState
from .endpoints import endpoint_at
from .exchange import Exchange, begin
from .patching import replace_method
from .readers import Chunks
from .sending import Call, sending, sending_async
from .streams import Watch


def patch(module: ModuleType) -> None:
    if module.__name__.startswith("aio"):
        replace_method(module, "AioBaseClient._make_api_call", sending_async(_intercept))
    else:
        replace_method(module, "BaseClient._make_api_call", sending(_intercept))


def _intercept(run: RunState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    if len(args) != 3 or args[1] not in ("Converse", "ConverseStream"):
        return None
    client, operation, body = args
    endpoint = None
    with contained("reading a request"):
        if client.meta.service_model.service_name == "bedrock-runtime":
            endpoint = endpoint_at(client.meta.endpoint_url, "aws.bedrock")
    if endpoint is None:
        return None
    stream = operation == "ConverseStream"
    exchange, changes = begin(run, CONVERSE, body, endpoint, stream=stream)
    edited = (client, operation, body | changes) if changes else args
    return Call(edited, kwargs, exchange, _follow_stream if stream else Exchange.finish_with)


async def _already_parsed(event: Any) -> Any:
    return event


def _follow_stream(exchange: Exchange, response: Any) -> None:
    # A twin does the reading. The SDK's generator refers to its stream, and that cycle would hide
    # a dropped stream from us; the caller's object just hands the twin's events on.
    stream = response["stream"]
    if not hasattr(stream, "_event_generator"):  # a Stubber's canned reply
        exchange.round.abandon()
        return
    twin = copy.copy(stream)
    twin._event_generator = twin._create_raw_event_generator()
    watch, reader = Watch(exchange), Chunks(exchange)
    if hasattr(stream, "__aiter__"):
        stream._event_generator = watch.iterate_async(aiter(twin), reader)
        stream._parse_event = _already_parsed
    else:
        stream._event_generator = watch.iterate(twin, reader)
        stream._parse_event = lambda event: event
    watch.end_on_close(stream, twin.close)
    watch.end_on_drop(stream)
