"""What a format provides, and tolerant readers for data that nothing has validated."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from roundtrace._base.records import (
    OPENING_CHARACTERS,
    OTHER,
    Endpoint,
    Message,
    Reply,
    Request,
    Usage,
    short,
)

Fields = Mapping[str, Any]

_EMPTY: Fields = MappingProxyType({})
_LARGEST_COUNT = 2**53
_MOST_STOPS = 16
_CODE = re.compile(r"[A-Za-z0-9_.-]{1,64}")

ANY_TOOL = "*"
"""A request forces the model to call a tool, but leaves it the choice."""
REMOVED: Any = object()
"""Among the changes to a body, this value takes its key out."""


class Result(NamedTuple):
    """The answer to a tool call, as a request carries it."""

    id: str | None = None
    failed: bool | None = None
    """The provider's flag; None if the format has none."""
    output: Any = None
    """For capture, so without binary data."""
    name: str | None = None
    raw: Any = None
    """As it is sent. Two screenshots differ only here."""


def changed(body: Fields, changes: Fields) -> dict[str, Any]:
    return {key: value for key, value in {**body, **changes}.items() if value is not REMOVED}


def view(value: Any) -> Fields:
    """The fields of a dict or of an SDK's model; none for anything else."""
    if type(value) is dict:
        return value
    if value is None:
        return _EMPTY
    try:
        extra = value.__pydantic_extra__
    except AttributeError:
        if isinstance(value, Mapping):
            return value
        # The SDKs' placeholders for an omitted argument are falsy.
        return vars(value) if hasattr(value, "__dict__") and value else _EMPTY
    return {**value.__dict__, **extra} if extra else value.__dict__


def items(value: Any) -> Sequence[Any]:
    """A sequence's items; none for anything else. An iterator is never consumed."""
    if type(value) is list:
        return value
    if value is None or isinstance(value, (str, bytes)) or not isinstance(value, Sequence):
        return ()
    return list(value)


def text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def count(value: Any) -> int | None:
    if type(value) is int:
        return value if 0 <= value < _LARGEST_COUNT else None
    return count(int(value)) if type(value) is float and value.is_integer() else None


def code(value: Any) -> str:
    """A provider's error code, if it is short and plain enough to be a label."""
    candidate = str(value) if type(value) is int else value
    return candidate if isinstance(candidate, str) and _CODE.fullmatch(candidate) else OTHER


def positive(**counts: Any) -> dict[str, int] | None:
    return {name: n for name, value in counts.items() if value and (n := count(value))} or None


def usage_with_cache(
    fresh: int | None,
    output: int | None,
    cache_read: int | None,
    cache_write: int | None,
    reasoning: int | None = None,
) -> Usage:
    """For a provider whose input count leaves the cache out."""
    if cache_read is not None or cache_write is not None:
        fresh = (fresh or 0) + (cache_read or 0) + (cache_write or 0)
    return Usage(fresh, output, cache_read, cache_write, reasoning)


def parameters(body: Fields, names: Mapping[str, str]) -> dict[str, Any]:
    """The request parameters in `body`, renamed by `names` and typed as the conventions ask."""
    found: dict[str, Any] = {}
    for key in filter(names.__contains__, body):
        name, value = names[key], body[key]
        if value is None:
            continue
        if name == "gen_ai.request.stop_sequences":
            stops = [value] if isinstance(value, str) else items(value)
            if stops := list(filter(None, map(short, stops[:_MOST_STOPS]))):
                found[name] = stops
        elif name in _TEXT_PARAMETERS:
            if value := short(value):
                found[name] = value
        elif type(value) in (int, float) and abs(value) < 2**63:
            found[name] = int(value) if name in _WHOLE_PARAMETERS else float(value)
    if found and found.get("gen_ai.request.choice.count") == 1:
        del found["gen_ai.request.choice.count"]
    return found


