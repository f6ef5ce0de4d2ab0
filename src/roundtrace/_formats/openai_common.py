"""What OpenAI's Chat Completions and Responses formats share."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from roundtrace._base.records import Message, Request

from .base import ANY_TOOL, Format, GuardText, paragraphs
from .fields import REMOVED, Fields, items, text, view
from .parts import definition, media_part, other_part, text_part

_OPENAI_MODEL = re.compile(r"(?:^|/)(?:gpt-(?!oss)|chatgpt-|o\d)")
_TOOL_KEYS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call")


def is_openais_own(request: Request) -> bool:
    endpoint = request.endpoint
    return endpoint.provider == "azure.ai.openai" or (endpoint.host or "").endswith(
        "api.openai.com"
    )


def is_openai_model(request: Request) -> bool:
    return bool(_OPENAI_MODEL.search(request.model or ""))


def output_type(response_format: Any) -> dict[str, str]:
    kind = text(view(response_format).get("type"))
    return {"gen_ai.output.type": "text" if kind == "text" else "json"} if kind else {}


def content_parts(content: Any) -> list[Message]:
    if isinstance(content, str):
        return [text_part(content)] if content else []
    return [_content_part(view(part)) for part in items(content)]


def reasoning_in(block: Fields) -> str:
    pieces = block.get("thinking") or block.get("summary")
    return text(pieces) or "".join(text(view(piece).get("text")) or "" for piece in items(pieces))


def _content_part(part: Fields) -> Message:
    match part.get("type"):
        case "text" | "input_text" | "output_text":
            return text_part(part.get("text"))
        case "thinking" | "reasoning":  # Mistral and Databricks send reasoning as a block.
            return text_part(reasoning_in(part), "reasoning")
        case "refusal":
            return text_part(part.get("refusal"))
        case "image_url" | "input_image" | "computer_screenshot":
            image = part.get("image_url")
            url = text(image) or view(image).get("url")
            return media_part("image", url=url, file_id=part.get("file_id"))
        case "input_audio":
            return media_part("audio")
        case "file" | "input_file":
            file = view(part.get("file")) or part
            return media_part("document", url=file.get("file_url"), file_id=file.get("file_id"))
        case kind:
            return other_part("openai", kind)


def result_output(output: Any) -> Any:
    """A tool's result for capture: text as it is, and blocks without their binary data."""
    return (
        output
        if output is None or isinstance(output, str)
        else content_parts(items(output) or [output])
    )


def attach_beside(message: Any, key: str, guard_text: GuardText) -> list[Any]:
    """A notice joins the plain text under `key`, if any; all else follows as a user message."""
    result = view(message).get(key)
    following = guard_text.joined()
    if guard_text.notice and isinstance(result, str):
        message = {**view(message), key: paragraphs((result, guard_text.notice))}
        following = guard_text.warning
    return [message, {"role": "user", "content": following}] if following else [message]


class OpenAIFormat(Format):
    def definitions(self, tools: Sequence[Any]) -> list[Message]:
        found = []
        for tool in map(view, tools):
            kind = text(tool.get("type")) or "function"
            if kind == "namespace":
                found += self.definitions(items(tool.get("tools")))
            else:
                found.append(definition((view(tool.get(kind)) or tool).get("name"), kind))
        return found

    def forced_tool(self, body: Fields) -> str | None:
        choice = body.get("tool_choice") or body.get("function_call")
        allowed = view(view(choice).get("allowed_tools")) or view(choice)
        if choice == "required" or allowed.get("mode") == "required":
            return ANY_TOOL
        return self.definitions([allowed])[0]["name"] if allowed and "mode" not in allowed else None

    def honours_tool_choice(self, request: Request) -> bool:
        is_gateway = request.endpoint.provider == "openai"  # It is assumed for an unknown host.
        return is_openais_own(request) or (is_gateway and is_openai_model(request))

    def forbid_tools(self, request: Request) -> dict[str, Any]:
        key = "function_call" if items(request.body.get("functions")) else "tool_choice"
        return {key: "none"} if request.tools else {}

    def offer_only(self, request: Request, names: Collection[str]) -> dict[str, Any]:
        if kept := self._named(request.tools, names):
            # A choice that lists the allowed tools would name some that are gone.
            is_free = not self.forced_tool(request.body) and "tool_choice" in request.body
            key = "functions" if request.body.get("functions") else "tools"
            return {key: kept, **({"tool_choice": "auto"} if is_free else {})}
        return dict.fromkeys(_TOOL_KEYS, REMOVED)
