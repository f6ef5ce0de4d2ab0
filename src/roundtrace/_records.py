"""Plain data that passes between the formats, the recorder and the guards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

RoundOutcome = Literal["answer", "tool_calls", "refusal", "truncated", "error", "cancelled"]
ToolOutcome = Literal["ok", "error", "refused", "unknown"]
RunOutcome = Literal["completed", "round_limit", "error", "cancelled"]
RefusalReason = Literal["declined", "content_filter", "prompt_blocked", "guardrail", "fallback"]

Message = dict[str, Any]
"""A message or a part in the shape of the GenAI conventions."""


def add_known(first: int | None, second: int | None) -> int | None:
    """Add two counts, where None is unknown rather than zero."""
    if first is None:
        return second
    return first if second is None else first + second


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. None means that the provider did not report the count.

    `input_tokens` includes both cache counts, and `output_tokens` includes reasoning.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            add_known(self.input_tokens, other.input_tokens),
            add_known(self.output_tokens, other.output_tokens),
            add_known(self.cache_read_tokens, other.cache_read_tokens),
            add_known(self.cache_write_tokens, other.cache_write_tokens),
            add_known(self.reasoning_tokens, other.reasoning_tokens),
        )

    @property
    def known(self) -> bool:
        """Whether the provider reported an input or an output count."""
        return self.input_tokens is not None or self.output_tokens is not None


UNKNOWN_USAGE = Usage()


class ToolCall(NamedTuple):
    """A tool call that the model asked for. `arguments` is JSON text or parsed data."""

    name: str
    arguments: Any = None
    id: str | None = None


class ToolResult(NamedTuple):
    """The answer to a tool call. `failed` is None where the outcome is not known."""

    id: str | None = None
    failed: bool | None = None
    output: Any = None
    name: str | None = None


class Endpoint(NamedTuple):
    provider: str
    host: str | None = None
    port: int | None = None
    url: str | None = None


@dataclass(slots=True)
class Request:
    operation: str
    endpoint: Endpoint
    model: str | None
    messages: Sequence[Any] = ()
    tools: Sequence[Any] = ()
    instructions: Any = None
    parameters: dict[str, Any] = field(default_factory=dict)
    """Keyed by what follows `gen_ai.` in the attribute's name."""
    body: Mapping[str, Any] = field(default_factory=dict)
    server_held: bool = False
    """The provider keeps the history, and the request carries only what is new."""
    thinking: bool | None = None
    """Whether the request turns thinking on or off; None if it does not say."""
    background: bool = False
    is_round: bool = True
    editable: bool = True
    """False if the body is already signed."""


@dataclass(slots=True)
class Reply:
    complete: bool = False
    """The model reached its end, whatever the reason."""
    id: str | None = None
    model: str | None = None
    usage: Usage = UNKNOWN_USAGE
    usage_details: Mapping[str, int] | None = None
    """Parts of the usage that have a price or a modality of their own, by genai-prices' names."""
    usage_by_model: Sequence[tuple[str | None, Usage, Mapping[str, int] | None]] = ()
    """Set when the provider ran several models for one call."""
    price_tier: tuple[str, str] | None = None
    finish_reasons: Sequence[str] = ()
    tool_calls: Sequence[ToolCall] = ()
    alternative_calls: Sequence[ToolCall] = ()
    """The calls of choices after the first, which a loop does not run."""
    refusal: RefusalReason | None = None
    truncated: bool = False
    error_code: str | None = None
    """A failure that the provider reported under HTTP 200."""
    queued: bool = False
    """The work goes on in the background, and a later poll brings the result."""
    has_thinking: bool = False
    results_only: bool = False
    """The provider would reject text beside the results of these calls."""
    output: Callable[[], list[Message]] = list
    """Called only when content is captured."""


class GuardEvent(NamedTuple):
    """A guard's decision. `details` is keyed by what follows `roundtrace.guard.`."""

    name: Literal["round_warning", "repeat_notice", "round_limit", "tool_refused"]
    applied: bool
    details: Mapping[str, str | int]
    tool: str | None = None
    tool_label: str | None = None
    """The tool's name if the application declared it, so that it is safe as a metric label."""


@dataclass(frozen=True, slots=True)
class RoundInfo:
    """What the listeners receive. The fields after `model` are set once the round has ended."""

    agent: str
    index: int
    provider: str
    model: str | None
    outcome: RoundOutcome | None = None
    response_model: str | None = None
    usage: Usage = UNKNOWN_USAGE
    cost: float | None = None
    seconds: float | None = None
    tool_calls: tuple[str, ...] = ()
    refusal_reason: RefusalReason | None = None
    error: BaseException | None = None
