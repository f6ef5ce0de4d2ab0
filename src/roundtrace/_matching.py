"""Finds the model's call that a decorated tool is running, from the arguments it was given."""

from collections.abc import Mapping
from typing import Any

from ._guards.repeats import identity, plain


def _same(asked: Any, given: Any) -> bool:
    try:
        return bool(asked == given)
    except Exception:  # an array's comparison, for one, has no truth value
        return False


def given_as_asked(asked: Any, given: Mapping[str, Any]) -> bool:
    """The model's arguments are all there, unchanged; a framework may have added its context."""
    try:
        return bool(asked.items() <= given.items()) if asked else asked == given
    except Exception:  # not an object, or values that do not compare
        return False


def agreement(asked: Any, given: Mapping[str, Any]) -> int:
    """Positive as the arguments agree, negative as they contradict, after a loop's conversions."""
    if not isinstance(asked, Mapping):
        return int(any(_same(asked, value) for value in given.values()))
    whole, score = identity("", asked), 0
    for name, value in given.items():
        digest = identity("", value)
        if digest is not None and digest == whole:  # the tool takes all its arguments as one object
            score += 2 * len(asked)
        elif digest is not None and name in asked:
            score += 2 if digest == identity("", asked[name]) else _likeness(asked[name], value)
    return score


def _likeness(asked: Any, given: Any) -> int:
    """For values that differ. Text is often trimmed, cased, parsed, or made a full path."""
    if isinstance(asked, (Mapping, list)) or asked is None:
        return 0  # filled with defaults, perhaps
    converted = (
        given
        if isinstance(given, (str, int, float, type(None), Mapping, list, tuple))
        else plain(given)
    )
    first, second = (str(value).strip().casefold() for value in (asked, converted))
    if first == second:
        return 2
    return 1 if first and second and (first in second or second in first) else -2
