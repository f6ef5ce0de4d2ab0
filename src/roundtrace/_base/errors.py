"""The guards' exceptions, and what an exception means for a span."""

import re
from typing import Any

from .records import LimitReason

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
# Each HTTP client has its own classes for a reply that was late, cut off or damaged.
_LOSS = re.compile("Timeout|Protocol|Read|Reset|Disconnected|Closed|Payload|Decod")
_MOST_CAUSES = 8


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


class LimitExceeded(Exception):  # noqa: N818 - a name of the contract
    """The model went on asking for tools after being told twice to answer, or a budget is spent.

    It is raised in place of the next provider call, which is not sent. `reason` says why the run
    was being wrapped up: `round_limit`, `stuck` or `budget`.
    """

    def __init__(self, message: str = "", reason: LimitReason = "round_limit") -> None:
        super().__init__(message)
        self.reason = reason


class RoundLimitExceeded(LimitExceeded):
    """The `LimitExceeded` of `max_tool_rounds`."""


def refusal_like(failure: BaseException, text: str) -> ToolRefused | None:
    """A `ToolRefused` that a handler of `failure` catches too, if its class allows that."""
    try:
        bases = (ToolRefused,) if isinstance(failure, ToolRefused) else (ToolRefused, type(failure))
        kind: type[ToolRefused] = type("ToolRefused", bases, {"__module__": "roundtrace"})
        members = ([ToolRefused(text)],) if issubclass(kind, ExceptionGroup) else ()
        refusal = kind.__new__(kind, text, *members)
    except Exception:  # The class is final, or is built from other arguments.
        return None
    refusal.args = (text,)
    if isinstance(refusal, OSError):
        refusal.strerror = text
    # Frameworks send the model `message` or `content` rather than `str(error)`.
    for name, value in vars(failure).items():
        vars(refusal)[name] = text if name in ("message", "content") else value
    return refusal


def is_interruption(error: BaseException) -> bool:
    """Whether `error` is cancellation or control flow rather than a failure."""
    return not isinstance(error, Exception) or any(
        (base.__module__.partition(".")[0], base.__name__) in _CONTROL_FLOW
        for base in type(error).__mro__
    )


def is_limit(error: BaseException | None, seen: tuple[int, ...] = ()) -> bool:
    """Whether `error` is a limit's exception, or a framework's wrapper around that.

    An error that was merely raised while the limit was being handled is a failure of its own.
    """
    # An error that is taken out of its group and raised again has that group as its context.
    if error is None or id(error) in seen:
        return False
    seen = (*seen, id(error))
    if isinstance(error, BaseExceptionGroup):
        return all(is_limit(member, seen) for member in error.exceptions)
    if isinstance(error, LimitExceeded):
        return True
    earlier = error.__cause__ or error.__context__
    return is_limit(earlier, seen) and (earlier is error.__cause__ or str(earlier) in str(error))


def lost_the_reply(error: BaseException | None, depth: int = 0) -> bool:
    """Whether a request may have been run and billed, although its client raised `error`."""
    if error is None or depth > _MOST_CAUSES:
        return False
    is_loss = _LOSS.search(type(error).__name__)
    return bool(is_loss) or lost_the_reply(error.__cause__ or error.__context__, depth + 1)


def error_type(error: BaseException) -> str:
    """The value of `error.type`: the class with its package, or bare for a built-in."""
    package = type(error).__module__.partition(".")[0]
    name = type(error).__name__
    return (name if package == "builtins" else f"{package}.{name}")[:256]
