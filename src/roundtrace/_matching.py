"""Finds the model's call that a decorated tool is running, from the arguments it was given."""

from collections.abc import Mapping
from typing import Any

from ._values import Unreadable, digest, simplified

_JSON_TYPES = frozenset({dict, list, str, int, float, bool, type(None)})


def _as_json(given: Any) -> Any:
    return given if type(given) in _JSON_TYPES else simplified(given, to_compare=True)


def _same(asked: Any, given: Any) -> bool:
    """Whether `given` is what a framework would make of `asked`, the model's JSON."""
    try:
        given = _as_json(given)
    except Unreadable:
        return False
    if type(given) is dict:
        return type(asked) is dict and len(asked) == len(given) and given_as_asked(asked, given)
    if type(given) is list:
        return type(asked) is list and len(asked) == len(given) and all(map(_same, asked, given))
    return type(given) in _JSON_TYPES and type(asked) in _JSON_TYPES and bool(asked == given)


def given_as_asked(asked: Any, given: Mapping[str, Any]) -> bool:
    """The model's arguments are all there, unchanged; a framework may have added its context."""
    if type(asked) is not dict or not asked:
        return type(asked) is dict and not given
    return all(name in given and _same(value, given[name]) for name, value in asked.items())


def agreement(asked: Any, given: Mapping[str, Any]) -> int:
    """Positive as the arguments agree, negative as they contradict, after a loop's conversions."""
    if not isinstance(asked, Mapping):
        return int(any(_same(asked, value) for value in given.values()))
    score = 0
    for name, value in given.items():
        if _same(asked, value):  # The tool takes all its arguments as one object.
            score += 2 * len(asked)
        elif name in asked and digest(value) is not None:
            score += 2 if _same(asked[name], value) else _likeness(asked[name], value)
    return score


def _likeness(asked: Any, given: Any) -> int:
    """For values that differ. Text is often trimmed, cased, parsed, or made a full path."""
    if isinstance(asked, (Mapping, list)) or asked is None:
        return 0  # filled with defaults, perhaps
    converted = _as_json(given)
    if type(converted) in (dict, list):  # The loop may have split or parsed the model's text.
        parts = converted.values() if type(converted) is dict else converted
        return 1 if any(type(part) is str and part in str(asked) for part in parts) else -2
    first, second = (str(value).strip().casefold() for value in (asked, converted))
    if first == second:
        return 2
    return 1 if first and second and (first in second or second in first) else -2
