"""Tolerant readers for data that nothing has validated."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from roundtrace._base.records import OTHER

Fields = Mapping[str, Any]
_EMPTY: Fields = MappingProxyType({})
_LARGEST_COUNT = 2**53
_CODE = re.compile(r"[A-Za-z0-9_.-]{1,64}")
REMOVED: Any = object()
"""Among the changes to a body, this value takes its key out."""


def changed(body: Fields, changes: Fields) -> dict[str, Any]:
    return {key: value for key, value in {**body, **changes}.items() if value is not REMOVED}


def view(value: Any) -> Fields:
    """The fields of a dict or of an SDK's model; none for anything else."""
    if type(value) is dict:
        return value
    if value is None:
        return _EMPTY
    try:
        extra = value.__pydantic_extra__
    except AttributeError:
        if isinstance(value, Mapping):
            return value
        # The SDKs' placeholders for an omitted argument are falsy.
        return vars(value) if hasattr(value, "__dict__") and value else _EMPTY
    return {**value.__dict__, **extra} if extra else value.__dict__


def items(value: Any) -> Sequence[Any]:
    """A sequence's items; none for anything else. An iterator is never consumed."""
    if type(value) is list:
        return value
    if value is None or isinstance(value, (str, bytes)) or not isinstance(value, Sequence):
        return ()
    return list(value)


def text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def count(value: Any) -> int | None:
    if type(value) is int:
        return value if 0 <= value < _LARGEST_COUNT else None
    return count(int(value)) if type(value) is float and value.is_integer() else None


def code(value: Any) -> str:
    """A provider's error code, if it is short and plain enough to be a label."""
    candidate = str(value) if type(value) is int else value
    return candidate if isinstance(candidate, str) and _CODE.fullmatch(candidate) else OTHER


def positive(**counts: Any) -> dict[str, int] | None:
    return {name: n for name, value in counts.items() if value and (n := count(value))} or None
