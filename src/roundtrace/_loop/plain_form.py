"""Writes a conversation's tool calls and results out as ordinary text.

A small model copies its own earlier calls for as long as it sees them, whatever it is told. So the
calls are taken out of the model's turns, and reported in the user's turn beside their results.
"""

import json
from collections.abc import Sequence
from typing import Any

from roundtrace._base.records import Message
from roundtrace._formats.base import Format, paragraphs
from roundtrace._formats.fields import view
from roundtrace._formats.parts import Result

# A message with one of these needs the tools, or a signature, that the plain form leaves out.
_REWRITTEN_PARTS = ("tool_call", "tool_call_response", "server_tool_call", "reasoning")
_SPOKEN_PARTS = ("text", "compaction")
_LONGEST_WORD = 1024


def _without_binary(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_binary(item) for item in value]
    if isinstance(value, dict) or view(value):
        return {key: _without_binary(item) for key, item in view(value).items() if item is not None}
    is_encoded = isinstance(value, str) and len(value) > _LONGEST_WORD and " " not in value
    is_text = not is_encoded or not value.isascii()
    return value if is_text and not isinstance(value, bytes) else "(binary data left out)"


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(map(view, value)):  # These are content blocks.
        return "\n".join(_as_text(view(block).get("text") or block) for block in value)
    return json.dumps(_without_binary(value), ensure_ascii=False, default=str)


def _described(call: Message) -> str:
    return f"The tool {call['name']} was called with {_as_text(call['arguments'] or {})}."


class _Writer:
    def __init__(self, format_: Format) -> None:
        self.messages: list[Any] = []
        self.reports: list[str] = []
        """What the next user's turn says."""
        self._format = format_
        self._calls: list[Message] = []

    def take(self, message: Any) -> None:
        read = self._format.message(message)
        parts, role = read["parts"], read["role"]
        said = paragraphs((p["content"] or "").strip() for p in parts if p["type"] in _SPOKEN_PARTS)
        needs_tools = any(part["type"] in _REWRITTEN_PARTS for part in parts)
        is_only_text = all(part["type"] == "text" for part in parts)
        if role == "assistant" and (needs_tools or is_only_text):
            if said:
                self.end_turn()
                self.messages.append(self._format.text_message("assistant", said))
            self._calls += [part for part in parts if part["type"] == "tool_call"]
        elif needs_tools or (role == "user" and is_only_text and self.reports):
            self.reports += [*map(self._reported, self._format.results(message)), said]
        else:  # Anything else, such as a question with an image, stays as it is.
            self.end_turn()
            self.messages[-1:] = self._format.followed_by(self.messages[-1:], message)

    def _reported(self, result: Result) -> str:
        """Results need not come in the order of their calls."""
        text = f"Its result: {_as_text(result.raw)}"
        for call in self._calls:
            if call["id"] == result.id if result.id else result.name in (None, call["name"]):
                self._calls.remove(call)
                return f"{_described(call)}\n\n{text}"
        return text

    def end_turn(self) -> None:
        # Some servers require the roles to alternate, so the text joins a user's turn if it can.
        if text := paragraphs(self.reports):
            self.messages[-1:] = self._format.with_user_text(self.messages[-1:], text)
        self.reports = []


def plain_form(format_: Format, messages: Sequence[Any], closing_text: str) -> list[Any]:
    """`messages` without any tool call or result, and with `closing_text` at the end."""
    writer = _Writer(format_)
    for message in messages:
        writer.take(message)
    writer.reports.append(closing_text)
    writer.end_turn()
    return writer.messages
