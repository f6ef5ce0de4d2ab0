"""Content capture: what is recorded when it is on, and how much."""

import dataclasses
import json
import math
import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

from roundtrace._base.history import History
from roundtrace._base.records import Message
from roundtrace._base.safety import warn_once
from roundtrace._base.values import Unreadable, simplified

from . import names

MAX_TEXT_BYTES = 32 * 1024
MAX_ATTRIBUTE_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_ITEMS = 1000
WHOLE_CONVERSATION_BYTES = 8 * 1024
"""Up to this size a round holds its whole conversation, even if an earlier one does too."""

_MAX_EXCEPTION_BYTES = 1024
_ALWAYS_KEPT = 64  # This many bytes of any text are kept, so that names and ids survive.
_VALUE_BYTES = 16  # A value takes roughly this much room besides its text.
_CONVERSATIONS_KEPT = 4  # With fewer, side calls would displace the main conversation.
_TOO_LARGE = "[left out: too large]"
_BINARY = "[left out: binary data]"
_INLINE_DATA = re.compile(r"data:[\w.+/-]*(?:;[\w=.-]+){0,3};base64,[A-Za-z0-9+/=]*")
_LONG_BASE64 = 1024
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/_-]{60,}+={0,2}(?:\r?\n|\\n)?)++")
_decode = json.JSONDecoder().decode
_quoted = json.encoder.encode_basestring
_as_text = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode

_VARIABLES = (
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT",
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT",
)


def enabled_by_environment() -> bool:
    for variable in _VARIABLES:
        if value := os.environ.get(variable, "").strip().upper():
            if value not in ("SPAN_ONLY", "SPAN_AND_EVENT", "NO_CONTENT", "EVENT_ONLY", "FALSE"):
                warn_once(f"{variable}={value!r} is not valid, so content is off; use SPAN_ONLY")
            return value in ("SPAN_ONLY", "SPAN_AND_EVENT")
    return False


def _clip(text: str, limit: int) -> tuple[str, int]:
    """The text, cut to about `limit` bytes that OTLP can encode, and its size."""
    if len(text) <= limit and text.isascii():
        return text, len(text)
    encoded = text[:limit].encode(errors="replace")[:limit]
    kept = encoded.decode(errors="ignore")
    if len(kept) < len(text):
        return f"{kept}[... {len(text) - len(kept)} more characters]", len(encoded) + 32
    return kept, len(encoded)


def _without_binary(run: re.Match[str]) -> str:
    # Base64 uses most of its 64 symbols. Other long words, such as DNA or hex, use few.
    return _BINARY if len(run[0]) >= _LONG_BASE64 and len(set(run[0])) > 48 else run[0]


def exception_message(error: BaseException) -> str:
    return _clip(str(error), _MAX_EXCEPTION_BYTES)[0]


