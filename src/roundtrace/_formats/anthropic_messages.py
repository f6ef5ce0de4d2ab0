"""Anthropic Messages, beta included."""

from collections.abc import Collection, Sequence
from typing import Any

from roundtrace._base.records import (
    Details,
    Endpoint,
    Message,
    Reply,
    Request,
    ToolCall,
    Usage,
    short,
    total_usage,
)
from roundtrace._base.vendors import REGIONAL_PREMIUM, USUAL_TIERS

from .anthropic_stream import MessagesFold
from .base import ANY_TOOL, Fold, Format, GuardText, usage_with_cache
from .endings import read_endings, refusal_in
from .fields import REMOVED, Fields, code, count, items, positive, text, view
from .openai_usage import stated_charge
from .parameters import parameters, thinking_setting
from .parts import (
    Result,
    call_part,
    definition,
    media_part,
    opening,
    other_part,
    result_part,
    server_call_part,
    text_part,
)

_USAGE_KEYS = (
    "input_tokens",
    "output_tokens",
    "cache_read_input_tokens",
    "cache_creation_input_tokens",
)


def _usage(usage: Fields) -> tuple[Usage, Details]:
    fresh, output, cache_read, cache_write = map(count, map(usage.get, _USAGE_KEYS))
    thinking = details = None
    if outputs := usage.get("output_tokens_details"):
        thinking = count(view(outputs).get("thinking_tokens"))
    if cache_write or usage.get("server_tool_use"):
        written, used = view(usage.get("cache_creation")), view(usage.get("server_tool_use"))
        details = positive(
            cache_write_1h_tokens=written.get("ephemeral_1h_input_tokens"),
            web_searches=used.get("web_search_requests"),
        )
    return usage_with_cache(fresh, output, cache_read, cache_write, thinking), details


def _read_usage(usage: Fields, reply: Reply) -> None:
    reply.usage, reply.usage_details = _usage(usage)
    if usage.get("speed") == "fast":
        reply.price_tier = ("speed", "fast")
    elif (tier := text(usage.get("service_tier"))) and tier not in USUAL_TIERS:
        reply.price_tier = ("processing", tier)
    if usage.get("inference_geo") == "us":
        reply.price_factor = REGIONAL_PREMIUM
    if "cost" in usage:
        reply.charge = stated_charge(usage)
    if steps := usage.get("iterations"):
        _read_steps([view(step) for step in items(steps)], reply)


def _read_steps(steps: list[Fields], reply: Reply) -> None:
    if all(step.get("type") == "message" for step in steps):
        return
    # The top-level figures leave out compaction, advisors and a model that was replaced.
    shares = [(text(step.get("model")), *_usage(step)) for step in steps]
    if not any(step.get("type") in ("message", "fallback_message") for step in steps):
        shares.append((None, reply.usage, reply.usage_details))
    elif searches := (reply.usage_details or {}).get("web_searches"):
        shares.append((None, Usage(0, 0), {"web_searches": searches}))
    total = total_usage(share for _, share, _ in shares)
    if total.reasoning_tokens is None:
        total += Usage(reasoning_tokens=reply.usage.reasoning_tokens)
    reply.usage, reply.usage_by_model = total, shares
    # A fallback model that served the call alone, with no attempt before it, is no refusal.
    tried = [text(step.get("model")) for step in steps if step.get("type") == "message"]
    for step in steps:
        if step.get("type") == "fallback_message" and any(m != step.get("model") for m in tried):
            reply.refusal = "fallback"


def _result(block: Fields) -> Result:
    content = block.get("content")
    failed = block.get("is_error") is True or block.get("status") == "failed"
    return Result(
        text(block.get("tool_use_id")),
        None if block.get("status") == "running" else failed,
        content if content is None or isinstance(content, str) else _parts(content),
        raw=content,
    )


def _parts(content: Any) -> list[Message]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(view(block)) for block in items(content)]


def _part(block: Fields) -> Message:
    match text(block.get("type")) or "":
        case "text":
            return text_part(block.get("text"))
        case "thinking":
            return text_part(block.get("thinking"), "reasoning")
        case "tool_use":
            return call_part(block.get("name"), block.get("input"), block.get("id"))
        case "tool_result":
            return result_part(_result(block))
        case "server_tool_use" | "mcp_tool_use" as kind:
            return server_call_part(kind, block.get("name"), block.get("input"), block.get("id"))
        case "image" | "document" as kind:
            source = view(block.get("source"))
            return media_part(
                kind,
                url=source.get("url"),
                file_id=source.get("file_id"),
                mime=source.get("media_type"),
            )
        case "compaction":
            return {"type": "compaction", "content": text(block.get("content"))}
        case kind if kind.endswith("_tool_result"):
            return {
                "type": "server_tool_call_response",
                "id": text(block.get("tool_use_id")),
                "server_tool_call_response": {"type": kind},
            }
        case kind:
            return other_part("anthropic", kind)


