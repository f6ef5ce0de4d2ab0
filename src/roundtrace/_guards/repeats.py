"""Repeated tool calls: their identity, their counts and their runs of failures."""

import json
from typing import Any, Literal

from roundtrace._base.options import RepeatGuard
from roundtrace._base.values import digest

Level = Literal["notice", "escalated"]


def _whole_if_possible(literal: str) -> float:
    number = float(literal)
    return int(number) if number.is_integer() else number


_decode = json.JSONDecoder(parse_float=_whole_if_possible).raw_decode


def parse_arguments(arguments: Any) -> Any:
    """Arguments as data. Text that is not JSON stays text, and no arguments are `{}`."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    stripped = arguments.strip() or "{}"
    try:
        parsed, end = _decode(stripped)
    except (ValueError, RecursionError):
        return arguments
    return parsed if end == len(stripped) else arguments


def identity(name: str, arguments: Any) -> int | None:
    """A digest of a call's name and parsed arguments; None if they are not JSON data."""
    of_arguments = digest(arguments)
    return of_arguments and (hash((name, of_arguments)) or 1)


class RepeatTracker:
    """Counts identical calls over a whole run."""

    def __init__(self, guard: RepeatGuard) -> None:
        self._guard = guard
        self.ignored = guard.ignore
        self._escalate_at = guard.escalate_after
        if guard.escalate_after is not None and guard.notify_after is not None:
            # These two can be out of order if they came from different `defaults()` blocks.
            self._escalate_at = max(guard.escalate_after, guard.notify_after + 1)
        self.calls: dict[int, int] = {}
        self.refusable: set[int] = set()
        """The identities that have failed too often in a row."""
        self._failures: dict[int, int] = {}

    def count(self, key: int) -> tuple[int, Level | None]:
        """Count one call, and return its ordinal and the notice that it brings."""
        count = self.calls[key] = self.calls.get(key, 0) + 1
        if count == self._guard.notify_after:
            return count, "notice"
        return count, "escalated" if count == self._escalate_at else None

    def record(self, key: int, *, failed: bool) -> None:
        if failed:
            self._failures[key] = self._failures.get(key, 0) + 1
            if self._failures[key] == self._guard.refuse_failed_after:
                self.refusable.add(key)
        elif self._failures.pop(key, None):
            self.refusable.discard(key)


def notice_text(level: Level, name: str, count: int) -> str:
    # The name is the model's own text. It is quoted so that it cannot pose as part of the notice.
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
