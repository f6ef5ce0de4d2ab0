"""Ollama's own API: `/api/chat` and `/api/generate`. Both are read as if they were Chat."""

from typing import Any

from roundtrace._base.records import Endpoint, Reply, Request

from .base import Fold
from .fields import Fields, items, text, view
from .openai_chat import ChatFormat
from .openai_chat_stream import ChatFold
from .parameters import parameters


def _as_chat(body: Any, message_key: str) -> Fields:
    fields = view(body)
    if "done" not in fields:
        return {"error": fields.get("error")}
    generated = {"content": fields.get("response"), "thinking": fields.get("thinking")}
    reason = (fields.get("done_reason") or "stop") if fields["done"] else None
    usage = {
        "prompt_tokens": fields.get("prompt_eval_count"),
        "completion_tokens": fields.get("eval_count"),
        "cached_tokens": fields.get("prompt_eval_cached_count"),
    }
    return {
        "model": fields.get("model"),
        "choices": [{message_key: fields.get("message") or generated, "finish_reason": reason}],
        "usage": usage if fields["done"] else None,
    }


class _OllamaFold(ChatFold):
    def add(self, chunk: Any) -> bool:
        return super().add(_as_chat(chunk, "delta"))


class _OllamaFormat(ChatFormat):
    streams_lines = True

    def request(self, body: Fields, endpoint: Endpoint) -> Request:
        request = super().request(body, endpoint)
        request.parameters = parameters(view(body.get("options")))
        if body.get("format"):
            request.parameters["gen_ai.output.type"] = "json"
        if not items(body.get("messages")):
            request.operation, request.editable = "text_completion", False
            request.messages = [{"role": "user", "content": body.get("prompt")}]
            request.instructions = text(body.get("system"))
        return request

    def reply(self, body: Any) -> Reply:
        return super().reply(_as_chat(body, "message"))

    def fold(self, keep_text: bool) -> Fold:
        return _OllamaFold(keep_text, super().reply)

    def honours_tool_choice(self, request: Request) -> bool:
        return False

    def ask_for_usage(self, request: Request, *, on_any_server: bool) -> dict[str, Any]:
        return {}


OLLAMA = _OllamaFormat()
