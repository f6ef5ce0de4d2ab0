"""Gemini's generateContent: the SDK's snake_case models, and the camelCase JSON of the wire."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import Any

from roundtrace._base.records import (
    Endpoint,
    Message,
    Reply,
    Request,
    ToolCall,
    Usage,
    known_sum,
    short,
)

from .base import ANY_TOOL, Fold, Format, GuardText, paragraphs
from .endings import read_endings
from .fields import REMOVED, Fields, changed, code, count, items, text, view
from .google_fields import snake_fields, with_field
from .google_stream import GenerateFold
from .parameters import parameters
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

# Where the SDK and the frameworks put a result that is plain text. Under another key it is data.
_TEXT_RESULT_KEYS = ("output", "result", "error", "content", "return_value")
_INPUT_KEYS = ("prompt_token_count", "tool_use_prompt_token_count")
_MODALITY_DETAILS = {
    "prompt_tokens_details": "input_{}_tokens",
    "candidates_tokens_details": "output_{}_tokens",
    "cache_tokens_details": "cache_{}_read_tokens",
}


def _name(value: Any) -> str | None:
    name = value and short(value.value if isinstance(value, Enum) else value)
    return None if not name or name.endswith("_UNSPECIFIED") else name


def _is_content(message: Any) -> bool:
    return "parts" in view(message)


def _parts_of(message: Any) -> Sequence[Any]:
    """The SDK takes a Content, a list of parts, or a bare part or text in its place."""
    if not _is_content(message):
        return message if isinstance(message, list) else (message,)
    parts = view(message)["parts"]
    return (parts,) if isinstance(parts, Mapping) else items(parts)


def _result(response: Any) -> Result:
    fields = view(response)
    output = fields.get("response")
    failed = bool(view(output).get("error"))
    raw = [output, *items(fields["parts"])] if fields.get("parts") else output
    return Result(text(fields.get("id")), failed, output, short(fields.get("name")), raw)


def _part(part: Any) -> Message:
    if isinstance(part, str):
        return text_part(part)
    fields = snake_fields(part)
    if isinstance(fields.get("text"), str):
        return text_part(fields["text"], "reasoning" if fields.get("thought") else "text")
    if call := view(fields.get("function_call")):
        return call_part(call.get("name"), call.get("args"), call.get("id"))
    if response := fields.get("function_response"):
        return result_part(_result(response))
    if media := snake_fields(fields.get("inline_data") or fields.get("file_data")):
        mime = text(media.get("mime_type")) or ""
        kind = mime.partition("/")[0]
        modality = kind if kind in ("image", "audio", "video") else "document"
        return media_part(modality, url=media.get("file_uri"), mime=mime)
    if program := view(fields.get("executable_code")):
        return server_call_part("code_execution", None, {"code": program.get("code")}, None)
    return other_part("google", next((key for key, value in fields.items() if value), None))


def _read_usage(usage: Fields, reply: Reply, *, has_ended: bool) -> None:
    thoughts = count(usage.get("thoughts_token_count"))
    input_tokens = known_sum(map(count, map(usage.get, _INPUT_KEYS)))
    # Gemini leaves out a count that is 0.
    least_output = 0 if has_ended and input_tokens is not None else None
    reply.usage = Usage(
        input_tokens,
        known_sum((count(usage.get("candidates_token_count")), thoughts, least_output)),
        count(usage.get("cached_content_token_count")),
        None,
        thoughts,
    )
    details = {}
    for key, template in _MODALITY_DETAILS.items():
        for entry in map(snake_fields, items(usage.get(key))):
            modality, tokens = _name(entry.get("modality")), count(entry.get("token_count"))
            if tokens and modality in ("TEXT", "IMAGE", "AUDIO", "VIDEO"):
                details[template.format(modality.lower())] = tokens
    reply.usage_details = details or None
    tier = (_name(usage.get("service_tier")) or _name(usage.get("traffic_type")) or "").lower()
    if tier and tier != "on_demand":
        reply.price_tier = ("service_tier", tier.rpartition("_")[2])


def _count_searches(grounding: Fields, reply: Reply) -> None:
    if queries := len(items(grounding.get("web_search_queries"))):
        # Before Gemini 3, a grounded prompt is billed once however many queries it makes.
        billed = 1 if (reply.model or "").startswith(("gemini-1", "gemini-2")) else queries
        reply.bills(web_searches=billed)
    chunks = map(snake_fields, items(grounding.get("grounding_chunks")))
    if grounding.get("retrieval_queries") or any(chunk.get("maps") for chunk in chunks):
        reply.bills(hosted_tools=1)


def _calls(candidate: Fields) -> list[ToolCall]:
    calls: list[ToolCall] = []
    for part in items(view(candidate.get("content")).get("parts")):
        call = snake_fields(snake_fields(part).get("function_call"))
        if name := short(call.get("name")):
            calls.append(ToolCall(name, call.get("args"), text(call.get("id"))))
        if calls and (pieces := items(call.get("partial_args"))):
            calls[-1] = calls[-1]._replace(arguments=_joined(calls[-1].arguments, pieces))
    return calls


def _joined(arguments: Any, pieces: Sequence[Any]) -> dict[str, Any]:
    """Vertex can stream arguments as values by JSON path, and a text value in several pieces."""
    joined = dict(view(arguments))
    for piece in map(snake_fields, pieces):
        path = (text(piece.get("json_path")) or "").removeprefix("$.")
        if isinstance(piece.get("string_value"), str):
            joined[path] = (text(joined.get(path)) or "") + piece["string_value"]
        else:
            number = piece.get("number_value")
            joined[path] = piece.get("bool_value") if number is None else number
    return joined


class GenerateFormat(Format):
    """For a body of `model`, `contents` and `config`, as the SDK passes them."""

    messages_key = "contents"

    def _config(self, body: Fields) -> Fields:
        return snake_fields(body.get("config"))

    def request(self, body: Fields, endpoint: Endpoint) -> Request:
        config, contents = self._config(body), body.get("contents")
        found = parameters(config)
        if config.get("response_mime_type") == "application/json":
            found["gen_ai.output.type"] = "json"
        if level := _name(snake_fields(config.get("thinking_config")).get("thinking_level")):
            found["gen_ai.request.reasoning.level"] = level
        model = short(body.get("model"))
        return Request(
            "generate_content",
            endpoint,
            model and model.rpartition("models/")[2],
            contents if isinstance(contents, list) else [contents],
            items(config.get("tools")),
            body,
            found,
            config.get("system_instruction"),
        )

    def reply(self, body: Any) -> Reply:
        fields = snake_fields(body)
        candidates = [snake_fields(candidate) for candidate in items(fields.get("candidates"))]
        reasons = [name for c in candidates if (name := _name(c.get("finish_reason")))]
        blocked = _name(snake_fields(fields.get("prompt_feedback")).get("block_reason"))
        reply = Reply(
            complete=bool(candidates or blocked),
            id=short(fields.get("response_id")),
            model=short(fields.get("model_version")),
            finish_reasons=reasons,
            output=lambda: [
                {
                    "role": "assistant",
                    "parts": [_part(p) for p in items(view(c.get("content")).get("parts"))],
                }
                for c in candidates
            ],
        )
        _read_usage(
            snake_fields(fields.get("usage_metadata")), reply, has_ended=bool(reasons or blocked)
        )
        parts = items(view(candidates[0].get("content")).get("parts")) if candidates else ()
        read_endings(reply, reasons, has_output=bool(parts))
        if candidates:
            reply.opening = opening(parts)
            _count_searches(snake_fields(candidates[0].get("grounding_metadata")), reply)
            reply.tool_calls = _calls(candidates[0])
            reply.alternative_calls = [call for other in candidates[1:] for call in _calls(other)]
        if blocked:
            reply.refusal = "guardrail" if blocked == "MODEL_ARMOR" else "prompt_blocked"
        if error := view(fields.get("error")):
            reply.error_code = code(error.get("status"))
        return reply

    def fold(self, keep_text: bool) -> Fold:
        return GenerateFold(keep_text, self.reply)

    def results(self, message: Any) -> Sequence[Result]:
        responses = (snake_fields(part).get("function_response") for part in _parts_of(message))
        return [_result(response) for response in responses if response]

    def definitions(self, tools: Sequence[Any]) -> list[Message]:
        found = []
        for tool in tools:
            if callable(tool):  # Automatic function calling takes the functions themselves.
                found.append(definition(getattr(tool, "__name__", None)))
                continue
            for kind, value in snake_fields(tool).items():
                if kind == "function_declarations":
                    found += [definition(view(function).get("name")) for function in items(value)]
                elif value is not None:
                    found.append(definition(kind, kind))
        return found

    def message(self, message: Any) -> Message:
        role = "assistant" if view(message).get("role") == "model" else "user"
        return {"role": role, "parts": [_part(part) for part in _parts_of(message)]}

    def instructions(self, instructions: Any) -> list[Message]:
        parts = [_part(part) for part in _parts_of(instructions)] if instructions else []
        return [part for part in parts if part["type"] == "text"]

    def attach(self, message: Any, guard_text: GuardText, *, apart: bool) -> list[Any]:
        # The text goes at the end of the last response, as Google advises. Gemini 3 would take a
        # part of its own for the start of a new turn.
        parts = list(_parts_of(message))
        last = max(i for i, part in enumerate(parts) if snake_fields(part).get("function_response"))
        response = snake_fields(parts[last])["function_response"]
        output = view(view(response).get("response"))
        key = next((key for key in _TEXT_RESULT_KEYS if isinstance(output.get(key), str)), None)
        if key is None:
            return [message, {"role": "user", "parts": [{"text": guard_text.joined()}]}]
        output = {**output, key: paragraphs((output[key], *guard_text))}
        parts[last] = with_field(
            parts[last], "function_response", with_field(response, "response", output)
        )
        if _is_content(message):
            return [with_field(message, "parts", parts)]
        return [parts] if isinstance(message, list) else parts

    def text_message(self, role: str, content: str) -> Any:
        return {"role": "model" if role == "assistant" else role, "parts": [{"text": content}]}

    def with_user_text(self, last: Sequence[Any], addition: str) -> list[Any]:
        return [*last, self.text_message("user", addition)]  # Gemini's roles need not alternate.

    def _calling(self, body: Fields) -> Fields:
        return snake_fields(
            snake_fields(self._config(body).get("tool_config")).get("function_calling_config")
        )

    def forced_tool(self, body: Fields) -> str | None:
        calling = self._calling(body)
        allowed = items(calling.get("allowed_function_names"))
        forces = (_name(calling.get("mode")) or "").upper() == "ANY"
        return (allowed[0] if len(allowed) == 1 else ANY_TOOL) if forces else None

    def honours_tool_choice(self, request: Request) -> bool:
        # Gemini rejects a tool configuration beside a cache.
        return not self._config(request.body).get("cached_content")

    def forbid_tools(self, request: Request) -> dict[str, Any]:
        if not any(tool["type"] == "function" for tool in self.definitions(request.tools)):
            return {}
        return self._with_tools(request, request.tools, {"mode": "NONE"})

    def offer_only(self, request: Request, names: Collection[str]) -> dict[str, Any]:
        functions = [tool for tool in request.tools if callable(tool)]
        declared = (
            items(snake_fields(tool).get("function_declarations")) for tool in request.tools
        )
        kept = [each for group in declared for each in group if view(each).get("name") in names]
        tools = self._named(functions, names) + [{"function_declarations": kept}] * bool(kept)
        is_forced = tools and self.forced_tool(request.body)
        return self._with_tools(request, tools, {"mode": "ANY"} if is_forced else None)

    def _with_tools(
        self, request: Request, tools: Sequence[Any], calling: Fields | None
    ) -> dict[str, Any]:
        given = snake_fields(self._config(request.body).get("tool_config"))
        settings = {**given, "function_calling_config": calling}
        tool_config = {key: value for key, value in settings.items() if value is not None}
        return self._with_config(
            request.body, {"tools": tools or REMOVED, "tool_config": tool_config or REMOVED}
        )

    def _with_config(self, body: Fields, changes: Fields) -> dict[str, Any]:
        given = body.get("config")
        config = changed({k: v for k, v in snake_fields(given).items() if v is not None}, changes)
        # `model_copy` would not validate, so the SDK's model is built anew.
        return {"config": type(given)(**config) if hasattr(given, "model_copy") else config}


class _GenerateWireFormat(GenerateFormat):
    """For the HTTP body itself, with the model added from the URL."""

    def _config(self, body: Fields) -> Fields:
        fields = snake_fields(body)
        return {**fields, **snake_fields(fields.get("generation_config"))}

    def _with_config(self, body: Fields, changes: Fields) -> dict[str, Any]:
        key = "tool_config" if "tool_config" in body else "toolConfig"
        return {"tools": changes["tools"], key: changes["tool_config"]}


GENERATE = GenerateFormat()
GENERATE_WIRE = _GenerateWireFormat()
