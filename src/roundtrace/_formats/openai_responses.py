"""OpenAI Responses."""

from collections.abc import Collection, Sequence
from typing import Any

from roundtrace._base.records import Endpoint, Message, Reply, Request, ToolCall, short

from .base import (
    Fields,
    Fold,
    GuardText,
    Result,
    call_part,
    code,
    items,
    other_part,
    parameters,
    result_part,
    server_call_part,
    text,
    text_part,
    view,
)
from .openai_common import (
    OpenAIFormat,
    attach_beside,
    content_parts,
    output_type,
    policy_refusal,
    price_tier,
    read_usage,
    result_output,
)

_PARAMETERS = {
    "max_output_tokens": "gen_ai.request.max_tokens",
    "temperature": "gen_ai.request.temperature",
    "top_p": "gen_ai.request.top_p",
    "previous_response_id": "gen_ai.request.previous_response.id",
}
_USAGE_KEYS = ("input_tokens", "output_tokens", "input_tokens_details", "output_tokens_details")
# Each kind of call that a client may have to run, and the field that holds its arguments.
_ARGUMENTS_OF = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "computer_call": "action",
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
    "mcp_approval_request": "arguments",
}
_NOT_ARGUMENTS = ("id", "call_id", "status", "type", "execution")
_TEXT_DELTA = "response.output_text.delta"
# These events can be skipped, as the finished item brings all their content again.
_REPEATED_LATER = (
    f"event: {_TEXT_DELTA}".encode(),
    b"event: response.function_call_arguments.delta",
)
_FINISH_REASONS = {"content_filter": "content_filter", "steered": "stop"}


def _kind(item: Fields) -> str:
    return text(item.get("type")) or "message"


def _tools_in(item: Any) -> Sequence[Any]:
    fields = view(item)
    return items(fields.get("tools")) if fields.get("type") == "additional_tools" else ()


def _client_call(item: Fields) -> ToolCall | None:
    kind = _kind(item)
    if kind == "video_read_call" and item.get("execution") == "client":
        arguments = {key: value for key, value in item.items() if key not in _NOT_ARGUMENTS}
        return ToolCall("video_read", arguments, text(item.get("call_id")))
    if kind not in _ARGUMENTS_OF or item.get("execution") == "server":
        return None
    if view(item.get("environment")).get("type") not in (None, "local"):
        return None
    name = short(item.get("name")) or kind.removesuffix("_call")
    call_id = item.get("id" if kind == "mcp_approval_request" else "call_id")
    return ToolCall(name, item.get(_ARGUMENTS_OF[kind]) or item.get("actions"), text(call_id))


def _parts(item: Fields) -> list[Message]:
    kind = _kind(item)
    if kind == "message":
        return content_parts(item.get("content"))
    if kind == "reasoning":
        pieces = [*items(item.get("summary")), *items(item.get("content"))]
        return [text_part(view(piece).get("text"), "reasoning") for piece in pieces]
    if kind == "compaction":
        return [{"type": "compaction", "id": text(item.get("id"))}]
    if call := _client_call(item):
        return [call_part(*call)]
    if kind.endswith("_call"):
        arguments = item.get("arguments") or item.get("action")
        return [
            server_call_part(
                kind.removesuffix("_call"), item.get("name"), arguments, item.get("id")
            )
        ]
    return [other_part("openai", kind)]


