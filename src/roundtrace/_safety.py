"""The one error catcher: a fault of ours is logged and never reaches the caller."""

import _thread
import logging
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from types import TracebackType

log = logging.getLogger("roundtrace")

_LOCKING_MODULES = (
    "opentelemetry.sdk",
    "opentelemetry.attributes",
    "roundtrace._telemetry.metrics",
    "roundtrace._telemetry.exporters",
    "roundtrace._console",
    "logging",
)
_reported_tasks: set[str] = set()


def report_fault(task: str, error: BaseException) -> None:
    """Log a swallowed fault: as a warning the first time, then at debug level."""
    level = logging.DEBUG if task in _reported_tasks else logging.WARNING
    _reported_tasks.add(task)
    log.log(level, "roundtrace failed while %s; the program carries on", task, exc_info=error)


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", message)


class _Catcher:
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


@cache
def contained(task: str) -> _Catcher:
    """Swallow and log an `Exception`. It goes around our code, never around the user's call.

    Code that every round runs has `try` and `report_fault` instead, which cost nothing.
    """
    return _Catcher(task)


def after_drop(finish: Callable[[], object]) -> None:
    """Call `finish` for something that the caller closed or dropped.

    The garbage collector can get us here from any code. If that code may hold a lock that
    `finish` needs, a new thread does the work; a bare one, as `threading.Thread` takes locks too.
    """
    frame = sys._getframe().f_back
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_LOCKING_MODULES):
            with contained("ending a dropped stream"):
                _thread.start_new_thread(finish, ())
            return
        frame = frame.f_back
    finish()
