"""OpenAI Chat Completions, and the many servers that imitate it."""

import json
import re
from collections.abc import Sequence
from functools import partial
from itertools import starmap
from typing import Any

from roundtrace._base.records import (
    Endpoint,
    Message,
    RefusalReason,
    Reply,
    Request,
    ToolCall,
    short,
)

from .base import (
    Fields,
    Fold,
    GuardText,
    Result,
    call_part,
    code,
    count,
    items,
    media_part,
    paragraphs,
    parameters,
    result_part,
    text,
    text_part,
    view,
)
from .openai_common import (
    OpenAIFormat,
    attach_beside,
    content_parts,
    is_openai_model,
    is_openais_own,
    output_type,
    policy_refusal,
    price_tier,
    read_usage,
    result_output,
)

_PARAMETERS = {
    "max_tokens": "gen_ai.request.max_tokens",
    "max_completion_tokens": "gen_ai.request.max_tokens",
    "temperature": "gen_ai.request.temperature",
    "top_p": "gen_ai.request.top_p",
    "top_k": "gen_ai.request.top_k",
    "stop": "gen_ai.request.stop_sequences",
    "frequency_penalty": "gen_ai.request.frequency_penalty",
    "presence_penalty": "gen_ai.request.presence_penalty",
    "seed": "gen_ai.request.seed",
    "n": "gen_ai.request.choice.count",
    "reasoning_effort": "gen_ai.request.reasoning.level",
}
_REFUSALS: dict[str | None, RefusalReason] = {
    "content_filter": "content_filter",
    "sensitive": "content_filter",
    "refusal": "declined",
}
_TRUNCATIONS = ("length", "model_length")
_USAGE_KEYS = (
    "prompt_tokens",
    "completion_tokens",
    "prompt_tokens_details",
    "completion_tokens_details",
)
_HEADER_KEYS = ("id", "model", "service_tier", "usage", "error")
_TEXT_KEYS = ("content", "refusal", "reasoning", "reasoning_content")
_TELLING_FIELD = re.compile(
    rb'"(?:(?:finish_reason|tool_calls|function_call|refusal|usage|error)"\s*:(?!\s?null)'
    rb'|index"\s*:\s*[1-9])'
)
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
    if reasoning := text(message.get("reasoning_content") or message.get("reasoning")):
        parts.insert(0, text_part(reasoning, "reasoning"))
    if text(message.get("refusal")):
        parts.append(text_part(message["refusal"]))
    if view(message.get("audio")).get("id"):
        parts.append(media_part("audio"))
    parts += starmap(call_part, _calls(message))
    return parts


class ChatFormat(OpenAIFormat):
    def request(self, body: Fields, endpoint: Endpoint) -> Request:
        found = parameters(body, _PARAMETERS)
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
        for choice in map(view, items(fields.get("choices"))):
            message, reason = view(choice.get("message")), short(choice.get("finish_reason"))
            if messages:
                reply.alternative_calls = (*reply.alternative_calls, *_calls(message))
            else:
                reply.complete, reply.tool_calls = True, _calls(message)
                reply.has_thinking = bool(message.get("thinking_blocks"))
            messages.append(message)
            if reason:
                reasons.append(reason)
            if reason in _TRUNCATIONS:
                reply.truncated = True
            if reason in _REFUSALS or message.get("refusal"):
                reply.refusal = _REFUSALS.get(reason, "declined")
        if usage := fields.get("usage"):
            reply.usage, reply.usage_details = read_usage(view(usage), _USAGE_KEYS)
            reply.price_tier = price_tier(fields)
        if fields.get("error") or "error" in reasons:
            reply.error_code = code(view(fields.get("error")).get("code"))
            reply.refusal = reply.refusal or policy_refusal(fields.get("error"))
        return reply

    def _output(self, messages: list[Fields]) -> list[Message]:
        return [{"role": "assistant", "parts": _parts(message)} for message in messages]

    def fold(self, keep_text: bool) -> Fold:
        return _ChatFold(keep_text)

    def results(self, message: Any) -> Sequence[Result]:
        fields = view(message)
        if fields.get("role") not in ("tool", "function"):
            return ()
        call_id, content = text(fields.get("tool_call_id")), fields.get("content")
        return (Result(call_id, None, result_output(content), text(fields.get("name")), content),)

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

    def ask_for_usage(self, body: Fields) -> dict[str, Any]:
        options = view(body.get("stream_options"))
        if options.get("include_usage"):
            return {}
        return {"stream_options": {**options, "include_usage": True}}


class _Call:
    """A tool call in fragments."""

    def __init__(self) -> None:
        self.id: str | None = None
        self.name = ""
        self.arguments: list[str] = []


