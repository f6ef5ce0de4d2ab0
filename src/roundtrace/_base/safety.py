"""The one error catcher: a fault of ours is logged and never reaches the caller."""

import _thread
import logging
import os
import select
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from types import FrameType, TracebackType
from typing import IO

_log = logging.getLogger("roundtrace")

LOCKING_MODULES = ["opentelemetry.sdk", "opentelemetry.attributes", "logging"]
"""Code that may hold a lock which ending a round needs. Our own modules add their names."""
RECORDING_MODULES: list[str] = []
"""Code that may be half-way through recording or flushing something."""
_reported_tasks: set[str] = set()


def is_broken_pipe(stream: IO[str]) -> bool:
    """Whether nobody reads the stream any more.

    Writing to such a pipe can end the process by SIGPIPE, or change its exit status to 120.
    """
    try:
        descriptor, poller = stream.fileno(), select.poll()
    except (AttributeError, OSError, ValueError):  # It is not a real file, or this is Windows.
        return False
    try:
        os.fstat(descriptor)
    except OSError:
        return True
    poller.register(descriptor, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))


def warn(message: str, level: int = logging.WARNING) -> None:
    """Log a line, which must hold no content and no secret. Never raises."""
    with suppress(Exception):
        # With no handler configured, Python writes the line to standard error.
        if _log.hasHandlers() or not is_broken_pipe(sys.stderr):
            _log.log(level, "%s", message)


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    warn(message)


def report_fault(task: str, error: BaseException) -> None:
    """Log a swallowed fault: as a warning the first time, then at debug level.

    The line has only the exception's class and the places it passed through. Its message, its
    causes and its frames' variables may all quote a prompt or a password.
    """
    level = logging.DEBUG if task in _reported_tasks else logging.WARNING
    _reported_tasks.add(task)
    places = "".join(
        f'\n  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    kind = type(error).__name__
    warn(f"roundtrace failed while {task}; the program carries on. {kind} at:{places}", level)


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

    It costs a third of a microsecond, so the small functions that every round calls several times
    use `try` and `report_fault` directly.
    """
    return _Catcher(task)


def runs_in(frame: FrameType | None, modules: Sequence[str]) -> bool:
    """Whether `frame`, or a frame that called it, belongs to one of these modules or packages."""
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(tuple(modules)):
            return True
        frame = frame.f_back
    return False


def after_drop(finish: Callable[[], object]) -> None:
    """Call `finish` for something that the caller closed or dropped.

    The garbage collector can get us here from any code. If that code may hold a lock that `finish`
    needs, a new thread does the work. It is a bare thread, as `threading.Thread` takes locks too.
    """
    if runs_in(sys._getframe(), LOCKING_MODULES):
        with contained("ending a dropped stream"):
            _thread.start_new_thread(finish, ())
    else:
        finish()
