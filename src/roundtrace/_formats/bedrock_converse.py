"""Amazon Bedrock's Converse and ConverseStream."""

from collections.abc import Collection, Sequence
from typing import Any

from roundtrace._base.records import OTHER, Endpoint, Message, Reply, Request, ToolCall, short

from .base import ANY_TOOL, Fold, Format, GuardText, paragraphs, usage_with_cache
from .endings import read_endings
from .fields import REMOVED, Fields, changed, code, count, items, positive, text, view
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

_USAGE_KEYS = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheWriteInputTokens")


def _is_claude(request: Request) -> bool:
    return "anthropic." in (request.model or "")


def _result(result: Fields) -> Result:
    blocks = [view(block) for block in items(result.get("content"))]
    if len(blocks) == 1 and ("text" in blocks[0] or "json" in blocks[0]):
        output = blocks[0].get("text", blocks[0].get("json"))
    else:
        output = [block if "json" in block else _part(block) for block in blocks]
    status = result.get("status")  # Only some models take a status.
    failed = None if status is None else status == "error"
    return Result(text(result.get("toolUseId")), failed, output, raw=result.get("content"))


def _part(block: Fields) -> Message:
    kind = next(iter(block), None)
    value = view(block.get(kind)) if kind else {}
    match kind:
        case "text":
            return text_part(block["text"])
        case "reasoningContent":
            return text_part(view(value.get("reasoningText")).get("text"), "reasoning")
        case "toolUse" if value.get("type") == "server_tool_use":
            return server_call_part(
                "server_tool_use", value.get("name"), value.get("input"), value.get("toolUseId")
            )
        case "toolUse":
            return call_part(value.get("name"), value.get("input"), value.get("toolUseId"))
        case "toolResult":
            return result_part(_result(value))
        case "image" | "video" | "audio" | "document":
            return media_part(
                kind, url=view(view(value.get("source")).get("s3Location")).get("uri")
            )
        case _:
            return other_part("aws", kind)


def price_tier(service_tier: Any, latency: Any) -> tuple[str, str] | None:
    tier = "optimized" if latency == "optimized" else text(service_tier)
    return ("service_tier", tier) if tier else None


class ConverseFormat(Format):
    def request(self, body: Fields, endpoint: Endpoint) -> Request:
        found = parameters(view(body.get("inferenceConfig")))
        if view(body.get("outputConfig")).get("textFormat"):
            found["gen_ai.output.type"] = "json"
        return Request(
            "chat",
            endpoint,
            short(body.get("modelId")),
            items(body.get("messages")),
            items(view(body.get("toolConfig")).get("tools")),
            body,
            found,
            body.get("system"),
            thinking=thinking_setting(
                view(body.get("additionalModelRequestFields")).get("thinking")
            ),
        )

    def reply(self, body: Any) -> Reply:
        fields = view(body)
        message = view(view(fields.get("output")).get("message"))
        blocks = [view(block) for block in items(message.get("content"))]
        reason = short(fields.get("stopReason"))
        reply = Reply(
            complete=bool(reason or blocks),
            finish_reasons=(reason,) if reason else (),
            model=short(view(view(fields.get("trace")).get("promptRouter")).get("invokedModelId")),
            price_tier=price_tier(
                view(fields.get("serviceTier")).get("type"),
                view(fields.get("performanceConfig")).get("latency"),
            ),
            opening=opening(blocks),
            error_code=fields.get("error") and code(fields["error"]),
            output=lambda: [{"role": "assistant", "parts": [_part(block) for block in blocks]}],
        )
        read_endings(reply, reply.finish_reasons, has_output=bool(blocks))
        self._read_usage(view(fields.get("usage")), reply)
        run_by_server = {text(view(block.get("toolResult")).get("toolUseId")) for block in blocks}
        calls = []
        for block in blocks:
            use = view(block.get("toolUse"))
            name, call_id = short(use.get("name")), text(use.get("toolUseId"))
            if (
                name
                and use.get("type") != "server_tool_use"
                and not (call_id and call_id in run_by_server)
            ):
                calls.append(ToolCall(name, use.get("input"), call_id))
            elif name:  # Nova's web grounding and its code interpreter are billed apart.
                reply.bills(hosted_tools=1)
            if view(view(block.get("reasoningContent")).get("reasoningText")).get("signature"):
                reply.has_thinking = True
        reply.tool_calls = calls
        return reply

    def _read_usage(self, usage: Fields, reply: Reply) -> None:
        reply.usage = usage_with_cache(*map(count, map(usage.get, _USAGE_KEYS)))
        for entry in map(view, items(usage.get("cacheDetails"))):
            if entry.get("ttl") == "1h":
                reply.usage_details = positive(cache_write_1h_tokens=entry.get("inputTokens"))

    def fold(self, keep_text: bool) -> Fold:
        return _ConverseFold(keep_text)

    def results(self, message: Any) -> Sequence[Result]:
        fields = view(message)
        if fields.get("role") != "user":
            return ()
        results = (view(view(block).get("toolResult")) for block in items(fields.get("content")))
        return [_result(result) for result in results if result]

    def definitions(self, tools: Sequence[Any]) -> list[Message]:
        specs = (view(tool.get("toolSpec") or tool.get("systemTool")) for tool in map(view, tools))
        return [definition(spec.get("name")) for spec in specs if spec]

    def message(self, message: Any) -> Message:
        fields = view(message)
        parts = [_part(view(block)) for block in items(fields.get("content"))]
        return {"role": text(fields.get("role")) or "user", "parts": parts}

    def takes_text_after_results(self, request: Request) -> bool:
        # Llama, Palmyra and older Mistral models reject text beside a result.
        return _is_claude(request)

    def takes_text_now(self, messages: Sequence[Any]) -> bool:
        return view(messages[-1]).get("role") != "assistant"

    def attach(self, message: Any, guard_text: GuardText, *, apart: bool) -> list[Any]:
        # The text stays in the same message, as the roles must alternate.
        blocks = list(message["content"])
        last = max(i for i, block in enumerate(blocks) if view(block).get("toolResult"))
        if apart:
            blocks.insert(last + 1, {"text": guard_text.joined()})
        else:
            result = blocks[last]["toolResult"]
            content = list(items(result.get("content")))
            earlier = (
                content.pop()["text"] if content and text(view(content[-1]).get("text")) else ""
            )
            content.append({"text": paragraphs((earlier, *guard_text))})
            blocks[last] = {"toolResult": {**result, "content": content}}
        return [{**message, "content": blocks}]

    def text_block(self, content: str) -> Any:
        return {"text": content}

    def text_message(self, role: str, content: str) -> Any:
        return {"role": role, "content": [self.text_block(content)]}

    def followed_by(self, last: Sequence[Any], message: Any) -> list[Any]:
        if last and last[0]["role"] == message["role"]:  # The roles must alternate.
            return [{**message, "content": [*last[0]["content"], *message["content"]]}]
        return [*last, message]

    def forced_tool(self, body: Fields) -> str | None:
        own = view(view(body.get("additionalModelRequestFields")).get("tool_choice"))
        choice = view(view(body.get("toolConfig")).get("toolChoice"))
        if {*choice, text(own.get("type"))}.isdisjoint(("any", "tool")):
            return None
        return text((view(choice.get("tool")) or own).get("name")) or ANY_TOOL

    def honours_tool_choice(self, request: Request) -> bool:
        return _is_claude(request)  # Converse has no "none", but passes Claude's own through.

    def keeps_cache_without_tools(self, request: Request) -> bool:
        return False

    def forbid_tools(self, request: Request) -> dict[str, Any]:
        if not request.tools:
            return {}
        extra = view(request.body.get("additionalModelRequestFields"))
        return {
            "toolConfig": {"tools": request.tools},
            "additionalModelRequestFields": {**extra, "tool_choice": {"type": "none"}},
        }

    def offer_only(self, request: Request, names: Collection[str]) -> dict[str, Any]:
        if kept := self._named(request.tools, names):
            return {"toolConfig": {**request.body["toolConfig"], "tools": kept}}
        extra = view(request.body.get("additionalModelRequestFields"))
        own = changed(extra, {"tool_choice": REMOVED})
        return {"toolConfig": REMOVED, "additionalModelRequestFields": own or REMOVED}


