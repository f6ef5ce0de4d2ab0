"""Plain data that passes between the formats, the loop and the telemetry."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, attrgetter
from typing import Any, Literal, NamedTuple

RoundOutcome = Literal["answer", "tool_calls", "refusal", "truncated", "error", "cancelled"]
"""How a round ended."""
ToolOutcome = Literal["ok", "error", "refused", "unknown"]
LimitReason = Literal["round_limit", "stuck", "budget"]
"""Why a run is wrapped up."""
RunOutcome = Literal["completed", "error", "cancelled"] | LimitReason
RefusalReason = Literal["declined", "content_filter", "prompt_blocked", "guardrail", "fallback"]
"""Who or what refused a round."""
GuardEventName = Literal[
    "round_warning",
    "repeat_notice",
    "round_limit",
    "stuck",
    "budget_warning",
    "budget_limit",
    "tool_refused",
]

Message = dict[str, Any]
"""A message or a part in the shape of the GenAI conventions."""

Details = Mapping[str, int] | None
"""Parts of the usage that have a price or a modality of their own, by genai-prices' names.

A name that the library lacks stands for something that is billed at a price that we do not know.
"""

OTHER = "_OTHER"
"""The conventions' stand-in for a value that cannot be a name or a label."""

OPENING_CHARACTERS = 300
"""How much of a reply's text is read to tell whether it declines."""

_LONGEST_NAME = 256


def short(value: Any) -> str | None:
    """A name or an id, cut to a safe length and to text that OTLP can encode."""
    if not isinstance(value, str):
        return None
    if len(value) > _LONGEST_NAME or not value.isascii() or type(value) is not str:
        return value[:_LONGEST_NAME].encode(errors="replace").decode() or None
    return value or None


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. None means that the provider did not report the count.

    Args:
        input_tokens: All of the input, both cache counts included.
        output_tokens: All of the output, reasoning included.
        cache_read_tokens: The part of the input that was read from a cache.
        cache_write_tokens: The part of the input that was written to a cache.
        reasoning_tokens: The part of the output that was spent on reasoning.

    Example:
        >>> (roundtrace.Usage(100, 20) + roundtrace.Usage(input_tokens=50)).input_tokens
        150
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None

    def __add__(self, other: "Usage") -> "Usage":
        return total_usage((self, other))

    @property
    def known(self) -> bool:
        """Whether the provider reported an input or an output count."""
        return self.input_tokens is not None or self.output_tokens is not None


UNKNOWN_USAGE = Usage()
_counts_of = attrgetter(*Usage.__match_args__)


def total_usage(usages: Iterable[Usage]) -> Usage:
    """A count is unknown only if it is unknown in all of them."""
    usages = [usage for usage in usages if usage is not UNKNOWN_USAGE]
    if len(usages) < 2:
        return usages[0] if usages else UNKNOWN_USAGE
    columns = zip(*map(_counts_of, usages), strict=True)
    return Usage(*[None if c.count(None) == len(c) else sum(filter(None, c)) for c in columns])


def known_sum[Amount: (int, float)](amounts: Iterable[Amount | None]) -> Amount | None:
    """The sum of those that are known; None if none is."""
    known = [amount for amount in amounts if amount is not None]
    return reduce(add, known) if known else None


class ToolCall(NamedTuple):
    """A tool call that the model asked for, to report with `ManualRound.finish`.

    Args:
        name: The tool's name.
        arguments: JSON text, or parsed data.
        id: The provider's id for the call, if it gave one.
    """

    name: str
    arguments: Any = None
    id: str | None = None


class ToolResult(NamedTuple):
    """The answer to a tool call, to report with `Run.round(tool_results=...)`.

    Args:
        id: The id of the call that it answers. Without one, the name and the order decide.
        failed: Whether the call failed; None if that is not known.
        output: What the tool gave.
        name: The tool's name.
    """

    id: str | None = None
    failed: bool | None = None
    output: Any = None
    name: str | None = None


class ToolCost(NamedTuple):
    """An estimate of the input that one tool's results account for, in all rounds that carry them.

    Args:
        input_tokens: A part of the run's input tokens.
        cost: US dollars for those tokens; None if none of the rounds has a price.
    """

    input_tokens: int
    cost: float | None


