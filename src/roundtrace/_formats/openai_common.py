"""What OpenAI's Chat Completions and Responses formats share."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from roundtrace._base.records import Details, Message, RefusalReason, Request, Usage

from .base import (
    ANY_TOOL,
    REMOVED,
    Fields,
    Format,
    GuardText,
    count,
    definition,
    items,
    media_part,
    other_part,
    paragraphs,
    positive,
    text,
    text_part,
    view,
)

_POLICY_CODES = frozenset(
    {
        "content_filter",
        "content_policy_violation",
        "ContentFiltered",
        "ResponsibleAIPolicyViolation",
        "bio_policy",
        "cyber_policy",
        "image_content_policy_violation",
        "misalignment_policy_violation",
    }
)

# DeepSeek, Mistral and Together report cached tokens under these keys.
_OTHER_CACHE_KEYS = ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")

_OPENAI_MODEL = re.compile(r"(?:^|/)(?:gpt-(?!oss)|chatgpt-|o\d)")
_TOOL_KEYS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call")

UsageKeys = tuple[str, str, str, str]
"""A format's keys for the input count, the output count, and the details of each."""


def is_openais_own(request: Request) -> bool:
    endpoint = request.endpoint
    return endpoint.provider == "azure.ai.openai" or (endpoint.host or "").endswith(
        "api.openai.com"
    )


def is_behind_a_gateway(request: Request) -> bool:
    """The host is none that we know, so the provider is only the client's own."""
    return request.endpoint.provider == "openai"


def is_openai_model(request: Request) -> bool:
    return bool(_OPENAI_MODEL.search(request.model or ""))


def policy_refusal(error: Any) -> RefusalReason | None:
    """The refusal in an error object, from a failed reply or an exception's body."""
    fields = view(error)
    inner = view(fields.get("innererror") or fields.get("inner_error"))
    if text(fields.get("code")) in _POLICY_CODES or text(inner.get("code")) in _POLICY_CODES:
        return "content_filter"
    # `invalid_prompt` also covers malformed requests; only the message tells them apart.
    if fields.get("code") == "invalid_prompt":
        message = text(fields.get("message")) or ""
        if "policy" in message or "safety" in message:
            return "prompt_blocked"
    return None


def read_usage(usage: Fields, keys: UsageKeys) -> tuple[Usage, Details]:
    input_tokens, output_tokens, inputs, outputs = map(usage.get, keys)
    input_tokens, output_tokens = count(input_tokens), count(output_tokens)
    cache_read = cache_write = reasoning = details = None
    if inputs or outputs:
        inputs, outputs = view(inputs), view(outputs)
        cache_read = count(inputs.get("cached_tokens"))
        cache_write = count(inputs.get("cache_write_tokens"))
        reasoning = count(outputs.get("reasoning_tokens"))
        heard, spoken = inputs.get("audio_tokens"), outputs.get("audio_tokens")
        if heard or spoken:
            details = positive(input_audio_tokens=heard, output_audio_tokens=spoken)
    if not cache_read and not usage.keys().isdisjoint(_OTHER_CACHE_KEYS):
        spelled = (count(usage.get(key)) for key in _OTHER_CACHE_KEYS)
        cache_read = next((tokens for tokens in spelled if tokens is not None), cache_read)
    # xAI and Gemini leave reasoning out of the output count, which shows in the total.
    if input_tokens is not None and output_tokens is not None:
        unlisted = (count(usage.get("total_tokens")) or 0) - input_tokens - output_tokens
        if unlisted > 0 and (unlisted == reasoning or not (reasoning or cache_read)):
            output_tokens, reasoning = output_tokens + unlisted, unlisted
    return Usage(input_tokens, output_tokens, cache_read, cache_write, reasoning), details


def price_tier(body: Fields) -> tuple[str, str] | None:
    tier = text(body.get("service_tier"))
    return ("service_tier", tier) if tier else None


def output_type(response_format: Any) -> dict[str, str]:
    kind = text(view(response_format).get("type"))
    return {"gen_ai.output.type": "text" if kind == "text" else "json"} if kind else {}


def content_parts(content: Any) -> list[Message]:
    if isinstance(content, str):
        return [text_part(content)] if content else []
    return [_content_part(view(part)) for part in items(content)]


def _content_part(part: Fields) -> Message:
    match part.get("type"):
        case "text" | "input_text" | "output_text":
            return text_part(part.get("text"))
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
    def refusal_in(self, error: BaseException) -> RefusalReason | None:
        return policy_refusal(getattr(error, "body", None))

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
        return is_openais_own(request) or (
            is_behind_a_gateway(request) and is_openai_model(request)
        )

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
