"""The guards' exceptions, and what an exception means for a span."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# Frameworks pause or redirect a run by raising these. They are listed by package and name, so
# that we import no framework.
_CONTROL_FLOW = frozenset(
    {
        ("concurrent", "CancelledError"),
        ("asyncio", "CancelledError"),
        ("langgraph", "GraphBubbleUp"),
        ("pydantic_ai", "ApprovalRequired"),
        ("pydantic_ai", "CallDeferred"),
        ("pydantic_ai", "SkipToolExecution"),
    }
)


class ToolRefused(Exception):  # noqa: N818 - a name of the contract
    """A guard declined to run a decorated tool. The message is written for the model.

    After repeated failures it is also an instance of the last failure's class, so the handler that
    caught those failures catches the refusal too.
    """

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""

    def __reduce__(self) -> tuple[Any, ...]:
        # The subclasses made by `refusal_like` cannot be imported by name.
        return ToolRefused, self.args


class RoundLimitExceeded(Exception):  # noqa: N818 - a name of the contract
    """The model kept asking for tools past `max_tool_rounds`; the request was not sent."""


class RaisedFailure(NamedTuple):
    """What a refusal needs of a tool's exception, without keeping its traceback alive."""

    kind: type[BaseException]
    attributes: Mapping[str, object]


def refusal_like(failure: RaisedFailure, text: str) -> ToolRefused:
    """A `ToolRefused` that the handler which caught the tool's failures catches too."""
    try:
        kind = _refusal_class(failure.kind)
        members = ([ToolRefused(text)],) if issubclass(kind, ExceptionGroup) else ()
        refusal = kind.__new__(kind, text, *members)
    except TypeError:  # The class is final, or is built from other arguments.
        return ToolRefused(text)
    refusal.args = (text,)
    if isinstance(refusal, OSError):
        refusal.strerror = text
    # Frameworks send the model `message` or `content` rather than `str(error)`.
    for name, value in failure.attributes.items():
        vars(refusal)[name] = text if name in ("message", "content") else value
    return refusal


def _refusal_class(kind: type[BaseException]) -> type[ToolRefused]:
    bases = (ToolRefused,) if issubclass(kind, ToolRefused) else (ToolRefused, kind)
    return type("ToolRefused", bases, {"__module__": "roundtrace"})


def is_interruption(error: BaseException) -> bool:
    """Whether `error` is cancellation or control flow rather than a failure."""
    return not isinstance(error, Exception) or any(
        (base.__module__.partition(".")[0], base.__name__) in _CONTROL_FLOW
        for base in type(error).__mro__
    )


def is_limit(error: BaseException | None) -> bool:
    """Whether `error` is a limit's exception, or a framework's wrapper around that.

    An error that was merely raised while the limit was being handled is a failure of its own.
    """
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_limit, error.exceptions))
    if error is None or isinstance(error, RoundLimitExceeded):
        return error is not None
    earlier = error.__cause__ or error.__context__
    return is_limit(earlier) and (earlier is error.__cause__ or str(earlier) in str(error))


def error_type(error: BaseException) -> str:
    """The value of `error.type`: the class with its package, or bare for a built-in."""
    package = type(error).__module__.partition(".")[0]
    name = type(error).__name__
    return (name if package == "builtins" else f"{package}.{name}")[:256]
