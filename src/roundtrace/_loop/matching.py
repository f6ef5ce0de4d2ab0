"""Finds the model's call that a decorated tool is running, from the arguments it was given."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from roundtrace._base.recent import Recent
from roundtrace._base.values import Unreadable, digest, simplified
from roundtrace._guards.repeats import identity

from .calls import FORGOTTEN, Call

_JSON_TYPES = frozenset({dict, list, str, int, float, bool, type(None)})
_SHAPES_KEPT = 64


class Unclaimed:
    """The open calls that no decorated tool has run, with an index by their arguments."""

    def __init__(self) -> None:
        # A dict with no values serves as a set that keeps its order.
        self.calls: dict[Call, None] = {}
        self._by_key: dict[int | None, dict[Call, None]] = {}
        self._shapes: Recent[tuple[str, tuple[str, ...]], None] = Recent(_SHAPES_KEPT)
        """Each tool's name, with the names of the arguments that the model has given it."""

    def add(self, call: Call) -> None:
        self.calls[call] = self._by_key.setdefault(call.key, {})[call] = None
        if type(call.arguments) is dict:
            self._shapes.put((call.name, tuple(call.arguments)), None)

    def discard(self, call: Call) -> None:
        if call in self.calls:
            del self.calls[call], self._by_key[call.key][call]
            if not self._by_key[call.key]:
                del self._by_key[call.key]

    def likely_for(self, name: str, given: Mapping[str, Any]) -> Iterator[Call]:
        """The calls whose arguments are some of those given. A framework may add its context."""
        for tool, keys in list(self._shapes):
            if tool == name and all(key in given for key in keys):
                yield from self._with(name, {key: given[key] for key in keys})

    def taken_as_one_object(self, name: str, given: Mapping[str, Any]) -> Iterator[Call]:
        """The calls whose arguments are all in one of those given, such as a Pydantic model."""
        for value in given.values():
            yield from self._with(name, value)

    def _with(self, name: str, arguments: Any) -> Iterable[Call]:
        key = identity(name, arguments)
        return self._by_key.get(key, ()) if key else ()


def first_unchanged(
    calls: Iterable[Call], given: Mapping[str, Any], latest_round: int
) -> Call | None:
    """Of the calls whose arguments all reached the tool unchanged, the fullest and latest."""
    best, best_rank = None, (-1, -1)
    for call in calls:
        if _given_as_asked(call.arguments, given):
            rank = len(call.arguments), call.round_index
            if rank == (len(given), latest_round):  # No other call can be better.
                return call
            if rank > best_rank:
                best, best_rank = call, rank
    return best


def closest(calls: Mapping[Call, bool], given: Mapping[str, Any]) -> Call | None:
    """The call that fits best after a loop's conversions. `calls` says which have not run yet."""

    def score(call: Call) -> int:
        if call.arguments is FORGOTTEN:  # Only the digest is left to compare.
            return 2 * len(given) if call.key == identity(call.name, given) else 0
        return _agreement(call.arguments, given)

    ranks = {call: (score(call), is_new, call.round_index) for call, is_new in calls.items()}
    best = max(ranks, key=ranks.__getitem__, default=None)
    if best is None or ranks[best][0] < 0:
        return None
    tied = [call for call, rank in ranks.items() if rank == ranks[best]]
    if any(call.key != best.key for call in tied):
        for call in tied:
            call.is_a_guess = True
    return best


def _as_json(given: Any) -> Any:
    return given if type(given) in _JSON_TYPES else simplified(given, to_compare=True)


def _same(asked: Any, given: Any) -> bool:
    """Whether `given` is what a framework would make of `asked`, the model's JSON."""
    try:
        given = _as_json(given)
    except Unreadable:
        return False
    if type(given) is dict:
        return type(asked) is dict and len(asked) == len(given) and _given_as_asked(asked, given)
    if type(given) is list:
        return type(asked) is list and len(asked) == len(given) and all(map(_same, asked, given))
    return type(given) in _JSON_TYPES and type(asked) in _JSON_TYPES and bool(asked == given)


def _given_as_asked(asked: Any, given: Mapping[str, Any]) -> bool:
    """The model's arguments are all there, unchanged; a framework may have added its context."""
    if type(asked) is not dict or not asked:
        return type(asked) is dict and not given
    return all(name in given and _same(value, given[name]) for name, value in asked.items())


def _agreement(asked: Any, given: Mapping[str, Any]) -> int:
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
        return 0  # The framework may have filled in defaults.
    converted = _as_json(given)
    if type(converted) in (dict, list):  # The loop may have split or parsed the model's text.
        parts = converted.values() if type(converted) is dict else converted
        return 1 if any(type(part) is str and part in str(asked) for part in parts) else -2
    first, second = (str(value).strip().casefold() for value in (asked, converted))
    if first == second:
        return 2
    return 1 if first and second and (first in second or second in first) else -2
