"""Copies content into plain data: redacted, without binary data, and within a size."""

import json
import math
import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from roundtrace._base.records import Message
from roundtrace._base.values import Unreadable, simplified

Redact = Callable[[str], str]

MAX_TEXT_BYTES = 32 * 1024
MAX_ATTRIBUTE_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_ITEMS = 1000
TOO_LARGE = "[left out: too large]"

_ALWAYS_KEPT = 64  # This many bytes of any text are kept, so that names and ids survive.
_VALUE_BYTES = 16  # A value takes roughly this much room besides its text.
_BINARY = "[left out: binary data]"
_INLINE_DATA = re.compile(r"data:[\w.+/-]*(?:;[\w=.-]+){0,3};base64,[A-Za-z0-9+/=]*")
_LONG_BASE64 = 1024
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/_-]{60,}+={0,2}(?:\r?\n|\\n)?)++")
_decode = json.JSONDecoder().decode
_quoted = json.encoder.encode_basestring
# A part's own structure is no content, but a model can write anything into a name or an id.
_STRUCTURE = ("type", "modality", "mime_type", "name", "id")
_IDENTIFIER = re.compile(r"[\w./+-]{1,128}")


def clip(text: str, limit: int) -> tuple[str, int]:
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


class Copier:
    """Copies content into plain data, within the limits of one attribute."""

    __slots__ = ("_redact", "left")

    def __init__(self, room: int, redact: Redact | None) -> None:
        self.left, self._redact = room, redact

    def text(self, text: str) -> str:
        return self._fitted(self._redact(text) if self._redact else text)

    def _number(self, number: float) -> float | str:
        """A card's or a phone's number may be written as a number."""
        if self._redact and (redacted := self._redact(str(number))) != str(number):
            return self._fitted(redacted)
        return number

    def _fitted(self, text: str) -> str:
        if len(text) <= _ALWAYS_KEPT and text.isascii() and ";base64," not in text:
            self.left -= len(text)
            return text
        clipped, size = clip(text, max(min(MAX_TEXT_BYTES, self.left), _ALWAYS_KEPT))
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
            return self._number(value) if value.bit_length() < 64 else self._fitted(TOO_LARGE)
        if kind is float:
            return self._number(value) if math.isfinite(value) else str(value)  # JSON has no NaN.
        if issubclass(kind, (bytes, bytearray, memoryview)):
            return self._fitted(_BINARY)
        if depth >= MAX_DEPTH or self.left <= 0:
            return self._fitted(TOO_LARGE)
        if kind is dict:
            return self._mapping(value, depth + 1)
        if kind is list:
            kept = [self.value(v, depth + 1) for v in islice(value, MAX_ITEMS) if self.left > 0]
            return kept if len(kept) == len(value) else [*kept, TOO_LARGE]
        try:
            return self.value(simplified(value), depth)
        except Unreadable:  # An arbitrary object's text may be slow, or hold secrets.
            return self._fitted(f"<{kind.__name__}>")

    def _mapping(self, value: dict[Any, Any], depth: int) -> dict[str, Any]:
        kept = {
            self._key(key): self.value(item, depth)
            for key, item in islice(value.items(), MAX_ITEMS)
            if self.left > 0
        }
        return kept if len(kept) == len(value) else {**kept, "...": TOO_LARGE}

    def _key(self, key: Any) -> str:
        return (self.text(key) if type(key) is str else str(self.value(key, MAX_DEPTH - 1)))[:256]

    def part(self, part: Message) -> Message:
        """A part keeps every key, so that it stays valid however little room is left."""
        kept = {}
        for key, value in part.items():
            self.left -= len(key)
            if key == "arguments" and value is not None:
                kept[key] = self.value(parsed(value))
            elif type(value) is str:
                self.left -= _VALUE_BYTES
                is_structure = self._redact and key in _STRUCTURE and _IDENTIFIER.fullmatch(value)
                kept[key] = self._fitted(value) if is_structure else self.text(value)
            elif key.startswith("server_tool_call"):
                kept[key] = self.part(value)
            elif value is not None or key == "response":
                kept[key] = self.value(value)
        return kept

    def parts(self, parts: Sequence[Message]) -> list[Message]:
        kept = [self.part(part) for part in parts if self.left > 0]
        return kept if len(kept) == len(parts) else [*kept, {"type": "text", "content": TOO_LARGE}]

    def message(self, message: Message) -> Message:
        self.left -= 4 * _VALUE_BYTES
        return {"role": self._fitted(message["role"][:64]), "parts": self.parts(message["parts"])}


def parsed(value: Any) -> Any:
    if type(value) is str and value[:1] in ("{", "[") and len(value) <= MAX_ATTRIBUTE_BYTES:
        try:
            return _decode(value)
        except (ValueError, RecursionError):
            pass
    return value
