"""Shows a round the pieces of its reply: the SDK's chunks, or bytes that the caller parses."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from roundtrace._base.safety import contained, report_fault

from .exchange import Exchange

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")


def parsed(data: bytes | bytearray | str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):  # The caller's own parser will report this.
        return None


class Reader(ABC):
    """Takes in the items of a reply as the caller reads them. No method raises."""

    def skim(self, item: Any, /) -> bool:
        """Take the usual item cheaply. False means that the item needs `read`."""
        return False

    @abstractmethod
    def read(self, item: Any) -> bool | bytes:
        """True passes the item on to the caller, False hides it, and bytes take its place."""

    def flush(self) -> bytes:
        """The source has run out. Returns any bytes that were held back."""
        return b""


class Chunks(Reader):
    """For chunks that are already parsed, by the SDK or by another reader."""

    def __init__(self, exchange: Exchange) -> None:
        self._round, self._exchange = exchange.round, exchange
        self.fold = exchange.format.fold(self._round.keeps_text)
        self._round.read, self._round.fold = self.fold.reply, self.fold
        self.skim = self.fold.skim  # type: ignore[method-assign]

    def read(self, item: Any) -> bool:
        fold, round_ = self.fold, self._round
        try:
            if fold.add(item):
                return not self._exchange.hides_usage
        except Exception as fault:
            report_fault("reading a chunk", fault)
        if round_.first_output_at is None and fold.has_output:
            round_.first_output_at = round_.active_at
        round_.finished_at = (round_.finished_at or round_.active_at) if fold.finished else None
        return True

    def flush(self) -> bytes:
        self.fold.exhausted = True
        return b""


class WholeBody(Reader):
    """For the bytes of a reply that is not a stream of events."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._pieces: list[bytes] = []
        exchange.round.read = lambda: exchange.reply_to(parsed(b"".join(self._pieces)))

    def read(self, item: bytes) -> bool:
        if self._exchange.format.is_readable:
            self._pieces.append(item)
        return True


class Compressed(Reader):
    """For a caller that takes an httpx response's bytes undecoded. They are read at the end."""

    def __init__(self, exchange: Exchange, reader: Reader, response: Any) -> None:
        self._round, self._reader = exchange.round, reader
        kind: Callable[..., Any] = type(response)
        self._decoded = partial(kind, 200, headers=response.headers)
        self._pieces: list[bytes] = []

    def read(self, item: bytes) -> bool:
        self._pieces.append(item)
        return True

    def flush(self) -> bytes:
        with suppress(Exception):  # If the bytes are damaged, the reply is incomplete.
            self._reader.read(self._decoded(content=b"".join(self._pieces)).content)
        self._reader.flush()
        self._round.first_output_at = None  # The time of the first output is not known.
        return b""


class ServerSentEvents(Reader):
    """For the bytes of a stream, which may be split anywhere."""

    def __init__(self, exchange: Exchange) -> None:
        self._chunks = Chunks(exchange)
        self._exchange = exchange
        self._buffer = bytearray()
        self._fold = self._chunks.fold
        self._skips_text = False

    def skim(self, item: bytes) -> bool:
        # Servers usually send one whole event at a time.
        return (
            self._skips_text
            and not self._buffer
            and item.find(b"\n\n") == len(item) - 2 > 0
            and item.find(b"\r") < 0
            and self._fold.is_only_text(item)
        )

    def read(self, item: bytes) -> bool | bytes:
        buffer, shown, start = self._buffer, [], 0
        searched = max(len(buffer) - 3, 0)
        buffer += item
        for end in [boundary.end() for boundary in _EVENT_END.finditer(buffer, searched)]:
            event = bytes(buffer[start:end])
            if self._read_event(event):
                shown.append(event)
            start = end
        del buffer[:start]
        return b"".join(shown) if self._exchange.hides_usage else True

    def flush(self) -> bytes:
        event = bytes(self._buffer)
        self._chunks.flush()
        return event if self._read_event(event) and self._exchange.hides_usage else b""

    def _read_event(self, event: bytes) -> bool:
        fold = self._fold
        self._skips_text = fold.has_output and not fold.keep_text
        if self._skips_text and fold.is_only_text(event):
            return True
        lines = [line[5:] for line in event.splitlines() if line.startswith(b"data:")]
        if lines and lines[0].strip() == b"[DONE]":  # The SDK reads no further.
            fold.exhausted = True
        chunk = parsed(b"\n".join(lines)) if lines else None
        return chunk is None or self._chunks.read(chunk)


class JsonLines(Reader):
    """For the bytes of a stream that has one chunk on each line."""

    def __init__(self, exchange: Exchange) -> None:
        self._chunks = Chunks(exchange)
        self._unfinished: list[bytes] = []

    def read(self, item: bytes) -> bool:
        *lines, rest = item.split(b"\n")
        for line in lines:
            if chunk := parsed(b"".join([*self._unfinished, line])):
                self._chunks.read(chunk)
            self._unfinished.clear()
        self._unfinished.append(rest)
        return True

    def flush(self) -> bytes:
        self.read(b"\n")
        return self._chunks.flush()


class AwsEvents(Reader):
    """For the bytes of AWS's binary event stream."""

    def __init__(self, exchange: Exchange) -> None:
        from botocore.eventstream import EventStreamBuffer, ParserError

        self._chunks = Chunks(exchange)
        self._buffer: Any = EventStreamBuffer()
        self._damage = ParserError

    def read(self, item: bytes) -> bool:
        if self._buffer is not None:
            with contained("reading a chunk"):
                try:
                    self._buffer.add_data(item)
                    for frame in self._buffer:
                        self._chunks.read(_aws_chunk(frame.headers, parsed(frame.payload)))
                except self._damage:  # The caller's own parser will report this.
                    self._buffer = None
        return True


def reader_for(exchange: Exchange, content_type: str) -> Reader:
    """The reader of a reply's bytes. A server may answer a request for a stream with no stream."""
    if not (exchange.streamed and exchange.format.is_readable) or exchange.is_rejected:
        return WholeBody(exchange)
    if exchange.format.streams_lines:
        return JsonLines(exchange)
    if "amazon.eventstream" in content_type:
        return AwsEvents(exchange)
    return (WholeBody if "application/json" in content_type else ServerSentEvents)(exchange)


def _aws_chunk(headers: dict[str, Any], payload: Any) -> Any:
    kind = headers.get(":event-type")
    if kind == "chunk":  # InvokeModel wraps the model's own event.
        return parsed(base64.b64decode(payload["bytes"]))
    if kind:
        return {kind: payload}
    return {
        "type": "error",
        "error": {"type": headers.get(":exception-type") or headers.get(":error-code")},
    }
