"""Finds the model's call that a decorated tool is running, from the arguments it was given."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from roundtrace._base.recent import Recent
from roundtrace._base.values import Unreadable, digest, simplified
from roundtrace._guards.repeats import identity

from .calls import FORGOTTEN, Call

_JSON_TYPES = frozenset({dict, list, str, int, float, bool, type(None)})
_SHAPES_KEPT = 64
_UNREADABLE = object()


class Unclaimed:
    """The open calls that no decorated tool has run, indexed by their arguments on demand."""

    def __init__(self) -> None:
        # A dict with no values serves as a set that keeps its order.
        self._new: dict[Call, None] = {}
        self._keys: dict[Call, int] = {}
        self._by_key: dict[int, dict[Call, None]] = {}
        self._shapes: Recent[tuple[str, ...], None] = Recent(_SHAPES_KEPT)
        """The sets of argument names that the model has used."""

    def add(self, call: Call) -> None:
        self._new[call] = None

    def discard(self, call: Call) -> None:
        self._new.pop(call, None)
        if (key := self._keys.pop(call, None)) is not None:
            del self._by_key[key][call]
            if not self._by_key[key]:
                del self._by_key[key]

    def similar_to(self, given: Mapping[str, Any]) -> Iterator[Call]:
        """The calls whose arguments are much like some of those given.

        A framework may add its context to them, or put them all in one object.
        """
        self._index_the_new()
        for names in list(self._shapes):
            if all(name in given for name in names) and (names or not given):
                yield from self._by_key.get(_loose_key({name: given[name] for name in names}), ())
        for value in given.values():
            if type(fields := _as_json(value)) is dict:
                yield from self._by_key.get(_loose_key(fields), ())

    def _index_the_new(self) -> None:
        for call in self._new:
            if type(call.arguments) is dict:
                self._shapes.put(tuple(call.arguments), None)
                key = self._keys[call] = _loose_key(call.arguments)
                self._by_key.setdefault(key, {})[call] = None
        self._new.clear()


def _loose_key(arguments: Mapping[str, Any]) -> int:
    return hash(frozenset([(name, _loosely(value)) for name, value in arguments.items()]))


def _loosely(value: Any) -> object:
    """A value as it stays when it is trimmed, cased, or parsed into a number or a date."""
    value = _as_json(value)
    if type(value) in (str, bool, float) or (type(value) is int and value.bit_length() < 64):
        return str(value).strip().casefold().removesuffix(".0")
    return digest(value)


def best_match(
    similar: Iterable[Call], every: Iterable[Call], given: Mapping[str, Any], latest_round: int
) -> Call | None:
    """Trying the similar calls first keeps a round of many calls linear."""
    tried, best, best_rank = [], None, (-1, -1)
    for call in similar:
        tried.append(call)
        if _given_as_asked(call.arguments, given):
            rank = len(call.arguments), call.round_index
            if rank == (len(given), latest_round):  # No other call can be better.
                return call
            if rank > best_rank:
                best, best_rank = call, rank
    return best or _closest(tried, given) or _closest(every, given)


def _closest(calls: Iterable[Call], given: Mapping[str, Any]) -> Call | None:
    """The call that fits best after a loop's conversions, and of equals one that has not run."""

    def score(call: Call) -> int:
        if call.arguments is FORGOTTEN:  # Only the digest is left to compare.
            return 2 * len(given) if call.key == identity(call.name, given) else 0
        return _agreement(call.arguments, given)

    ranks = {call: (score(call), not call.is_decorated, call.round_index) for call in calls}
    best = max(ranks, key=ranks.__getitem__, default=None)
    if best is None or ranks[best][0] < 0:
        return None
    tied = [call for call, rank in ranks.items() if rank == ranks[best]]
    if any(call.key != best.key for call in tied):
        for call in tied:
            call.is_a_guess = True
    return best


def _as_json(given: Any) -> Any:
    try:
        return given if type(given) in _JSON_TYPES else simplified(given, to_compare=True)
    except Unreadable:
        return _UNREADABLE


def _same(asked: Any, given: Any) -> bool:
    """Whether `given` is what a framework would make of `asked`, the model's JSON."""
    given = _as_json(given)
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
    score, of_all = 0, digest(asked)
    for name, value in given.items():
        if (of_value := digest(value)) is None:
            continue
        if of_value == of_all:  # The tool takes all its arguments as one object.
            score += 2 * len(asked)
        elif name in asked:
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