class _Block:
    def __init__(self, start: Fields) -> None:
        self.start: Fields = {kind: dict(view(value)) for kind, value in start.items()}
        self.pieces: list[str] = []
        self.reasoning: dict[str, Any] | None = None
        self.stopped = False

    def body(self) -> Fields:
        joined = "".join(self.pieces)
        if "toolUse" in self.start:
            # Until the block stops, the arguments are still to come.
            return {
                "toolUse": {
                    **self.start["toolUse"],
                    "input": joined or ({} if self.stopped else ""),
                }
            }
        if self.reasoning is not None:
            return {"reasoningContent": {"reasoningText": {**self.reasoning, "text": joined}}}
        return self.start or {"text": joined}


class _ConverseFold(Fold):
    def __init__(self, keep_text: bool) -> None:
        super().__init__(keep_text)
        self._body: dict[str, Any] = {}
        self._blocks: dict[int | None, _Block] = {}

    def add(self, chunk: Any) -> None:
        event = view(chunk)
        if change := view(event.get("contentBlockDelta")):
            delta = view(change.get("delta"))
            if "text" not in delta or self.text_wanted > 0:
                self._take_delta(count(change.get("contentBlockIndex")), delta)
        elif start := view(event.get("contentBlockStart")):
            self._blocks[count(start.get("contentBlockIndex"))] = _Block(view(start.get("start")))
            self.has_output = self.has_output or bool(start.get("start"))
        elif stop := view(event.get("contentBlockStop")):
            if block := self._blocks.get(count(stop.get("contentBlockIndex"))):
                block.stopped = True
        elif "messageStop" in event:
            self.finished = True
            self._body["stopReason"] = view(event["messageStop"]).get("stopReason")
        elif "metadata" in event:
            self._body.update(view(event["metadata"]))
            self.usage_changes += 1
        elif "error" in event:
            self._body["error"] = view(event["error"]).get("type") or OTHER

    def _take_delta(self, index: int | None, delta: Fields) -> None:
        block = self._blocks.get(index) or self._blocks.setdefault(index, _Block({}))
        piece, keep = delta.get("text"), self.keep_text
        if isinstance(piece, str):
            self.text_wanted, keep = self.text_wanted - len(piece), True
        else:
            if "toolUse" in delta:
                piece, keep = view(delta["toolUse"]).get("input"), True
            elif reasoning := view(delta.get("reasoningContent")):
                piece, block.reasoning = (
                    reasoning.get("text"),
                    {"signature": reasoning.get("signature")},
                )
        if piece and isinstance(piece, str):
            self.has_output = True
            if keep:
                block.pieces.append(piece)

    def reply(self) -> Reply:
        content = [block.body() for block in list(self._blocks.values())]
        reply = CONVERSE.reply({**self._body, "output": {"message": {"content": content}}})
        reply.complete = bool(reply.finish_reasons)
        return reply


CONVERSE = ConverseFormat()