_TEXT_PARAMETERS = frozenset(
    {"gen_ai.request.reasoning.level", "gen_ai.request.previous_response.id"}
)
_WHOLE_PARAMETERS = frozenset(
    {
        "gen_ai.request.max_tokens",
        "gen_ai.request.seed",
        "gen_ai.request.top_k",
        "gen_ai.request.choice.count",
    }
)


def thinking_setting(thinking: Any) -> bool | None:
    """Whether Claude's `thinking` parameter turns thinking on; None if it is not given."""
    kind = view(thinking).get("type")
    return None if kind is None else kind != "disabled"


def opening(blocks: Any) -> str:
    """The start of a reply's text, given as text or as blocks of which some have a `text`."""
    if type(blocks) is str:
        return blocks[:OPENING_CHARACTERS]
    found = ""
    for block in map(view, items(blocks)):
        if (piece := text(block.get("text"))) and not block.get("thought"):
            found += piece[: OPENING_CHARACTERS - len(found)]
    return found


def text_part(content: Any, kind: str = "text") -> Message:
    return {"type": kind, "content": content if isinstance(content, str) else ""}


def call_part(name: Any, arguments: Any, call_id: Any) -> Message:
    return {
        "type": "tool_call",
        "id": text(call_id),
        "name": text(name) or "",
        "arguments": arguments,
    }


def result_part(result: Result) -> Message:
    return {"type": "tool_call_response", "id": result.id, "response": result.output}


def server_call_part(kind: str, name: Any, arguments: Any, call_id: Any) -> Message:
    return {
        "type": "server_tool_call",
        "id": text(call_id),
        "name": text(name) or kind,
        "server_tool_call": {"type": kind, "arguments": arguments},
    }


def media_part(modality: str, *, url: Any = None, file_id: Any = None, mime: Any = None) -> Message:
    """A reference to an image, a sound or a document. Inline bytes are never recorded."""
    part: Message = {"type": "blob", "modality": modality}
    if text(file_id):
        part.update(type="file", file_id=file_id)
    elif text(url) and url.startswith("data:"):
        mime = url[5:100].partition(",")[0].partition(";")[0]
    elif text(url):
        part.update(type="uri", uri=url)
    if text(mime):
        part["mime_type"] = mime
    return part


def other_part(vendor: str, kind: Any) -> Message:
    return {"type": f"{vendor}.{text(kind) or 'unknown'}"}


def definition(name: Any, kind: Any = None) -> Message:
    kind = text(kind) or "function"
    return {"type": kind, "name": text(name) or kind}


class GuardText(NamedTuple):
    """What the guards add after one batch of results. Either part may be empty."""

    notice: str
    warning: str

    def joined(self) -> str:
        return paragraphs(self)


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


class Fold(ABC):
    """Gathers a stream's chunks into the shape of a finished reply."""

    def __init__(self, keep_text: bool) -> None:
        self.keep_text = keep_text
        self.text_wanted = sys.maxsize if keep_text else OPENING_CHARACTERS
        """How many more characters of the answer's own text are to be kept."""
        self.usage_changes = 0
        """How many chunks have brought usage. Until this changes, the usage need not be read."""
        self.has_output = False
        self.finished = False
        """The model has stopped, though usage and the like may follow."""
        self.exhausted = False
        """The stream has run out, rather than being left early."""

    def skim(self, chunk: Any) -> bool:
        """Take the usual chunk, which has only more text or arguments, cheaply. Never raises.

        False leaves the chunk to `add`, which must be given the first output. Only a format whose
        `add` takes over a microsecond should have this second path.
        """
        return False

    @abstractmethod
    def add(self, chunk: Any) -> bool | None:
        """Take one chunk. The result is True if the chunk held nothing but usage."""

    def is_only_text(self, event: bytes) -> bool:
        """Whether an unparsed event holds only text. If so, what is wanted of it has been taken."""
        return False

    @abstractmethod
    def reply(self) -> Reply:
        """The reply so far."""