class MessagesFormat(Format):
    def request(self, body: Fields, endpoint: Endpoint) -> Request:
        found = parameters(body)
        if output := view(body.get("output_config")):
            if effort := short(output.get("effort")):
                found["gen_ai.request.reasoning.level"] = effort
            if view(output.get("format")):
                found["gen_ai.output.type"] = "json"
        request = Request(
            "chat",
            endpoint,
            short(body.get("model")),
            items(body.get("messages")),
            items(body.get("tools")),
            body,
            found,
            body.get("system") or None,
        )
        if previous := short(view(body.get("thread")).get("previous_message_id")):
            found["gen_ai.request.previous_response.id"], request.server_held = previous, True
        if "thinking" in body:
            request.thinking = thinking_setting(body["thinking"])
        if view(body.get("compaction")):
            request.operation, request.is_round = "compaction", False
        return request

    def reply(self, body: Any) -> Reply:
        fields = view(body)
        blocks = list(map(view, items(fields.get("content"))))
        reason = short(fields.get("stop_reason"))
        reply = Reply(
            short(fields.get("id")),
            short(fields.get("model")),
            (reason,) if reason else (),
            bool(reason or blocks),
        )
        reply.output = lambda: [{"role": "assistant", "parts": _parts(blocks)}]
        _read_usage(view(fields.get("usage")), reply)
        self._read_blocks(blocks, reply)
        if not reply.tool_calls:
            reply.opening = opening(blocks)
        read_endings(reply, reply.finish_reasons, has_output=bool(blocks))
        if "error" in fields and (error := view(fields["error"])):
            reply.error_code = code(error.get("type"))
            reply.refusal = reply.refusal or refusal_in(error)
        return reply

    def _read_blocks(self, blocks: list[Fields], reply: Reply) -> None:
        calls, unanswered = [], set()
        for block in blocks:
            kind = block.get("type")
            if kind == "tool_use" and (name := short(block.get("name"))):
                calls.append(ToolCall(name, block.get("input"), text(block.get("id"))))
                if view(block.get("caller")).get("type") not in (None, "direct"):
                    reply.results_only = True
            elif kind in ("thinking", "redacted_thinking"):
                reply.has_thinking = True
            elif kind in ("server_tool_use", "mcp_tool_use"):
                unanswered.add(text(block.get("id")))
                if (text(block.get("name")) or "").endswith("code_execution"):
                    reply.bills(containers=1)  # These are billed by the hour.
            elif kind == "fallback":
                reply.refusal = "fallback"
            elif kind != "text":
                unanswered.discard(text(block.get("tool_use_id")))
        reply.tool_calls = calls
        reply.results_only = reply.results_only or bool(unanswered)

    def fold(self, keep_text: bool) -> Fold:
        return MessagesFold(keep_text, self.reply)

    def results(self, message: Any) -> Sequence[Result]:
        fields = view(message)
        if fields.get("role") != "user":
            return ()
        blocks = map(view, items(fields.get("content")))
        return [_result(block) for block in blocks if block.get("type") == "tool_result"]

    def definitions(self, tools: Sequence[Any]) -> list[Message]:
        return [
            definition(tool.get("name"), None if tool.get("type") == "custom" else tool.get("type"))
            for tool in map(view, tools)
        ]

    def message(self, message: Any) -> Message:
        fields = view(message)
        return {"role": text(fields.get("role")) or "user", "parts": _parts(fields.get("content"))}

    def takes_text_now(self, messages: Sequence[Any]) -> bool:
        return view(messages[-1]).get("role") != "assistant"

    def attach(self, message: Any, guard_text: GuardText, *, apart: bool) -> list[Any]:
        # The text never goes inside a result, where Claude may take it for a prompt injection.
        blocks = list(items(view(message).get("content")))
        last = max(i for i, block in enumerate(blocks) if view(block).get("type") == "tool_result")
        blocks.insert(last + 1, {"type": "text", "text": guard_text.joined()})
        return [{**view(message), "content": blocks}]

    def forced_tool(self, body: Fields) -> str | None:
        choice = view(body.get("tool_choice"))
        return (
            (text(choice.get("name")) or ANY_TOOL)
            if choice.get("type") in ("any", "tool")
            else None
        )

    def honours_tool_choice(self, request: Request) -> bool:
        endpoint = request.endpoint
        if endpoint.provider != "anthropic":
            return endpoint.provider.startswith(("aws.", "gcp.", "azure."))
        return (endpoint.host or "").endswith("anthropic.com") or "claude" in (request.model or "")

    def offer_only(self, request: Request, names: Collection[str]) -> dict[str, Any]:
        kept = self._named(request.tools, names)
        # An MCP server must be named by one of the tools.
        return {"mcp_servers": REMOVED, "tools": kept or REMOVED} | (
            {} if kept else {"tool_choice": REMOVED}
        )

    def keeps_cache_without_tools(self, request: Request) -> bool:
        return False

    def forbid_tools(self, request: Request) -> dict[str, Any]:
        # A thread's tools stay active although its later requests do not list them.
        return {"tool_choice": {"type": "none"}} if request.tools or request.server_held else {}


MESSAGES = MessagesFormat()
