"""OpenAI Chat Completions, and the many servers that imitate it."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import starmap
from typing import Any

from roundtrace._base import vendors
from roundtrace._base.records import Endpoint, Message, Reply, Request, ToolCall, short

from .base import Fold, GuardText, paragraphs
from .endings import read_endings, refusal_in
from .fields import Fields, code, count, items, text, view
from .openai_chat_stream import ChatFold
from .openai_common import (
    OpenAIFormat,
    attach_beside,
    content_parts,
    is_openai_model,
    is_openais_own,
    output_type,
    result_output,
)
from .openai_usage import CHAT_KEYS, read_usage
from .parameters import parameters
from .parts import Result, call_part, media_part, opening, result_part, text_part

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MISTRAL_MODEL = re.compile(r"stral|mixtral|pixtral", re.IGNORECASE)


def _calls(message: Fields) -> list[ToolCall]:
    calls = []
    for call in map(view, items(message.get("tool_calls"))):
        target = view(call.get("function") or call.get("custom"))
        if name := short(target.get("name")):
            arguments = target.get("arguments", target.get("input"))
            calls.append(ToolCall(name, arguments, text(call.get("id"))))
    if not calls and (name := short((legacy := view(message.get("function_call"))).get("name"))):
        calls.append(ToolCall(name, legacy.get("arguments")))
    return calls


def _parts(message: Fields) -> list[Message]:
    parts = content_parts(message.get("content"))
    if reasoning := next(filter(None, map(text, map(message.get, _REASONING_KEYS))), None):
        parts.insert(0, text_part(reasoning, "reasoning"))
    if text(message.get("refusal")):
        parts.append(text_part(message["refusal"]))
    if view(message.get("audio")).get("id"):
        parts.append(media_part("audio"))
    parts += starmap(call_part, _calls(message))
    return parts


def _usage_from_timings(timings: Any) -> Fields | None:
    """llama.cpp ends a stream with these, whether or not it was asked for the usage."""
    fresh, cached, output = map(
        count, map(view(timings).get, ("prompt_n", "cache_n", "predicted_n"))
    )
    if fresh is None:
        return None
    return {
        "prompt_tokens": fresh + (cached or 0),
        "completion_tokens": output,
        "cached_tokens": cached,
    }


def _streams_usage_when_asked(request: Request) -> bool:
    endpoint = request.endpoint
    if (endpoint.api_version or "v1") < vendors.FIRST_AZURE_VERSION_WITH_STREAM_USAGE:
        return False
    vendor = vendors.VENDORS.get(endpoint.provider, vendors.UNKNOWN_VENDOR)
    is_plain = "data_sources" not in request.body  # Azure rejects the option beside these.
    return endpoint.is_known and vendor.streams_usage_when_asked and is_plain


class ChatFormat(OpenAIFormat):
    def request(self, body: Fields, endpoint: Endpoint) -> Request:
        found = parameters(body)
        if "response_format" in body:
            found.update(output_type(body["response_format"]))
        return Request(
            "chat",
            endpoint,
            short(body.get("model")),
            items(body.get("messages")),
            items(body.get("tools") or body.get("functions")),
            body,
            found,
        )

    def reply(self, body: Any) -> Reply:
        fields = view(body)
        reasons: list[str] = []
        messages: list[Fields] = []
        reply = Reply(short(fields.get("id")), short(fields.get("model")), reasons)
        reply.output = partial(self._output, messages)
        error, has_output = fields.get("error"), False
        for choice in map(view, items(fields.get("choices"))):
            message = view(choice.get("message"))
            if messages:
                reply.alternative_calls = (*reply.alternative_calls, *_calls(message))
            else:
                reply.complete, reply.tool_calls = True, _calls(message)
                reply.opening = opening(message.get("content"))
                reply.has_thinking = bool(message.get("thinking_blocks"))
            messages.append(message)
            has_output = has_output or bool(
                reply.opening or reply.tool_calls or message.get("audio")
            )
            error = error or choice.get("error")
            if reason := short(choice.get("finish_reason")):
                reasons.append(reason)
            # OpenRouter calls many endings "stop", and gives the provider's own word apart.
            if native := text(choice.get("native_finish_reason")):
                read_endings(reply, [native], has_output=True)
            if message.get("refusal"):
                reply.refusal = "declined"
        if error:
            reply.error_code = code(view(error).get("code"))
            reply.refusal = reply.refusal or refusal_in(error)
        read_endings(reply, reasons, has_output=has_output)
        if usage := fields.get("usage") or _usage_from_timings(fields.get("timings")):
            read_usage(fields, view(usage), CHAT_KEYS, reply)
        if "-search-" in (reply.model or ""):  # OpenAI bills a search for each call of these.
            reply.usage_details = {"web_searches": 1, **(reply.usage_details or {})}
        return reply

    def _output(self, messages: list[Fields]) -> list[Message]:
        return [{"role": "assistant", "parts": _parts(message)} for message in messages]

    def fold(self, keep_text: bool) -> Fold:
        return ChatFold(keep_text, self.reply)

    def results(self, message: Any) -> Sequence[Result]:
        fields = view(message)
        if fields.get("role") not in ("tool", "function"):
            return ()
        call_id, content = text(fields.get("tool_call_id")), fields.get("content")
        name = text(fields.get("name") or fields.get("tool_name"))
        return (Result(call_id, None, result_output(content), name, content),)

    def message(self, message: Any) -> Message:
        if results := self.results(message):
            return {"role": "tool", "parts": [result_part(results[0])]}
        fields = view(message)
        return {"role": text(fields.get("role")) or "user", "parts": _parts(fields)}

    def takes_text_after_results(self, request: Request) -> bool:
        # Mistral's models answer 400 to a user message after results, on any server.
        if _MISTRAL_MODEL.search(request.model or ""):
            return False
        is_openais = is_openais_own(request) or is_openai_model(request)
        return is_openais or self.distrusts_text_in_results(request)

    def distrusts_text_in_results(self, request: Request) -> bool:
        return "claude" in (request.model or "").lower()

    def attach(self, message: Any, guard_text: GuardText, *, apart: bool) -> list[Any]:
        if apart:
            return attach_beside(message, "content", guard_text)
        content = view(message).get("content")
        if parts := items(content):
            content = [*parts, {"type": "text", "text": guard_text.joined()}]
        else:
            content = paragraphs((text(content) or "", *guard_text))
        return [{**view(message), "content": content}]

    def ask_for_usage(self, request: Request, *, on_any_server: bool) -> dict[str, Any]:
        options = view(request.body.get("stream_options"))
        if options.get("include_usage") or not (
            on_any_server or _streams_usage_when_asked(request)
        ):
            return {}
        return {"stream_options": {**options, "include_usage": True}}


CHAT = ChatFormat()
