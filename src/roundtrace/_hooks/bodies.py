"""Reads a reply from an HTTP response that the caller parses by itself."""

import base64
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._safety import report_fault
from .exchange import Exchange
from .streams import Watch

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")


def _parsed(data: bytes | bytearray) -> Any:
    with suppress(ValueError, RecursionError):  # the caller's own parser will tell them
        return json.loads(data)
    return None


class _WholeBody:
    def __init__(self, exchange: Exchange) -> None:
        self._pieces: list[bytes] = []
        exchange.round.read = lambda: exchange.format.reply(_parsed(b"".join(self._pieces)))

    def read(self, data: bytes) -> bool | bytes:
        self._pieces.append(data)
        return True

    def flush(self) -> bytes:
        return b""


class _ServerSentEvents:
    def __init__(self, exchange: Exchange) -> None:
        self._read_chunk = exchange.chunk_reader()
        self._hides = exchange.hides_usage
        self._buffer = bytearray()

    def read(self, data: bytes) -> bool | bytes:
        buffer, shown, start = self._buffer, [], 0
        searched = max(len(buffer) - 3, 0)
        buffer += data
        for end in [boundary.end() for boundary in _EVENT_END.finditer(buffer, searched)]:
            event = bytes(buffer[start:end])
            if self._read_event(event):
                shown.append(event)
            start = end
        del buffer[:start]
        return b"".join(shown) if self._hides else True

    def flush(self) -> bytes:
        event = bytes(self._buffer)
        return event if self._read_event(event) and self._hides else b""

    def _read_event(self, event: bytes) -> bool:
        lines = [line[5:] for line in event.splitlines() if line.startswith(b"data:")]
        chunk = _parsed(b"\n".join(lines)) if lines else None
        return chunk is None or self._read_chunk(chunk)


class _AwsEvents:
    def __init__(self, exchange: Exchange) -> None:
        from botocore.eventstream import EventStreamBuffer

        self._read_chunk = exchange.chunk_reader()
        self._buffer: Any = EventStreamBuffer()

    def read(self, data: bytes) -> bool | bytes:
        from botocore.eventstream import ParserError

        if self._buffer is not None:
            try:
                self._buffer.add_data(data)
                for frame in self._buffer:
                    self._read_frame(frame.headers, _parsed(frame.payload))
            except ParserError:  # the caller's own parser will tell them
                self._buffer = None
            except Exception as error:
                report_fault("reading a chunk", error)
        return True

    def flush(self) -> bytes:
        return b""

    def _read_frame(self, headers: dict[str, Any], payload: Any) -> None:
        kind = headers.get(":event-type")
        if kind == "chunk":  # InvokeModel wraps the model's own event
            self._read_chunk(_parsed(base64.b64decode(payload["bytes"])))
        elif kind:
            self._read_chunk({kind: payload})
        else:
            error = {"type": headers.get(":exception-type") or headers.get(":error-code")}
            self._read_chunk({"type": "error", "error": error})


def watch_response(exchange: Exchange, response: Any, *, stream: bool, is_async: bool) -> None:
    """Follow an httpx response without reading it: the caller does that, or does not."""
    if not stream and hasattr(response, "_content"):
        exchange.finish_with(_parsed(response.content))
        return
    make_reader: Callable[[Exchange], _WholeBody | _ServerSentEvents | _AwsEvents] = _WholeBody
    if stream:
        is_aws = "amazon.eventstream" in response.headers.get("content-type", "")
        make_reader = _AwsEvents if is_aws else _ServerSentEvents
    reader, watch = make_reader(exchange), Watch(exchange)
    method, iterate = (
        ("aiter_bytes", watch.iterate_async) if is_async else ("iter_bytes", watch.iterate)
    )
    original = getattr(response, method)
    watch.override(
        response,
        method,
        lambda *args, **kwargs: iterate(original(*args, **kwargs), reader.read, reader.flush),
    )
    (watch.end_on_aclose if is_async else watch.end_on_close)(response)
    watch.end_on_drop(response)
