"""A scripted model on a loopback port, speaking every provider's format and enforcing its rules."""

import itertools
import json
import re
import select
import threading
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from . import rules, wire
from .wire import Turn

_APIS = {
    "chat": r"/chat/completions$",
    "responses": r"/responses(/\w+)?$",
    "messages": r"/v1/messages$|/invoke(-with-response-stream)?$|awPredict$",
    "gemini": r"enerateContent$",
    "ollama": r"/api/chat$",
    "converse": r"/converse(-stream)?$",
}


@dataclass
class Received:
    api: str
    raw: bytes
    body: dict
    headers: dict
    history: list
    """The whole conversation as the model sees it, with what the server holds."""
    tools_allowed: bool = True

    @property
    def text(self):
        return json.dumps(self.history)


@dataclass
class Raw:
    """Bytes to send as they are."""

    status: int
    content_type: str
    content: bytes
    encoding: str | None = None


class QuietServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose

    def stop(self):
        self.shutdown()
        self.server_close()


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def read_body(self):
        return self.rfile.read(int(self.headers.get("content-length", 0)))

    def send_whole(self, status, content_type, content, declared_length=None, encoding=None):
        self.send_response(status)
        self.send_header("content-type", content_type)
        if encoding:
            self.send_header("content-encoding", encoding)
        self.send_header("content-length", str(declared_length or len(content)))
        self.send_header("x-request-id", "request_1")
        self.end_headers()
        self.wfile.write(content)


class Model(QuietServer):
    def __init__(self):
        super().__init__(_Handler)
        self.reset()

    def reset(self):
        self.requests, self.rejections = [], []
        self.held = {}
        self.serial = itertools.count()
        self.strict = True
        self.tool_choice = "honoured"
        """Or "ignored", as Ollama does; or "rejected", as Groq does if the model calls a tool."""
        self.plays(Turn())

    def plays(self, *turns):
        """These turns in order, then the last one for ever. Or one function of the request."""
        if callable(turns[0]):
            self.next_turn = turns[0]
        else:
            script = itertools.chain(turns, itertools.repeat(turns[-1]))
            self.next_turn = lambda _: next(script)

    def allows_tools(self, api, body, history):
        is_allowed = rules.CHECKS[api](body, history)
        rules.require(is_allowed or self.tool_choice != "rejected", "tool_choice is not supported")
        is_held = "previous_response_id" in body or "thread" in body
        has_tools = is_held or body.get("tools") or "tools" in body.get("toolConfig", {})
        return bool(has_tools) and (is_allowed or self.tool_choice == "ignored")

    def history_of(self, body):
        new = body.get("messages") or body.get("contents") or body.get("input") or []
        new = [{"role": "user", "content": new}] if isinstance(new, str) else new
        previous = body.get("previous_response_id") or body.get("thread", {}).get(
            "previous_message_id"
        )
        return self.held.get(previous, []) + new


class _Handler(QuietHandler):
    def do_POST(self):
        model, raw = self.server, self.read_body()
        path = unquote(self.path.partition("?")[0])
        api = next((api for api, pattern in _APIS.items() if re.search(pattern, path)), None)
        if api is None:
            return self.send_whole(200, "application/json", b'{"input_tokens": 5}')
        body = json.loads(raw or "{}")
        named = re.search(r"/models?/([^/]+?)(:\w+Content|:\w+Predict|/[\w-]+)$", path)
        request = {"model": named[1] if named else "gpt-4o", **body}
        received = Received(api, raw, body, dict(self.headers), model.history_of(body))
        model.requests.append(received)
        try:
            if model.strict:
                received.tools_allowed = model.allows_tools(api, request, received.history)
        except (rules.Rejected, LookupError, TypeError, AttributeError) as problem:
            model.rejections.append(repr(problem))
            return self.send_error_body(Turn(status=400, error={"message": repr(problem)}))
        turn = model.next_turn(received)
        if isinstance(turn, Raw):
            return self.send_whole(
                turn.status, turn.content_type, turn.content, None, turn.encoding
            )
        if turn.status != 200:
            return self.send_error_body(turn)
        stream = body.get("stream", api == "ollama") or bool(re.search(r":stream|-stream$", path))
        return self.play(
            self.identify(turn, request, received), api, request, stream, "/invoke" in path
        )

    do_GET = do_POST  # noqa: N815

    def identify(self, turn, request, received):
        serial = next(self.server.serial)
        turn = replace(turn, reply_id=f"reply_{serial}")
        turn.ids = [
            f"call_{0 if turn.reuses_ids else serial}_{index}" for index in range(len(turn.calls))
        ]
        if rules.signs(request["model"]):
            turn.signature = rules.signature(received.history)
        if received.api == "responses":
            said = wire.responses(turn, request, False)["output"]
            self.server.held[turn.reply_id] = received.history + said
        elif received.api == "messages":
            said = {"role": "assistant", "content": wire.messages(turn, request, False)["content"]}
            self.server.held[turn.reply_id] = [*received.history, said]
        return turn

    def send_error_body(self, turn):
        error = {"message": "scripted failure", "type": "api_error", **(turn.error or {})}
        body = {"type": "error", "error": error, "message": error["message"]}
        self.send_whole(turn.status, "application/json", json.dumps(body).encode())

    def play(self, turn, api, request, stream, on_aws):
        reply = wire.REPLIES[api](turn, request, stream) if turn.body is None else turn.body
        if not stream:
            content = json.dumps(reply).encode()
            if turn.hang:
                self.hang(turn)
            elif turn.cut:
                self.send_whole(200, "application/json", content[:20], len(content))
                self.close_connection = True
            else:
                self.send_whole(200, "application/json", content)
            return
        content_type, frames = wire.encode_stream(api, reply, on_aws=on_aws)
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.send_header("transfer-encoding", "chunked")
        self.send_header("x-request-id", "request_1")
        self.end_headers()
        stops_early = turn.cut or turn.hang
        frames = frames[: len(frames) // 2] if stops_early else [*frames, b""]
        self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(frame), frame) for frame in frames))
        self.close_connection = bool(stops_early)
        if turn.hang:
            self.hang(turn)

    def hang(self, turn):
        self.close_connection = True
        turn.hang()
        select.select([self.connection], [], [], 10)
