"""The one error catcher: a fault of ours is logged and never reaches the caller."""

import logging
from functools import lru_cache
from types import TracebackType

log = logging.getLogger("roundtrace")

_reported_tasks: set[str] = set()


def report_fault(task: str, error: BaseException) -> None:
    """Log a swallowed fault: as a warning the first time, then at debug level."""
    level = logging.DEBUG if task in _reported_tasks else logging.WARNING
    _reported_tasks.add(task)
    log.log(level, "roundtrace failed while %s; the program carries on", task, exc_info=error)


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", message)


class contained:  # noqa: N801 - reads as a statement, like contextlib.suppress
    """Swallow and log an `Exception`. It goes around our code, never around the user's call."""

    __slots__ = ("_task",)

    def __init__(self, task: str) -> None:
        self._task = task

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if error is None or not isinstance(error, Exception):
            return False
        report_fault(self._task, error)
        return True
