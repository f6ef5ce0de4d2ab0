"""Content capture: whether it is on, and the JSON text of each content attribute."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from roundtrace._base.records import Message
from roundtrace._base.safety import warn_once

from . import viewers
from .copying import MAX_ATTRIBUTE_BYTES, Copier, Redact, clip, parsed

_MAX_EXCEPTION_BYTES = 1024
_LEAST_ROOM = 16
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


class Capture:
    """Writes one run's content. `longest` is the length at which the SDK would cut an attribute."""

    def __init__(self, redact: Redact | None = None, longest: int | None = None) -> None:
        self._redact, self._longest = redact, longest

    def as_json(self, copy: Callable[[Copier], Any], nothing: str = "[]") -> str:
        """The SDK's own cut would leave JSON that no viewer can read, so we make it fit first."""
        room = min(MAX_ATTRIBUTE_BYTES, self._longest or MAX_ATTRIBUTE_BYTES)
        while room >= _LEAST_ROOM:
            text = _as_text(copy(Copier(room, self._redact)))
            if self._longest is None or len(text) <= self._longest:
                return text
            room = room * 2 // 3
        return nothing

    def exception_message(self, error: BaseException) -> str:
        message = self._redact(str(error)) if self._redact else str(error)
        return clip(message, _MAX_EXCEPTION_BYTES)[0]

    def failure_message(self, result: Any) -> str:
        """The conventions allow no result on a failed call, so its start goes in the status."""
        kept = Copier(_MAX_EXCEPTION_BYTES, self._redact).value(result)
        return clip(kept if type(kept) is str else _as_text(kept), _MAX_EXCEPTION_BYTES)[0]

    def tool_value(self, value: Any) -> str:
        """A tool's arguments or result, which the conventions want as an object."""

        def copy(copier: Copier) -> Any:
            kept = copier.value(parsed(value))
            return kept if isinstance(kept, dict) else {"value": kept}

        return self.as_json(copy, "{}")

    def parts(self, parts: Sequence[Message]) -> str:
        return self.as_json(lambda copier: [copier.part(p) for p in parts if copier.left > 0])

    def messages(self, messages: Sequence[Message]) -> str:
        return self.as_json(lambda copier: list(map(copier.message, messages)))

    def output_messages(self, messages: Sequence[Message], reasons: Sequence[str]) -> str | None:
        def copy(copier: Copier) -> Any:
            return [
                viewers.with_finish_reason(copier.message(message), reasons[index : index + 1])
                for index, message in enumerate(messages)
                if message["parts"] and copier.left > 0
            ]

        text = self.as_json(copy)
        return None if text == "[]" else text
