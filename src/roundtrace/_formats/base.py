"""What a format provides."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from roundtrace._base.records import OPENING_CHARACTERS, Endpoint, Message, Reply, Request, Usage

from .fields import Fields, items, text, view
from .parts import Result, text_part

ReadReply = Callable[[Fields], Reply]
"""A format's reader of a whole reply, to which its fold gives what it has gathered."""

ANY_TOOL = "*"
"""A request forces the model to call a tool, but leaves it the choice."""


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
        fields = view(last[0] if last else None)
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