class _Budget:
    """Copies content into plain data, within the limits of one attribute."""

    def __init__(self) -> None:
        self.left = MAX_ATTRIBUTE_BYTES

    def text(self, text: str) -> str:
        if len(text) <= _ALWAYS_KEPT and text.isascii() and ";base64," not in text:
            self.left -= len(text)
            return text
        clipped, size = _clip(text, max(min(MAX_TEXT_BYTES, self.left), _ALWAYS_KEPT))
        self.left -= len(_quoted(clipped)) - len(clipped) + size  # JSON's escapes count too.
        if ";base64," in clipped:
            clipped = _INLINE_DATA.sub(_BINARY, clipped)
        # Prose has a space every few characters, so it is spared the slower search.
        for at in range(0, len(clipped) - 511, 512) if size > _LONG_BASE64 else ():
            if clipped.find(" ", at, at + 512) < 0:
                return _BASE64.sub(_without_binary, clipped)
        return clipped

    def value(self, value: Any, depth: int = 0) -> Any:
        """Any data: arguments, results and whatever a tool returns."""
        self.left -= _VALUE_BYTES
        kind = type(value)
        if kind is str:
            return self.text(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value.bit_length() < 64 else self.text(_TOO_LARGE)
        if kind is float:
            return value if math.isfinite(value) else str(value)  # JSON has no NaN.
        if issubclass(kind, (bytes, bytearray, memoryview)):
            return self.text(_BINARY)
        if depth >= MAX_DEPTH or self.left <= 0:
            return self.text(_TOO_LARGE)
        if kind is dict:
            return self._mapping(value, depth + 1)
        if kind is list:
            kept = [self.value(v, depth + 1) for v in islice(value, MAX_ITEMS) if self.left > 0]
            return kept if len(kept) == len(value) else [*kept, _TOO_LARGE]
        try:
            return self.value(simplified(value), depth)
        except Unreadable:  # An arbitrary object's text may be slow, or hold secrets.
            return self.text(f"<{kind.__name__}>")

    def _mapping(self, value: dict[Any, Any], depth: int) -> dict[str, Any]:
        kept = {
            self._key(key): self.value(item, depth)
            for key, item in islice(value.items(), MAX_ITEMS)
            if self.left > 0
        }
        return kept if len(kept) == len(value) else {**kept, "...": _TOO_LARGE}

    def _key(self, key: Any) -> str:
        return self.text((key if type(key) is str else str(self.value(key, MAX_DEPTH - 1)))[:256])

    def part(self, part: Message) -> Message:
        """A part keeps every key, so that it stays valid however little room is left."""
        kept = {}
        for key, value in part.items():
            self.left -= len(key)
            if key == "arguments" and value is not None:
                kept[key] = self.value(_parsed(value))
            elif type(value) is str:
                self.left -= _VALUE_BYTES
                kept[key] = self.text(value)
            elif key.startswith("server_tool_call"):
                kept[key] = self.part(value)
            elif value is not None or key == "response":
                kept[key] = self.value(value)
        return kept

    def parts(self, parts: Sequence[Message]) -> list[Message]:
        kept = [self.part(part) for part in parts if self.left > 0]
        return kept if len(kept) == len(parts) else [*kept, {"type": "text", "content": _TOO_LARGE}]

    def message(self, message: Message) -> Message:
        self.left -= 4 * _VALUE_BYTES
        return {"role": self.text(message["role"][:64]), "parts": self.parts(message["parts"])}


def _parsed(value: Any) -> Any:
    if type(value) is str and value[:1] in ("{", "[") and len(value) <= MAX_ATTRIBUTE_BYTES:
        try:
            return _decode(value)
        except (ValueError, RecursionError):
            pass
    return value


def tool_value(value: Any) -> str:
    """A tool's arguments or result, which the conventions want as an object."""
    kept = _Budget().value(_parsed(value))
    return _as_text(kept if isinstance(kept, dict) else {"value": kept})


def output_messages(messages: Sequence[Message]) -> str | None:
    budget = _Budget()
    kept = [budget.message(message) for message in messages if message["parts"] and budget.left > 0]
    return _as_text(kept) if kept else None


@dataclasses.dataclass(slots=True, eq=False)
class _Conversation:
    history: History
    size: int


class ConversationLog:
    """Remembers what a run's rounds have recorded, so that later ones need not repeat it."""

    def __init__(self, *, full: bool) -> None:
        self._full = full
        self._conversations: deque[_Conversation] = deque(maxlen=_CONVERSATIONS_KEPT)
        self._preamble: dict[str, list[Message]] = {}

    def request_attributes(
        self,
        messages: Sequence[Any],
        convert: Callable[[Any], Message],
        instructions: list[Message],
        definitions: list[Message],
    ) -> dict[str, Any]:
        earlier, shared = self._longest_match(messages)
        omitted = shared if earlier and earlier.size > WHOLE_CONVERSATION_BYTES else 0
        budget, kept = _Budget(), []
        for index in range(len(messages) - 1, omitted - 1, -1):  # The newest matter most.
            if budget.left <= 0:
                break
            kept.append(budget.message(convert(messages[index])))
        kept.reverse()
        attributes: dict[str, Any] = {names.INPUT_MESSAGES: _as_text(kept)}
        if omitted:
            attributes[names.ROUND_OMITTED_MESSAGES] = omitted
        if dropped := len(messages) - omitted - len(kept):
            attributes[names.ROUND_DROPPED_MESSAGES] = dropped

        size = MAX_ATTRIBUTE_BYTES - budget.left + (earlier.size if earlier and omitted else 0)
        for name, parts in (
            (names.SYSTEM_INSTRUCTIONS, instructions),
            (names.TOOL_DEFINITIONS, definitions),
        ):
            if parts and not (omitted and self._preamble.get(name) == parts):
                self._preamble[name] = parts
                budget = _Budget()
                attributes[name] = _as_text(
                    [budget.part(part) for part in parts if budget.left > 0]
                )
                size += MAX_ATTRIBUTE_BYTES - budget.left
        if not self._full:
            self._remember(messages, earlier, shared, size)
        return attributes

    def _longest_match(self, messages: Sequence[Any]) -> tuple[_Conversation | None, int]:
        matches = ((known, known.history.shared_with(messages)) for known in self._conversations)
        best, shared = max(matches, key=itemgetter(1), default=(None, 0))
        return best if shared else None, shared

    def _remember(
        self, messages: Sequence[Any], earlier: _Conversation | None, shared: int, size: int
    ) -> None:
        # A moved cache marker changes only the last few messages: it is the same conversation.
        if earlier and 2 * shared >= len(earlier.history.objects):
            self._conversations.remove(earlier)
            history = earlier.history
        else:
            history, shared = History(), 0
        history.remember(messages, shared)
        self._conversations.append(_Conversation(history, size))