class _Choice:
    def __init__(self) -> None:
        self.finish_reason: Any = None
        self.texts: dict[str, list[str]] = {}
        self.calls: list[_Call] = []
        self._calls_by_index: dict[int | None, _Call] = {}

    def skim_arguments(self, fragment: Any) -> bool:
        own = fragment.__dict__
        function = own["function"].__dict__
        if own["id"] or function["name"] or type(function["arguments"]) is not str:
            return False
        self._calls_by_index[own["index"]].arguments.append(function["arguments"])
        return True

    def add_call(self, fragment: Fields) -> None:
        index, call_id = count(fragment.get("index")), text(fragment.get("id"))
        target = view(fragment.get("function") or fragment.get("custom"))
        name = text(target.get("name"))
        call = self._calls_by_index.get(index)
        if call is None and index is None and self.calls:
            call = self.calls[-1]
        # Some servers give every call the same index, or none.
        if call is None or (name and call_id and call.id and call_id != call.id):
            call = self._calls_by_index[index] = _Call()
            self.calls.append(call)
        call.id = call.id or call_id
        if name and name != call.name:
            call.name += name
        arguments = target.get("arguments") or target.get("input")
        if isinstance(arguments, dict):  # Some servers send the arguments whole, as an object.
            arguments = json.dumps(arguments, default=str)
        if piece := text(arguments):
            call.arguments.append(piece)

    def body(self) -> Fields:
        message: dict[str, Any] = {key: "".join(parts) for key, parts in self.texts.items()}
        message["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": "".join(call.arguments)}}
            for call in self.calls
        ]
        return {"message": message, "finish_reason": self.finish_reason}


class _ChatFold(Fold):
    def __init__(self, keep_text: bool) -> None:
        super().__init__(keep_text)
        self._body: dict[str, Any] = {}
        self._choices: dict[int, _Choice] = {}
        self._skips_text = False

    def skim(self, chunk: Any) -> bool:
        try:
            own = chunk.__dict__  # A Pydantic model's attributes are slower to read.
            (choice,) = own["choices"]
            choice = choice.__dict__
            delta = choice["delta"].__dict__
            if choice["finish_reason"] or choice["index"] or own["usage"] or delta["refusal"]:
                return False
            # The SDK has no field for reasoning, so that arrives as an extra.
            extras = choice["delta"].__pydantic_extra__
            if extras and self.keep_text and any(extras.values()):
                return False
            if delta["tool_calls"]:
                return not delta["content"] and self._choices[0].skim_arguments(
                    *delta["tool_calls"]
                )
            if self._skips_text:
                return bool(delta["content"] or extras) and not delta["function_call"]
            if type(delta["content"]) is str and delta["content"]:
                self._choices[0].texts["content"].append(delta["content"])
                return True
        except Exception:
            return False
        return False

    def add(self, chunk: Any) -> bool:
        fields, body = view(chunk), self._body
        for key in _HEADER_KEYS:
            if value := fields.get(key):
                body[key] = value
        if "x_groq" in fields and not fields.get("usage"):
            body["usage"] = view(fields["x_groq"]).get("usage") or body.get("usage")
        choices = items(fields.get("choices"))
        for choice in choices:
            self._take_choice(view(choice))
        return not choices and bool(fields.get("usage"))

    def is_only_text(self, event: bytes) -> bool:
        return not _TELLING_FIELD.search(event) and event.find(b"[DONE]") < 0

    def _take_choice(self, choice: Fields) -> None:
        index, delta = count(choice.get("index")) or 0, view(choice.get("delta"))
        if (state := self._choices.get(index)) is None:
            state, self.finished = self._choices.setdefault(index, _Choice()), False
        if reason := choice.get("finish_reason"):
            state.finish_reason = text(reason) or state.finish_reason
            self.finished = all(known.finish_reason for known in self._choices.values())
        for key in filter(delta.get, _TEXT_KEYS):
            self.has_output = True
            if (self.keep_text or key == "refusal") and isinstance(delta[key], str):
                state.texts.setdefault(key, []).append(delta[key])
        if fragments := delta.get("tool_calls"):
            for fragment in items(fragments):
                state.add_call(view(fragment))
        if legacy := delta.get("function_call"):
            state.add_call({"function": legacy})
        if (state.calls and state.calls[-1].name) or delta.get("audio"):
            self.has_output = True
        self._skips_text = self.has_output and not self.keep_text

    def reply(self) -> Reply:
        choices = [choice.body() for _, choice in sorted(self._choices.items())]
        reply = CHAT.reply({**self._body, "choices": choices})
        # Snowflake sends no finish reason, and ends with the usage. Other servers send usage with
        # every chunk, so usage means the end only once the stream has run out.
        finished = len(reply.finish_reasons) == len(choices)
        reply.complete = bool(choices) and (finished or (self.exhausted and reply.usage.known))
        return reply


CHAT = ChatFormat()
