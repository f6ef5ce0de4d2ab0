"""Writes a conversation's tool calls and results out as ordinary text.

A small model copies its own earlier calls for as long as it sees them, whatever it is told. So the
calls are taken out of the model's turns, and reported in the user's turn beside their results.
"""

import json
from collections.abc import Sequence
from typing import Any

from roundtrace._base.records import Message
from roundtrace._formats.base import Format, paragraphs

_REWRITTEN_PARTS = ("tool_call", "tool_call_response", "reasoning")


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if type(value) is list and all(type(part) is dict for part in value):
        texts = (part["content"] if part.get("type") == "text" else part for part in value)
        return "\n".join(map(_as_text, texts))
    return json.dumps(value, ensure_ascii=False, default=str)


def _reported(part: Message) -> str:
    if part["type"] == "tool_call":
        return f"The tool {part['name']} was called with {_as_text(part['arguments'] or {})}."
    if part["type"] == "tool_call_response":
        return f"Its result: {_as_text(part['response'])}"
    return str(part["content"]) if part["type"] == "text" else f"({part['type']} left out)"


def plain_form(format_: Format, messages: Sequence[Any], closing_text: str) -> list[Any]:
    """`messages` without any tool call or result, and with `closing_text` at the end."""
    written: list[Any] = []
    reports: list[str] = []

    def write_reports() -> None:
        # Some servers require the roles to alternate, so the text joins a user's turn if it can.
        if reports:
            written[-1:] = format_.with_user_text(written[-1:], paragraphs(reports))
            reports.clear()

    for message in messages:
        read = format_.message(message)
        parts, is_models = read["parts"], read["role"] == "assistant"
        has_only_text = all(part["type"] == "text" for part in parts)
        if any(part["type"] in _REWRITTEN_PARTS for part in parts) or not parts:
            texts = [part["content"] for part in parts if is_models and part["type"] == "text"]
        elif is_models and has_only_text:
            texts = [part["content"] for part in parts]
        elif read["role"] == "user" and has_only_text and reports:
            texts = []
        else:  # Anything else, such as a question with an image, stays as it is.
            write_reports()
            written.append(message)
            continue
        if said := paragraphs(text.strip() for text in texts):
            write_reports()
            written.append(format_.text_message("assistant", said))
        reports += [_reported(p) for p in parts if not is_models or p["type"] == "tool_call"]
    reports.append(closing_text)
    write_reports()
    return written