class Format(ABC):
    """One wire format. It reads requests and replies, and makes the changes for a request's copy.

    A format keeps no state, and knows nothing of spans, runs or `await`.
    """

    messages_key = "messages"
    is_readable = True
    """False if nothing is to be learnt from the body of a reply."""
    streams_lines = False
    """Its stream is lines of JSON, and not server-sent events."""

    @abstractmethod
    def request(self, body: Fields, endpoint: Endpoint) -> Request: ...

    @abstractmethod
    def reply(self, body: Any) -> Reply: ...

    @abstractmethod
    def fold(self, keep_text: bool) -> Fold: ...

    @abstractmethod
    def results(self, message: Any) -> Sequence[Result]:
        """The tool results in one message of a request."""

    @abstractmethod
    def definitions(self, tools: Sequence[Any]) -> list[Message]:
        """The type and name of each tool that a request offers."""

    @abstractmethod
    def message(self, message: Any) -> Message:
        """One message of a request, in the shape of the conventions."""

    def instructions(self, instructions: Any) -> list[Message]:
        """System instructions that travel apart from the messages, as text parts."""
        if isinstance(instructions, str):
            return [text_part(instructions)]
        blocks = (view(block).get("text") for block in items(instructions))
        return [text_part(block) for block in blocks if text(block)]

    def takes_text_after_results(self, request: Request) -> bool:
        """False where text is only accepted inside a result."""
        return True

    def takes_text_now(self, messages: Sequence[Any]) -> bool:
        return True

    @abstractmethod
    def attach(self, message: Any, guard_text: GuardText, *, apart: bool) -> list[Any]:
        """What replaces a batch's last message of results. `message` is not changed.

        `apart` is the answer of `takes_text_after_results`.
        """

    def distrusts_text_in_results(self, request: Request) -> bool:
        """True for a model that may take instructions inside a result for a prompt injection."""
        return False

    def text_message(self, role: Literal["user", "assistant"], content: str) -> Any:
        return {"role": role, "content": content}

    def with_user_text(self, last: Sequence[Any], addition: str) -> list[Any]:
        """What replaces a conversation's last message, if any, so that it ends in this text."""
        fields = view(last[0]) if last else _EMPTY
        if fields.get("role") != "user":
            return [*last, self.text_message("user", addition)]
        content = fields.get("content")
        if isinstance(content, str):
            return [{**fields, "content": paragraphs((content, addition))}]
        return [{**fields, "content": [*items(content), self.text_block(addition)]}]

    def followed_by(self, last: Sequence[Any], message: Any) -> list[Any]:
        """What replaces a conversation's last message, if any, so that `message` comes next."""
        return [*last, message]

    def text_block(self, content: str) -> Any:
        return {"type": "text", "text": content}

    @abstractmethod
    def forced_tool(self, body: Fields) -> str | None:
        """The tool that the request makes the model call, or `ANY_TOOL`."""

    @abstractmethod
    def honours_tool_choice(self, request: Request) -> bool:
        """Whether this server is known to obey `forbid_tools`. Others ignore it, or answer 400."""

    def keeps_cache_without_tools(self, request: Request) -> bool:
        """Whether a request that forbids tools can still be read from the provider's cache."""
        return self.honours_tool_choice(request)

    @abstractmethod
    def forbid_tools(self, request: Request) -> dict[str, Any]:
        """The changes to the body that forbid tool calls, and keep the list of tools."""

    @abstractmethod
    def offer_only(self, request: Request, names: Collection[str]) -> dict[str, Any]:
        """The changes to the body that leave only these tools in it, or none."""

    def _named(self, tools: Iterable[Any], names: Collection[str]) -> list[Any]:
        return [t for t in tools if any(found["name"] in names for found in self.definitions([t]))]

    def ask_for_usage(self, request: Request, *, on_any_server: bool) -> dict[str, Any]:
        """The changes to the body that make a stream report usage, where it would not."""
        return {}
