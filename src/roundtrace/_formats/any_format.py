"""The messages of `run.round(...)`, whose provider has no format of its own here."""

from collections.abc import Sequence
from typing import Any

from roundtrace._base.records import Message, short

from .fields import view
from .openai_chat import ChatFormat
from .parts import text_part


class _AnyFormat(ChatFormat):
    """Reads text, messages in the Chat shape and, failing those, any data."""

    def message(self, message: Any, role: str = "user") -> Message:
        fields = view(message)
        role = short(fields.get("role")) or role
        if isinstance(message, str):
            return {"role": role, "parts": [text_part(message)]}
        if fields.get("content") or fields.get("tool_calls"):
            return super().message({**fields, "role": role})
        return {"role": role, "parts": [{"type": "roundtrace.data", "value": message}]}

    def definitions(self, tools: Sequence[Any]) -> list[Message]:
        return super().definitions([{"name": t} if isinstance(t, str) else t for t in tools])


ANY_FORMAT = _AnyFormat()
