"""Calls that are paid for but are no rounds, such as embeddings. Only their usage is read."""

from functools import reduce
from typing import Any

from roundtrace._base.records import Endpoint, Reply, Request, Usage, short

from .base import Fold
from .fields import Fields, count, items, view
from .openai_chat import ChatFormat
from .openai_usage import CHAT_KEYS, RESPONSES_KEYS, read_usage

# Where the others put their counts: the path to an object, and its keys for input and output.
# Those with no key for output are for embeddings.
_PLACES = (
    (("amazon-bedrock-invocationMetrics",), "inputTokenCount", "outputTokenCount"),
    (("usage", "billed_units"), "input_tokens", "output_tokens"),  # Cohere
    (("delta", "usage", "billed_units"), "input_tokens", "output_tokens"),
    (("meta", "billed_units"), "input_tokens", "output_tokens"),
    (("usage_metadata",), "prompt_token_count", ""),  # Gemini
    (("usageMetadata",), "promptTokenCount", ""),
    ((), "prompt_eval_count", ""),  # Ollama
    (("usage",), "total_tokens", ""),  # Voyage, Jina
)


def _usage_elsewhere(body: Fields, *, has_output: bool) -> Usage:
    for path, input_key, output_key in _PLACES:
        if has_output and not output_key:
            continue
        counts = reduce(lambda fields, key: view(fields.get(key)), path, body)
        if (input_tokens := count(counts.get(input_key))) is not None:
            return Usage(input_tokens, count(counts.get(output_key)))
    vectors = (view(view(each).get("statistics")) for each in items(body.get("embeddings"))[:250])
    return Usage(sum(count(each.get("token_count")) or 0 for each in vectors) or None)  # Vertex


class UsageOnly(ChatFormat):
    """With no usage to be found, the call's span is there, and the run's cost is incomplete."""

    def __init__(self, operation: str, *, is_readable: bool = True) -> None:
        self._operation = operation
        self.is_readable = is_readable

    def request(self, body: Fields, endpoint: Endpoint) -> Request:
        model = short(body.get("model"))
        model = model and model.removeprefix("models/")
        return Request(self._operation, endpoint, model, (), (), body, {}, is_round=False)

    def reply(self, body: Any) -> Reply:
        fields = view(body)
        reply = Reply(short(fields.get("id")), short(fields.get("model")), complete=True)
        usage = view(fields.get("usage"))
        if keys := next((keys for keys in (RESPONSES_KEYS, CHAT_KEYS) if keys[0] in usage), None):
            read_usage(fields, usage, keys, reply)
        else:
            reply.usage = _usage_elsewhere(fields, has_output=self._operation != "embeddings")
        if self._operation == "embeddings" and reply.usage.known:
            reply.usage += Usage(output_tokens=0)
        return reply

    def fold(self, keep_text: bool) -> Fold:
        return _LastUsage(self)

    def ask_for_usage(self, request: Request, *, on_any_server: bool) -> dict[str, Any]:
        return {}


class _LastUsage(Fold):
    def __init__(self, format_: UsageOnly) -> None:
        super().__init__(keep_text=False)
        self._format, self._reply = format_, Reply(complete=True)

    def add(self, chunk: Any) -> None:
        if (reply := self._format.reply(chunk)).usage.known:
            self._reply = reply
            self.usage_changes += 1

    def reply(self) -> Reply:
        return self._reply


EMBEDDINGS = UsageOnly("embeddings")
COMPACTION = UsageOnly("compaction")
OTHER_TEXT = UsageOnly("text_completion")
"""Any model's text in a format that we do not have."""
MEDIA = UsageOnly("generate_content", is_readable=False)
"""Images, speech and the like, whose replies are large and whose prices are not by the token."""
