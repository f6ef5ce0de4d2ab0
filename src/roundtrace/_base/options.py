"""The options of a run: each is declared once, checked when given, and merged field by field."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Annotated, Any, Literal, Self, TypedDict, cast, get_type_hints

from .attributes import AttributeValue, checked_attributes, checked_labels
from .budget import Budget, tightest
from .checks import (
    require,
    require_check_or_flag,
    require_content_setting,
    require_count,
    require_flag,
    require_instance,
    require_plain_function,
    require_text,
    tool_names,
)
from .records import RoundInfo

Listener = Callable[[RoundInfo], object]
"""A plain (not async) function that is told of a round. Its result is ignored."""

MERGED_BY_KEY = ("attributes", "labels")
INHERITED = (*MERGED_BY_KEY, "redact")
"""The options that a run hands down to the runs that are nested in it."""


@dataclass(frozen=True)
class _Unset:
    """Stands for a field that was left out, and holds the value that it then has."""

    default: object

    def __repr__(self) -> str:
        return repr(self.default)


def _default[Value](value: Value) -> Value:
    return cast(Value, _Unset(value))


@dataclass(frozen=True)
class _Mergeable:
    """Settings that know which fields were left out, as those do not override an outer block's."""

    _unset: frozenset[str] = field(default=frozenset(), repr=False, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        own, unset = vars(self), set()
        for name, marker in ((f.name, f.default) for f in fields(self)):
            # `dataclasses.replace` passes every field on, together with the old `_unset`.
            if isinstance(marker, _Unset) and (
                own[name] is marker or (name in self._unset and own[name] == marker.default)
            ):
                own[name] = marker.default
                unset.add(name)
        own["_unset"] = frozenset(unset)

    def _over(self, outer: Self) -> Self:
        # A copy skips the checks. Each half has passed them, and a run must not fail here.
        merged = copy.copy(self)
        vars(merged).update({name: vars(outer)[name] for name in self._unset})
        vars(merged)["_unset"] = self._unset & outer._unset
        return merged


@dataclass(frozen=True)
class RoundWarning(_Mergeable):
    """When and how the model is told that its tool rounds are running out.

    It has an effect only together with `max_tool_rounds`. In both texts, `{remaining}` and
    `{limit}` are filled in, and other braces stay as written.

    Args:
        remaining: The first warning comes when this many tool rounds are left. 0 turns it off.
        text: What the first warning says.
        final_warning: Whether to warn again when a single round is left.
        final_warning_text: What that warning says.

    Raises:
        ValueError: If a field is invalid. The message names the field.

    Example:
        >>> @roundtrace.agent(max_tool_rounds=20, warn=roundtrace.RoundWarning(remaining=5))
        ... def research(question): ...
    """

    remaining: int = _default(3)
    text: str = _default(
        "[Runtime notice] You have {remaining} of {limit} tool rounds left. "
        "Use them for what matters most, then answer."
    )
    final_warning: bool = _default(True)
    final_warning_text: str = _default(
        "[Runtime notice] You have one tool round left. After it you must answer without tools."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("remaining", self.remaining, 0)
        require_text("text", self.text)
        require_flag("final_warning", self.final_warning)
        require_text("final_warning_text", self.final_warning_text)


@dataclass(frozen=True)
class RepeatGuard(_Mergeable):
    """What happens when the model repeats tool calls that bring nothing new.

    A call brings nothing new if it gave that result before, or its tool gave that error twice.
    Each threshold counts identical calls with nothing new in between, and also rounds in a row
    with nothing new.

    Args:
        notify_after: At this many, the model gets a notice. None turns it off.
        escalate_after: At this many, it gets a stronger one. None turns it off.
        refuse_failed_after: After this many failures in a row, `@tool` refuses to run the call.
            That lasts until any call brings a new result without failing. None turns it off.
        ignore: The names of tools that never count, such as a poller that shows no progress.
        stop_after: At this many, tools are forbidden so that the model answers, and the run's
            outcome is `stuck`. None turns it off.
        compare_results: False counts every identical call over the whole run, for tools whose
            results always differ, by a timestamp for instance.

    Raises:
        ValueError: If a field is invalid. The message names the field.

    Example:
        >>> @roundtrace.agent(repeats=roundtrace.RepeatGuard(ignore=["job_status"]))
        ... def support(ticket): ...
    """

    notify_after: int | None = _default(3)
    escalate_after: int | None = _default(5)
    refuse_failed_after: int | None = _default(4)
    ignore: Collection[str] = _default(())
    stop_after: int | None = _default(8)
    compare_results: bool = _default(True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in "notify_after", "escalate_after", "refuse_failed_after", "stop_after":
            if getattr(self, option) is not None:
                require_count(option, getattr(self, option), 1 if "failed" in option else 2)
        require_flag("compare_results", self.compare_results)
        if self._unset.isdisjoint(("notify_after", "escalate_after")):
            notify, escalate = self.notify_after, self.escalate_after
            in_order = notify is None or escalate is None or escalate > notify
            require(in_order, "escalate_after", f"above notify_after ({notify})", escalate)
        object.__setattr__(self, "ignore", tool_names("ignore", self.ignore))


class RunOptions(TypedDict, total=False):
    """The keyword options of `run()`, which `agent()` describes.

    None is the same as leaving an option out. Each type carries the function that checks a value.
    """

    max_tool_rounds: Annotated[int | None, partial(require_count, least=1)]
    warn: Annotated[RoundWarning | None, partial(require_instance, RoundWarning)]
    repeats: Annotated[RepeatGuard | None, partial(require_instance, RepeatGuard)]
    budget: Annotated[Budget | None, partial(require_instance, Budget)]
    answer_tools: Annotated[Collection[str] | None, tool_names]
    single_turn: Annotated[bool | None, require_flag]
    capture_content: Annotated[bool | Literal["full"] | None, require_content_setting]
    redact: Annotated[Callable[[str], str] | None, require_plain_function]
    stream_usage: Annotated[bool | None, require_flag]
    declined: Annotated[Callable[[str], bool] | bool | None, require_check_or_flag]
    conversation_id: Annotated[str | None, require_text]
    attributes: Annotated[Mapping[str, AttributeValue | None] | None, checked_attributes]
    labels: Annotated[Mapping[str, str | int | None] | None, checked_labels]
    on_round_started: Annotated[Listener | None, require_plain_function]
    on_round_ended: Annotated[Listener | None, require_plain_function]


class Options(RunOptions, total=False):
    """The keyword options of `agent()` and `defaults()`: those of `run()`, and the name."""

    name: Annotated[str | None, require_text]


_DECLARED = get_type_hints(Options, include_extras=True)


def checked(options: Mapping[str, Any]) -> Options:
    """The options that were given. A bad one raises, naming the option."""
    given = {}
    for option, value in options.items():
        if option not in _DECLARED:
            raise TypeError(f"unknown option {option!r}; the options are {', '.join(_DECLARED)}")
        if value is not None:  # A check may give the value back in a tidier form.
            tidied = _DECLARED[option].__metadata__[0](option, value)
            given[option] = value if tidied is None else tidied
    return cast(Options, given)


def merged(outer: Mapping[str, Any], own: Mapping[str, Any]) -> Options:
    """`own` wins, field by field and key by key, except that the smaller of two limits does."""
    options = {**outer, **own}
    for option in outer.keys() & own.keys():
        if option == "max_tool_rounds":
            options[option] = min(outer[option], own[option])
        elif option == "budget":
            options[option] = tightest(outer[option], own[option])
        elif option in MERGED_BY_KEY:
            options[option] = {**outer[option], **own[option]}
        elif isinstance(own[option], _Mergeable):
            options[option] = own[option]._over(outer[option])
    return cast(Options, options)