class ResponsesFormat(OpenAIFormat):
    messages_key = "input"

    def request(self, body: Fields, endpoint: Endpoint) -> Request:
        found = parameters(body, _PARAMETERS)
        found.update(output_type(view(body.get("text")).get("format")))
        if effort := short(view(body.get("reasoning")).get("effort")):
            found["gen_ai.request.reasoning.level"] = effort
        conversation = body.get("conversation")
        if conversation := short(conversation) or short(view(conversation).get("id")):
            found["gen_ai.conversation.id"] = conversation
        given, tools = body.get("input"), items(body.get("tools"))
        if not tools:  # They may be given in an item of the input instead.
            tools = [tool for item in items(given) for tool in _tools_in(item)]
        return Request(
            "chat",
            endpoint,
            short(body.get("model")),
            [{"role": "user", "content": given}] if isinstance(given, str) else items(given),
            tools,
            body,
            found,
            text(body.get("instructions")),
            server_held=bool(conversation or "gen_ai.request.previous_response.id" in found),
            background=body.get("background") is True,
            is_round=not view(body.get("prompt_cache_options")).get("prewarm"),
        )

    def reply(self, body: Any) -> Reply:
        fields = view(body)
        output = [view(item) for item in items(fields.get("output"))]
        status = text(fields.get("status"))
        reply = Reply(
            queued=status in ("queued", "in_progress"),
            id=short(fields.get("id")),
            model=short(fields.get("model")),
            price_tier=price_tier(fields),
            output=lambda: [
                {"role": "assistant", "parts": [part for item in output for part in _parts(item)]}
            ],
        )
        reply.complete = not reply.queued and status != "cancelled" and bool(status or output)
        if usage := view(fields.get("usage")):
            reply.usage, reply.usage_details = read_usage(usage, _USAGE_KEYS)
        self._read_output(output, reply)
        reason = "tool_calls" if reply.tool_calls else "stop"
        if status == "incomplete":
            cause = text(view(fields.get("incomplete_details")).get("reason"))
            reason = _FINISH_REASONS.get(cause or "", "length")
            reply.truncated = reason == "length"
            if reason == "content_filter":
                reply.refusal = "content_filter"
        elif status == "failed" or fields.get("error"):
            reason = "error"
            reply.error_code = code(view(fields.get("error")).get("code"))
            reply.refusal = reply.refusal or policy_refusal(fields.get("error"))
        elif status == "cancelled":
            reply.error_code = "cancelled"
        reply.finish_reasons = (reason,) if reply.complete else ()
        return reply

    def _read_output(self, output: list[Fields], reply: Reply) -> None:
        calls, run_by_server, searches = [], set(), 0
        for item in output:
            kind = _kind(item)
            if kind == "message":
                if any(view(part).get("type") == "refusal" for part in items(item.get("content"))):
                    reply.refusal = "declined"
            elif call := _client_call(item):
                calls.append(call)
                if view(item.get("caller")).get("type") not in (None, "direct"):
                    reply.results_only = True  # A program reads this result, not the model.
            elif kind == "web_search_call":
                searches += view(item.get("action")).get("type") in (None, "search")
            elif kind.endswith("_output") and text(item.get("call_id")):
                run_by_server.add(item["call_id"])
        reply.tool_calls = [call for call in calls if call.id not in run_by_server]
        if searches:
            reply.usage_details = {**(reply.usage_details or {}), "web_searches": searches}

    def fold(self, keep_text: bool) -> Fold:
        return _ResponsesFold(keep_text)

    def results(self, message: Any) -> Sequence[Result]:
        fields = view(message)
        if _kind(fields) == "mcp_approval_response":  # The server runs the tool, out of our sight.
            return (Result(text(fields.get("approval_request_id"))),)
        if not _kind(fields).endswith("_output") or fields.get("execution") == "server":
            return ()
        failed, output = True if fields.get("status") == "failed" else None, fields.get("output")
        shown = output if _kind(fields) == "shell_call_output" else result_output(output)
        return (Result(text(fields.get("call_id")), failed, shown, raw=output),)

    def message(self, message: Any) -> Message:
        if results := self.results(message):
            return {"role": "tool", "parts": [result_part(results[0])]}
        fields = view(message)
        return {"role": text(fields.get("role")) or "assistant", "parts": _parts(fields)}

    def attach(self, message: Any, guard_text: GuardText, *, apart: bool) -> list[Any]:
        # The outputs of the built-in tools are JSON.
        is_prose = _kind(view(message)) in ("function_call_output", "custom_tool_call_output")
        return attach_beside(message, "output" if is_prose else "", guard_text)

    def text_block(self, content: str) -> Any:
        return {"type": "input_text", "text": content}

    def honours_tool_choice(self, request: Request) -> bool:
        # A stored prompt's tools, or those of an input item, cannot be taken out of the request.
        return super().honours_tool_choice(request) or not request.body.get("tools")

    def forbid_tools(self, request: Request) -> dict[str, Any]:
        return {"tool_choice": "none"} if request.tools or view(request.body.get("prompt")) else {}

    def offer_only(self, request: Request, names: Collection[str]) -> dict[str, Any]:
        has_other_tools = view(request.body.get("prompt")) or any(map(_tools_in, request.messages))
        changes = super().offer_only(request, names)
        return changes | {"tool_choice": "none"} if has_other_tools and not names else changes


class _ResponsesFold(Fold):
    def __init__(self, keep_text: bool) -> None:
        super().__init__(keep_text)
        self._response: dict[str, Any] = {}
        self._finished_items: list[Any] = []
        self._unfinished_text: list[str] = []
        self._refusing = False

    def is_only_text(self, event: bytes) -> bool:
        return event.startswith(_REPEATED_LATER)

    def add(self, chunk: Any) -> None:
        event = view(chunk)
        kind = event.get("type")
        if delta := event.get("delta"):
            self.has_output = True
            if kind == "response.refusal.delta":
                self._refusing = True
            elif self.keep_text and kind == _TEXT_DELTA and text(delta):
                self._unfinished_text.append(delta)
        elif response := view(event.get("response")):
            self._response = dict(response)
            self.finished = response.get("status") not in (None, "queued", "in_progress")
        elif kind == "response.output_item.added":
            self.has_output = self.has_output or bool(view(event.get("item")).get("name"))
        elif kind == "response.output_item.done":
            self._finished_items.append(event.get("item"))
            self._unfinished_text.clear()
        elif kind == "response.refusal.done":
            self._refusing = self.has_output = True
        elif kind == "error" or event.get("error"):
            self._response.update(status="failed", error=event.get("error") or event)

    def reply(self) -> Reply:
        # The last event repeats the whole output, except on servers that store nothing.
        output = list(items(self._response.get("output")) or self._finished_items)
        status = self._response.get("status") or "in_progress"
        if status == "in_progress" and self._unfinished_text:
            output.append({"type": "message", "content": "".join(self._unfinished_text)})
        reply = RESPONSES.reply({**self._response, "status": status, "output": output})
        if self._refusing:
            reply.refusal = reply.refusal or "declined"
        return reply


RESPONSES = ResponsesFormat()
