"""A provider on loopback that gives one fixed answer in every format, for `roundtrace doctor`."""

import json
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

INPUT_TOKENS = 7

_Body = dict[str, Any]


def _events(chunks: list[_Body]) -> tuple[str, bytes]:
    named = (f"event: {chunk['type']}\n" if "type" in chunk else "" for chunk in chunks)
    events = (f"{n}data: {json.dumps(chunk)}\n\n" for n, chunk in zip(named, chunks, strict=True))
    return "text/event-stream", "".join(events).encode()


def _whole(body: _Body) -> tuple[str, bytes]:
    return "application/json", json.dumps(body).encode()


def _chat(*, stream: bool) -> tuple[str, bytes]:
    said = {"role": "assistant", "content": "Hi"}
    body = {
        "id": "doctor",
        "object": "chat.completion.chunk" if stream else "chat.completion",
        "created": 0,
        "model": "doctor",
        "choices": [{"index": 0, "delta" if stream else "message": said, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": INPUT_TOKENS, "completion_tokens": 1},
    }
    return _events([body]) if stream else _whole(body)


def _messages(*, stream: bool) -> tuple[str, bytes]:
    usage, end = {"input_tokens": INPUT_TOKENS, "output_tokens": 1}, {"stop_reason": "end_turn"}
    body = {"id": "doctor", "role": "assistant", "model": "doctor", "content": [], "usage": usage}
    if not stream:
        return _whole(body | end)
    return _events(
        [
            {"type": "message_start", "message": body},
            {"type": "message_delta", "delta": end, "usage": usage},
            {"type": "message_stop"},
        ]
    )


def _gemini(*, stream: bool) -> tuple[str, bytes]:
    body = {
        "candidates": [{"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": INPUT_TOKENS},
    }
    return _events([body]) if stream else _whole(body)


def _aws_event(kind: str, body: _Body) -> bytes:
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in ((b":message-type", b"event"), (b":event-type", kind.encode()))
    )
    payload = json.dumps(body).encode()
    event = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    event += struct.pack(">I", zlib.crc32(event)) + headers + payload
    return event + struct.pack(">I", zlib.crc32(event))


def _converse(*, stream: bool) -> tuple[str, bytes]:
    end, usage = {"stopReason": "end_turn"}, {"usage": {"inputTokens": INPUT_TOKENS}}
    if not stream:
        return _whole({**end, **usage})
    events = _aws_event("messageStop", end) + _aws_event("metadata", usage)
    return "application/vnd.amazon.eventstream", events


_BY_PATH = {"/chat/": _chat, "/messages": _messages, "/models/": _gemini, "/converse": _converse}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        answer = next(answer for path, answer in _BY_PATH.items() if path in self.path)
        content_type, content = answer(stream="stream" in self.path or request.get("stream"))
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def mock_provider() -> Iterator[str]:
    """Gives the server's URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
