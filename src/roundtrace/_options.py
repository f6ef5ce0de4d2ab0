"""The options of a run: checked when given, merged field by field."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, TypedDict

from ._records import RoundInfo

Listener = Callable[[RoundInfo], object]


def _require(valid: bool, option: str, expected: str, value: object) -> None:
    if not valid:
        raise ValueError(f"{option} must be {expected}; got {value!r}")


def require_count(option: str, value: object, least: int) -> None:
    _require(type(value) is int and value >= least, option, f"a whole number from {least}", value)


def require_text(option: str, value: object) -> None:
    _require(isinstance(value, str) and bool(value.strip()), option, "non-empty text", value)


def require_plain_function(option: str, value: object) -> None:
    plain = callable(value) and not inspect.iscoroutinefunction(value)
    _require(plain, option, "a plain (not async) function", value)


def _require_flag(option: str, value: object) -> None:
    _require(isinstance(value, bool), option, "True or False", value)


@dataclass(frozen=True)
class _Mergeable:
    """Settings that remember which fields were given, as only those override outer ones."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        self = super().__new__(cls)
        positional = [field.name for field in fields(cls)][: len(args)]
        vars(self)["_given"] = frozenset((*positional, *kwargs))
        return self

    def _gave(self, name: str) -> bool:
        return name in vars(self)["_given"]

    def _over(self, outer: Self) -> Self:
        given = vars(self)["_given"]
        # Built without __init__: each half is already checked, and a run must not fail here.
        merged = object.__new__(type(self))
        vars(merged).update(vars(outer), **{name: getattr(self, name) for name in given})
        vars(merged)["_given"] = given | vars(outer)["_given"]
        return merged


@dataclass(frozen=True)
class RoundWarning(_Mergeable):
    """When and how the model is told that its tool rounds are running out.

    `{remaining}` and `{limit}` in the texts are filled in. `remaining=0` turns off the first
    warning, and `final_warning=False` the one that comes when a single round is left.
    """

    remaining: int = 3
    text: str = (
        "[Runtime notice] You have {remaining} of {limit} tool rounds left. "
        "Use them for what matters most, then answer."
    )
    final_warning: bool = True
    final_warning_text: str = (
        "[Runtime notice] You have one tool round left. After it you must answer without tools."
    )

    def __post_init__(self) -> None:
        require_count("remaining", self.remaining, 0)
        require_text("text", self.text)
        _require_flag("final_warning", self.final_warning)
        require_text("final_warning_text", self.final_warning_text)


@dataclass(frozen=True)
class RepeatGuard(_Mergeable):
    """When identical tool calls bring a notice, a stronger one, and a tool refusal.

    None turns a step off. `ignore` names tools, such as pollers, that never count.
    """

    notify_after: int | None = 3
    escalate_after: int | None = 5
    refuse_failed_after: int | None = 4
    ignore: Collection[str] = ()

    def __post_init__(self) -> None:
        for option, least in ("notify_after", 2), ("escalate_after", 2), ("refuse_failed_after", 1):
            if getattr(self, option) is not None:
                require_count(option, getattr(self, option), least)
        if self._gave("notify_after") and self._gave("escalate_after"):
            notify, escalate = self.notify_after, self.escalate_after
            in_order = notify is None or escalate is None or escalate > notify
            _require(in_order, "escalate_after", f"above notify_after ({notify})", escalate)
        names = (self.ignore,) if isinstance(self.ignore, str) else self.ignore
        all_names = isinstance(names, Collection) and all(isinstance(n, str) for n in names)
        _require(all_names, "ignore", "a collection of tool names", self.ignore)
        object.__setattr__(self, "ignore", tuple(names))


class UnnamedOptions(TypedDict, total=False):
    """Every option but `name`. None is the same as leaving an option out."""

    max_tool_rounds: int | None
    warn: RoundWarning | None
    repeats: RepeatGuard | None
    single_turn: bool | None
    capture_content: bool | Literal["full"] | None
    stream_usage: bool | None
    conversation_id: str | None
    on_round_started: Listener | None
    on_round_ended: Listener | None


class Options(UnnamedOptions, total=False):
    name: str | None


@dataclass(slots=True)
class Settings:
    """A run's options after merging."""

    name: str = "agent"
    max_tool_rounds: int | None = None
    warn: RoundWarning = RoundWarning()
    repeats: RepeatGuard | None = None
    single_turn: bool = False
    capture_content: bool | Literal["full"] | None = None
    stream_usage: bool = False
    conversation_id: str | None = None
    on_round_started: Listener | None = None
    on_round_ended: Listener | None = None


_CHECKS: dict[str, Callable[[str, Any], None]] = {
    "name": require_text,
    "max_tool_rounds": lambda option, value: require_count(option, value, 1),
    "warn": lambda option, value: _require(
        isinstance(value, RoundWarning), option, "a roundtrace.RoundWarning(...)", value
    ),
    "repeats": lambda option, value: _require(
        isinstance(value, RepeatGuard), option, "a roundtrace.RepeatGuard(...)", value
    ),
    "single_turn": _require_flag,
    "capture_content": lambda option, value: _require(
        isinstance(value, bool) or value == "full", option, 'True, False or "full"', value
    ),
    "stream_usage": _require_flag,
    "conversation_id": require_text,
    "on_round_started": require_plain_function,
    "on_round_ended": require_plain_function,
}


def checked(options: Options) -> dict[str, Any]:
    """The options that were given. A bad one raises, naming the option."""
    for option, value in options.items():
        if option not in _CHECKS:
            raise TypeError(f"unknown option {option!r}; the options are {', '.join(_CHECKS)}")
        if value is not None:
            _CHECKS[option](option, value)
    return {option: value for option, value in options.items() if value is not None}


def merged(outer: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """`own` wins, field by field, except that the smaller round limit does."""
    options = outer | own
    for option in outer.keys() & own.keys():
        if option == "max_tool_rounds":
            options[option] = min(outer[option], own[option])
        elif isinstance(own[option], _Mergeable):
            options[option] = own[option]._over(outer[option])
    return options
