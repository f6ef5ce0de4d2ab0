"""OpenAI Responses."""

from collections.abc import Collection, Sequence
from typing import Any

from roundtrace._base.records import Endpoint, Message, Reply, Request, ToolCall, short
from roundtrace._base.vendors import ENDINGS

from .base import Fold, GuardText
from .endings import read_endings, refusal_in
from .fields import Fields, code, count, items, text, view
from .openai_common import OpenAIFormat, attach_beside, content_parts, output_type, result_output
from .openai_usage import RESPONSES_KEYS, read_usage
from .parameters import parameters
from .parts import Result, call_part, opening, other_part, result_part, server_call_part, text_part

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
# Each kind of call that the server may run, and what is billed for it beside the tokens. One that
# is not listed may be billed too, so it makes the cost incomplete.
HOSTED_CALLS = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "code_interpreter_call": "containers",
    "shell_call": "containers",
    "image_generation_call": "images",
    "mcp_call": None,
    "clock_call": None,
    "tool_search_call": None,
    "video_metadata_call": None,
    "video_read_call": None,
}
_NOT_ARGUMENTS = ("id", "call_id", "status", "type", "execution")
_TEXT_DELTA = "response.output_text.delta"
# These events can be skipped, as the finished item brings all their content again.
_REPEATED_LATER = (
    f"event: {_TEXT_DELTA}".encode(),
    b"event: response.function_call_arguments.delta",
)


def _kind(item: Fields) -> str:
    return text(item.get("type")) or "message"


def _tools_in(item: Any) -> Sequence[Any]:
    fields = view(item)
    return items(fields.get("tools")) if fields.get("type") == "additional_tools" else ()


def _client_call(item: Fields) -> ToolCall | None:
    kind = _kind(item)
    if kind not in _ARGUMENTS_OF and kind.endswith("_call") and item.get("execution") == "client":
        arguments = {key: value for key, value in item.items() if key not in _NOT_ARGUMENTS}
        return ToolCall(kind.removesuffix("_call"), arguments, text(item.get("call_id")))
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


def _count_hosted_calls(output: list[Fields], tool_usage: Fields, reply: Reply) -> None:
    billed: dict[str, int] = {}
    for item in output:
        kind = _kind(item)
        if kind.endswith("_call") and not _client_call(item):
            name = HOSTED_CALLS.get(kind, "hosted_tools")
            is_free = view(item.get("action")).get("type") in ("open_page", "find", "find_in_page")
            if name and not is_free:
                billed[name] = billed.get(name, 0) + 1
    if (searches := count(view(tool_usage.get("web_search")).get("num_requests"))) is not None:
        billed["web_searches"] = searches
    if billed := {name: calls for name, calls in billed.items() if calls}:
        reply.bills(**billed)


class ResponsesFormat(OpenAIFormat):
    messages_key = "input"

    def request(self, body: Fields, endpoint: Endpoint) -> Request:
        found = parameters(body)
        found.update(output_type(view(body.get("text")).get("format")))
        if effort := short(view(body.get("reasoning")).get("effort")):
            found["gen_ai.request.reasoning.level"] = effort
        conversation = body.get("conversation")
        if conversation := short(conversation) or short(view(conversation).get("id")):
            found["gen_ai.conversation.id"] = conversation
        given, tools = body.get("input"), items(body.get("tools"))
        if not tools:  # They may be given in an item of the input instead.
            tools = [tool for item in items(given) for tool in _tools_in(item)]
        is_round = not view(body.get("prompt_cache_options")).get("prewarm")
        return Request(
            "chat" if is_round else "prewarm",
            endpoint,
            short(body.get("model")),
            [{"role": "user", "content": given}] if isinstance(given, str) else items(given),
            tools,
            body,
            found,
            text(body.get("instructions")),
            server_held=bool(conversation or "gen_ai.request.previous_response.id" in found),
            background=body.get("background") is True,
            is_round=is_round,
        )

    def reply(self, body: Any) -> Reply:
        fields = view(body)
        output = [view(item) for item in items(fields.get("output"))]
        status = text(fields.get("status"))
        reply = Reply(
            queued=status in ("queued", "in_progress"),
            id=short(fields.get("id")),
            model=short(fields.get("model")),
            output=lambda: [
                {"role": "assistant", "parts": [part for item in output for part in _parts(item)]}
            ],
        )
        reply.complete = not reply.queued and status != "cancelled" and bool(status or output)
        if usage := view(fields.get("usage")):
            read_usage(fields, usage, RESPONSES_KEYS, reply)
        self._read_output(output, reply)
        _count_hosted_calls(output, view(fields.get("tool_usage")), reply)
        reason = "tool_calls" if reply.tool_calls else "stop"
        if status == "incomplete":
            cause = text(view(fields.get("incomplete_details")).get("reason")) or ""
            read_endings(reply, [cause if cause in ENDINGS else "length"], has_output=True)
            reason = "length" if reply.truncated else "stop" if cause == "steered" else cause
        elif status == "failed" or fields.get("error"):
            reason = "error"
            reply.error_code = code(view(fields.get("error")).get("code"))
            reply.refusal = reply.refusal or refusal_in(fields.get("error"))
        elif status == "cancelled":
            reply.error_code = "cancelled"
        reply.finish_reasons = (reason,) if reply.complete else ()
        return reply

    def _read_output(self, output: list[Fields], reply: Reply) -> None:
        calls, run_by_server = [], set()
        for item in output:
            kind = _kind(item)
            if kind == "message":
                if any(view(part).get("type") == "refusal" for part in items(item.get("content"))):
                    reply.refusal = "declined"
                if item.get("phase") != "commentary":
                    reply.opening = reply.opening or opening(item.get("content"))
            elif call := _client_call(item):
                calls.append(call)
                if namespace := short(item.get("namespace")):
                    reply.namespaces = {**(reply.namespaces or {}), call.id: namespace}
                if view(item.get("caller")).get("type") not in (None, "direct"):
                    reply.results_only = True  # A program reads this result, not the model.
            elif kind.endswith("_output") and text(item.get("call_id")):
                run_by_server.add(item["call_id"])
        reply.tool_calls = [call for call in calls if call.id not in run_by_server]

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
            self.usage_changes += 1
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
