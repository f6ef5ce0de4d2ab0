"""Bedrock's Converse and ConverseStream, through botocore and aiobotocore."""

import copy
import inspect
from types import ModuleType
from typing import Any

from roundtrace._base.safety import report_fault
from roundtrace._formats.base import changed
from roundtrace._formats.bedrock_converse import CONVERSE
from roundtrace._hooks.endpoints import endpoint_at
from roundtrace._hooks.exchange import Exchange, begin
from roundtrace._hooks.patching import replace_method, require_attributes
from roundtrace._hooks.readers import Chunks
from roundtrace._hooks.sending import Outgoing, sending, sending_async
from roundtrace._hooks.streams import Watch
from roundtrace._runtime.run import RunState


def patch(module: ModuleType) -> None:
    if module.__name__.startswith("aio"):
        replace_method(module, "AioBaseClient._make_api_call", sending_async(_intercept, _follow))
    else:
        replace_method(module, "BaseClient._make_api_call", sending(_intercept, _follow))


def _intercept(run: RunState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outgoing:
    if len(args) != 3 or args[1] not in ("Converse", "ConverseStream"):
        return args, kwargs, None
    client, operation, body = args
    try:
        if client.meta.service_model.service_name != "bedrock-runtime":
            return args, kwargs, None
        endpoint = endpoint_at(client.meta.endpoint_url, "aws.bedrock")
    except Exception as fault:
        report_fault("reading a request", fault)
        return args, kwargs, None
    exchange, changes = begin(run, CONVERSE, body, endpoint, operation == "ConverseStream")
    return (client, operation, changed(body, changes)) if changes else args, kwargs, exchange


async def _already_parsed(event: Any) -> Any:
    return event


def _follow(exchange: Exchange, response: Any) -> None:
    if not exchange.streamed:
        exchange.finish_with(response)
        return
    # The SDK's generator refers to its stream, and that cycle would hide a dropped stream from us.
    # So a copy of the stream does the reading, and the caller's object hands on the copy's events.
    stream = inspect.unwrap(response["stream"])  # Other instrumentation may have wrapped it.
    if not type(stream).__name__.endswith("EventStream"):  # It is a Stubber's canned reply.
        exchange.abandon()
        return
    require_attributes(stream, "_event_generator", "_parse_event", "_create_raw_event_generator")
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
