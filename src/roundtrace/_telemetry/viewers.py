"""What Phoenix and MLflow need beyond the conventions."""

import json
from collections.abc import Sequence

from roundtrace._base.records import Message

CACHE_WRITE_TOKENS = "gen_ai.usage.cache_creation.input_tokens"
"""The conventions' older name, by which Phoenix and Jaeger know writes to a cache."""
QUESTION, ANSWER = "input.value", "output.value"
"""Plain text on a run's span, for the lists of traces."""


def with_finish_reason(message: Message, reasons: Sequence[str]) -> Message:
    """Phoenix drops an output message that lacks this field, which the conventions deprecate."""
    message["finish_reason"] = reasons[0] if reasons else "error"
    return message


def plain_text(messages: str) -> str:
    """What captured messages say. An answer that is a tool's call is given as its arguments."""
    parts = [part for message in json.loads(messages)[:1] for part in message["parts"]]
    said = [part["content"] for part in parts if part["type"] == "text"]
    called = (json.dumps(p["arguments"], ensure_ascii=False) for p in parts if "arguments" in p)
    return "\n".join(said or called)
