"""Remembers messages, so that we notice when the caller changes one in place."""

from collections.abc import Sequence
from typing import Any

from .values import DICTS

_MAX_DEPTH = 16
_IMMUTABLE = (str, int, float, bool, bytes, type(None))


def snapshot(value: Any, *, trust_objects: bool = True, depth: int = 0) -> Any:
    """A copy that equals `value` for as long as `value` is unchanged. It shares the texts.

    An SDK's object cannot be copied cheaply. It is either taken to stay as it is, or, without
    `trust_objects`, replaced by something that equals nothing.
    """
    if type(value) in DICTS and depth < _MAX_DEPTH:
        return {
            key: snapshot(item, trust_objects=trust_objects, depth=depth + 1)
            for key, item in value.items()
        }
    if type(value) is list and depth < _MAX_DEPTH:
        return [snapshot(item, trust_objects=trust_objects, depth=depth + 1) for item in value]
    return value if trust_objects or type(value) in _IMMUTABLE else object()


class History:
    """A conversation's messages, as they were in the latest request that we remembered."""

    def __init__(self) -> None:
        self.objects: Sequence[Any] = ()
        """The caller's own objects."""
        self._snapshots: list[Any] = []

    def shared_with(self, messages: Sequence[Any]) -> int:
        """How many of the first messages are unchanged."""
        known = self._snapshots
        if messages[: len(known)] == known:
            return len(known)
        differing = (i for i, (a, b) in enumerate(zip(messages, known, strict=False)) if a != b)
        return next(differing, min(len(messages), len(known)))

    def remember(self, messages: Sequence[Any], shared: int) -> None:
        """Only the messages after the first `shared` ones need to be copied."""
        self.objects = list(messages)
        self._snapshots[shared:] = map(snapshot, messages[shared:])