class Endpoint(NamedTuple):
    """The server that a request goes to."""

    provider: str
    host: str | None = None
    port: int | None = None
    url: str | None = None
    is_known: bool = True
    """False if the host is none that we know, so that the provider is only assumed."""
    api_version: str | None = None


@dataclass(slots=True)
class Request:
    """A request in any format. Its messages and tools are still in that format's own shape."""

    operation: str
    endpoint: Endpoint
    model: str | None
    messages: Sequence[Any]
    tools: Sequence[Any]
    body: Mapping[str, Any]
    parameters: dict[str, Any]
    """The settings that go on the span, such as the temperature, by their attributes' names."""
    instructions: Any = None
    server_held: bool = False
    """The provider keeps the history, and the request carries only what is new."""
    thinking: bool | None = None
    """Whether the request turns thinking on or off; None if it does not say."""
    background: bool = False
    """The provider answers at once that it has queued the work, and the caller polls."""
    is_round: bool = True
    """False for a call that is paid for but is no part of the loop, such as an embedding."""
    editable: bool = True
    """False if the body is already signed."""


@dataclass(slots=True)
class Reply:
    """A reply in any format, as far as it has arrived."""

    id: str | None = None
    model: str | None = None
    finish_reasons: Sequence[str] = ()
    complete: bool = False
    """The model reached its end, whatever the reason."""
    usage: Usage = UNKNOWN_USAGE
    usage_details: Details = None
    usage_by_model: Sequence[tuple[str | None, Usage, Details]] = ()
    """Set when the provider ran several models for one call."""
    price_tier: tuple[str, str] | None = None
    price_factor: float = 1
    charge: float | None = None
    """The US dollars that the provider says it has billed."""
    opening: str = ""
    """The start of its text, which is there even without content capture."""
    tool_calls: Sequence[ToolCall] = ()
    alternative_calls: Sequence[ToolCall] = ()
    """The calls of choices after the first, which a loop does not run."""
    namespaces: Mapping[str | None, str] | None = None
    """By call id, for calls of tools whose names are unique only within a namespace."""
    refusal: RefusalReason | None = None
    truncated: bool = False
    error_code: str | None = None
    """A failure that the provider reported under HTTP 200."""
    was_rejected: bool = False
    """The provider turned the request down, so the call costs nothing."""
    queued: bool = False
    """The work goes on in the background, and a later poll brings the result."""
    has_thinking: bool = False
    results_only: bool = False
    """The provider would reject text beside the results of these calls."""
    output: Callable[[], list[Message]] = list
    """Called only when content is captured."""

    def bills(self, **counts: int) -> None:
        """Note what is billed beside the tokens, such as searches."""
        self.usage_details = {**(self.usage_details or {}), **counts}

    def tool_names(self) -> tuple[str, ...]:
        return tuple([call.name for call in (*self.tool_calls, *self.alternative_calls)])


class GuardEvent(NamedTuple):
    """A guard's decision. `details` is keyed by what follows `roundtrace.guard.`."""

    name: GuardEventName
    applied: bool
    details: Mapping[str, str | int]
    tool: str | None = None
    tool_label: str | None = None
    """The tool's name if the application declared it, so that it is safe as a metric label."""


@dataclass(frozen=True, slots=True)
class RoundInfo:
    """What `on_round_started` and `on_round_ended` receive.

    The fields after `model` are set only once the round has ended.

    Args:
        agent: The run's name.
        index: The round's place in the run, from 0.
        provider: Such as `openai` or `aws.bedrock`.
        model: The model that was asked.
        outcome: How the round ended.
        response_model: The model that answered.
        usage: The tokens that the provider reported.
        cost: US dollars; None if the usage or the price is unknown.
        seconds: How long the round took.
        tool_calls: The names of the tools that the model asked for.
        refusal_reason: Set if the outcome is `refusal`.
        declined_in_text: The outcome is `answer`, but the text seems to decline.
        error: What the SDK raised.
    """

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
    declined_in_text: bool = False
