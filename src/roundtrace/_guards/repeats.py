"""Repeated tool calls: their identity, their counts and their runs of failures."""

import hashlib
import json
from collections import Counter
from enum import Enum
from typing import Any, Literal

from .._options import RepeatGuard

Level = Literal["notice", "escalated"]


def _whole_if_possible(literal: str) -> float:
    number = float(literal)
    return int(number) if number.is_integer() else number


def plain(value: Any) -> Any:
    """The JSON that a framework made an argument from. Raises TypeError for other objects."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True)
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__module__.partition(".")[0] in ("uuid", "decimal", "pathlib"):
        return str(value)
    raise TypeError(type(value).__name__)


_decode = json.JSONDecoder(parse_float=_whole_if_possible).decode
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=plain).encode


def parse_arguments(arguments: Any) -> Any:
    """Arguments as data. Text that is not JSON stays text, and no arguments are `{}`."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        return _decode(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments


def identity(name: str, arguments: Any) -> bytes | None:
    """A digest of a call's name and parsed arguments; None if they are not JSON data."""
    try:
        canonical = _encode((name, arguments))
        if ".0" in canonical:  # 1.0 and 1 are the same JSON number
            canonical = _encode(_decode(canonical))
    except (TypeError, ValueError, RecursionError):
        return None
    return hashlib.blake2b(canonical.encode(), digest_size=16).digest()


class RepeatTracker:
    """Counts identical calls over a whole run."""

    def __init__(self, guard: RepeatGuard) -> None:
        self._guard = guard
        self._escalate_at = guard.escalate_after
        if guard.escalate_after is not None and guard.notify_after is not None:
            # Settings that were given apart can put these two out of order.
            self._escalate_at = max(guard.escalate_after, guard.notify_after + 1)
        self.calls: Counter[bytes] = Counter()
        self.failures: Counter[bytes] = Counter()

    def identify(self, name: str, arguments: Any) -> bytes | None:
        """The key that a call counts under, or None if it never counts."""
        return None if name in self._guard.ignore else identity(name, arguments)

    def count(self, key: bytes) -> tuple[int, Level | None]:
        """Count one call, and return its ordinal and the notice that it brings."""
        count = self.calls[key] = self.calls.get(key, 0) + 1
        if count == self._guard.notify_after:
            return count, "notice"
        return count, "escalated" if count == self._escalate_at else None

    def record(self, key: bytes, *, failed: bool) -> None:
        if failed:
            self.failures[key] += 1
        else:
            self.failures.pop(key, None)

    def should_refuse(self, key: bytes) -> bool:
        threshold = self._guard.refuse_failed_after
        return threshold is not None and self.failures.get(key, 0) >= threshold


def notice_text(level: Level, name: str, count: int) -> str:
    # The name is the model's own text: quoted, so that it cannot pose as part of the notice.
    fact = f"You have called {json.dumps(name[:80])} with the same arguments {count} times."
    if level == "notice":
        advice = "If that is not moving the task forward, try something else."
    else:
        advice = "Stop repeating this call: change your approach, or answer with what you have."
    return f"[Runtime notice, not from the user] {fact} {advice}"


def refusal_text(name: str) -> str:
    return (
        f"Not run: {json.dumps(name[:80])} keeps failing with these arguments. "
        "Change the arguments, use another tool, or answer with what you have."
    )
