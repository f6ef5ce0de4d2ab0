"""Reads the caller's objects without running their code.

An argument may be a lazy proxy, hold an iterator, or load from a database when it is touched. So
only `type(value)` and stored fields are read: no `isinstance`, property, `==` or `model_dump()`.
"""

import builtins
import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any

DICTS: tuple[type[Any], ...] = (dict, getattr(builtins, "frozendict", dict))
"""The built-in mappings. Python 3.15 has a second one, which is no subclass of `dict`."""
_TEXT_IN_JSON = ("uuid", "decimal", "pathlib", "ipaddress", "datetime")
_URLS = ("pydantic.networks", "pydantic_core._pydantic_core")


class Unreadable(TypeError):  # noqa: N818 - it is a state, not a failure
    """The value is not data that can be read safely."""


def _dataclass_fields(value: Any, *, to_compare: bool) -> dict[str, Any]:
    kind = type(value)
    shown = [field.name for field in dataclasses.fields(kind) if field.repr or to_compare]
    if hasattr(kind, "__slots__"):
        return {name: object.__getattribute__(value, name) for name in shown}
    stored = vars(value)
    return {name: stored[name] for name in shown if name in stored}


def _model_fields(value: Any, *, to_compare: bool) -> Any:
    stored: Mapping[str, Any] = vars(value)
    if type(value).__pydantic_root_model__:
        return stored["root"]
    if to_compare:
        stored = {name: stored[name] for name in value.__pydantic_fields_set__ if name in stored}
    return {**stored, **(value.__pydantic_extra__ or {})}


def simplified(value: Any, *, to_compare: bool = False) -> Any:
    """One step towards JSON data: a dict, a list or a scalar, whose items may need the same.

    `to_compare` gives the fields that a framework took from the model's JSON, without the defaults
    that Pydantic filled in. Otherwise it gives those that are fit to show. Raises `Unreadable`.
    """
    kind = type(value)
    if issubclass(kind, Enum):
        return value.value
    for base, copy in (str, str.__str__), (int, int.__int__), (float, float.__float__):
        if issubclass(kind, base):
            return copy(value)
    for mapping in DICTS:
        if issubclass(kind, mapping):
            return dict(mapping.items(value))
    for collection in list, tuple, set, frozenset:
        if issubclass(kind, collection):
            return list(collection.__iter__(value))
    if hasattr(kind, "__pydantic_root_model__"):
        return _model_fields(value, to_compare=to_compare)
    if dataclasses.is_dataclass(kind):
        return _dataclass_fields(value, to_compare=to_compare)
    if kind.__module__.partition(".")[0] in _TEXT_IN_JSON:
        return value.isoformat() if hasattr(kind, "isoformat") else str(value)
    if kind.__module__ in _URLS and kind.__name__.endswith(("Url", "Dsn")):
        return str(value)
    raise Unreadable(kind.__name__)


def digest(value: Any) -> int | None:
    """The same number for the same JSON data, whatever its key order; None if it is not data.

    It is a salted hash, so it means nothing outside this process.
    """
    try:
        return hash(_hashable(value, ())) or 1
    except (Unreadable, RecursionError, ValueError):
        return None


def _hashable(value: Any, enclosing: tuple[int, ...]) -> object:
    kind = type(value)
    if kind is str or value is None or kind is bytes:
        return value
    if kind is int or kind is bool or kind is float:
        # As text, since -1 and -2 have one hash. 1.0 and 1 are the same JSON number.
        return repr(int(value) if kind is float and value.is_integer() else value), 0
    if id(value) in enclosing:
        raise Unreadable("a cycle")
    enclosing = (*enclosing, id(value))
    if kind is dict:
        return frozenset([(_hashable(k, ()), _hashable(v, enclosing)) for k, v in value.items()])
    if kind is list:
        return tuple([_hashable(item, enclosing) for item in value])
    return _hashable(simplified(value, to_compare=True), enclosing)
