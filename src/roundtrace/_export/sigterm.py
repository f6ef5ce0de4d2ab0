"""Delivers telemetry before SIGTERM's default action ends the process.

We act only where that default would: a handler of the application's is never replaced or wrapped,
and `signal.getsignal` goes on showing the default. Afterwards the process dies of SIGTERM itself.

Python runs its signal handlers only on the main thread, and only that thread may set one. So the
signal is caught by `faulthandler`, which any thread may set up. It writes to a pipe, and that wakes
a thread of ours. Meanwhile the main thread is held still, as it would have been dead by then.
"""

import ctypes
import faulthandler
import functools
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from signal import SIGTERM
from types import FrameType
from typing import Any

from roundtrace._base.safety import LOCKING_MODULES, RECORDING_MODULES, contained, runs_in

from .greenlets import start_real_thread, starter_beside_the_exporters

CAN_BE_CAUGHT = hasattr(faulthandler, "register")  # Windows ends a process without a signal.

_LONGEST_DELAY_SECONDS = 7
_LOOKS_AT_THE_MAIN_THREAD = 200
_HIGH_DESCRIPTOR = 200

# These see handlers that C code has set too, and work on any thread. None is the default action.
_Action, _Callback = ctypes.c_void_p, ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_get_action = ctypes.PYFUNCTYPE(_Action, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(_Action, ctypes.c_int, _Action)(("PyOS_setsig", ctypes.pythonapi))
_call_on_main_thread = ctypes.PYFUNCTYPE(ctypes.c_int, _Callback, ctypes.c_void_p)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
# The `signal` module's functions call these, however early a program has imported them.
_signal: Any = importlib.import_module("_signal")
_set_handler, _get_handler = _signal.signal, _signal.getsignal


def _die() -> None:
    _set_action(SIGTERM, None)
    os.kill(os.getpid(), SIGTERM)


def _renumbered(descriptor: int) -> int:
    """If the program closes one of our descriptors, its next file must not get the same number."""
    fcntl = importlib.import_module("fcntl")
    high: int = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
    os.close(descriptor)
    return high


class _Watcher:
    """Waits for SIGTERM in one process."""

    def __init__(self, deliver: Callable[[], None], hurry: Callable[[], None]) -> None:
        self._deliver, self._hurry = deliver, hurry
        self._our_action = None
        self._is_ending = self._main_thread_is_held = self._main_thread_answered = False
        self._hold_from_c = _Callback(self._hold_when_asked)
        # The default action spares a container's first process, which is killed some time later.
        self._is_fatal = os.getpid() != 1
        self._open_pipe()
        self._start = starter_beside_the_exporters()
        # A thread that is still starting could take the signal, and faulthandler would then write
        # nothing. So the watcher inherits a mask that keeps the signal away from it.
        earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])
        try:
            start_real_thread(self._watch)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)

    def _open_pipe(self) -> None:
        self._reader, self._writer = map(_renumbered, os.pipe())
        os.set_blocking(self._writer, False)

    @property
    def stands_in(self) -> bool:
        return self._our_action is not None and _get_action(SIGTERM) == self._our_action

    def stand_in(self) -> None:
        """Take the place of the default action, if that is the current one."""
        if _get_action(SIGTERM) is not None:
            return
        # faulthandler still counts itself as set if a handler has come and gone since.
        faulthandler.unregister(SIGTERM)
        _set_action(SIGTERM, None)
        if self._is_fatal:
            # A Python handler holds the main thread at once, even if that thread sent the signal.
            with suppress(ValueError):  # This is not the main thread.
                _set_handler(SIGTERM, _on_sigterm)
        self._has_handler = _get_action(SIGTERM) is not None
        self._register()

    def _register(self) -> None:
        faulthandler.register(SIGTERM, self._writer, all_threads=False, chain=self._has_handler)
        self._our_action = _get_action(SIGTERM)

    def hold_main_thread(self, frame: FrameType | None) -> None:
        if not self._is_ending:  # The application may have taken faulthandler over for itself.
            with suppress(OSError):
                os.write(self._writer, b"!")
        self._main_thread_answered = True
        self._hold_if_safe(frame)
        if not self._main_thread_is_held:
            sys.setprofile(self._hold_if_safe)  # This tries again at every call and return.

    def _hold_if_safe(self, frame: FrameType | None, *_event: object) -> None:
        # Held inside our own code, the thread could keep a lock that the delivery needs.
        if self._main_thread_is_held or runs_in(frame, LOCKING_MODULES + RECORDING_MODULES):
            return
        self._main_thread_is_held = True
        with suppress(Exception):  # gevent's own loop cannot wait.
            time.sleep(_LONGEST_DELAY_SECONDS)
            _die()

    def _hold_when_asked(self, _: object) -> int:
        self.hold_main_thread(sys._getframe().f_back)
        return 0

    def _watch(self) -> None:
        with contained("watching for SIGTERM"):
            self._wait_for_the_signal()
            while not self._is_fatal:
                self._start(self._hurry)
                self._wait_for_the_signal()
            self._is_ending = True
            _call_on_main_thread(self._hold_from_c, None)
            self._wait_for_the_main_thread()
            self._start(self._deliver_and_die)
            time.sleep(_LONGEST_DELAY_SECONDS)
        if self._is_ending:
            _die()

    def _wait_for_the_signal(self) -> None:
        while True:
            with suppress(OSError):
                if os.read(self._reader, 1 << 16):
                    return
            time.sleep(0.01)  # The program is closing descriptors that it does not know.
            self._open_pipe()
            if self.stands_in:
                self._register()

    def _wait_for_the_main_thread(self) -> None:
        for _ in range(_LOOKS_AT_THE_MAIN_THREAD):
            time.sleep(0.002)
            # If it does not answer, it is waiting for something, and is held when it wakes.
            if self._main_thread_is_held or not self._main_thread_answered:
                return

    def _deliver_and_die(self) -> None:
        with contained("flushing at SIGTERM"):
            was_held = self._main_thread_is_held
            self._deliver()
            if self._main_thread_answered and not was_held:  # It woke, and may have recorded more.
                self._wait_for_the_main_thread()
                self._deliver()
        _die()

    def leave_to_the_parent(self) -> None:
        if self.stands_in:
            faulthandler.unregister(SIGTERM)
        if _get_handler(SIGTERM) is _on_sigterm:
            _set_handler(SIGTERM, _signal.SIG_DFL)
        os.close(self._reader)
        os.close(self._writer)


_watcher: _Watcher | None = None
_forking = threading.local()


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    if _watcher is not None:
        _watcher.hold_main_thread(frame)


def _as_seen_without_us(handler: Any) -> Any:
    return _signal.SIG_DFL if handler is _on_sigterm else handler


@functools.cache
def _follow_the_applications_handlers() -> None:
    """Stand in again whenever the default comes back.

    A server such as uvicorn handles SIGTERM, finishes its requests, restores the default action
    and sends itself the signal again.
    """

    def set_and_stand_in(number: int, handler: Any) -> Any:
        earlier = _set_handler(number, handler)
        if number == SIGTERM and _watcher is not None:
            with contained("watching for SIGTERM"):
                _watcher.stand_in()
        return _as_seen_without_us(earlier)

    _signal.signal = set_and_stand_in
    _signal.getsignal = lambda number: _as_seen_without_us(_get_handler(number))
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_start_child)


def _block() -> None:
    """Until a new child has let go of the pipe, its own SIGTERM would end the parent."""
    _forking.blocked = (
        _watcher is not None
        and _watcher.stands_in
        and SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])
    )


def _unblock() -> None:
    if getattr(_forking, "blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])


def _start_child() -> None:
    global _watcher
    watcher, _watcher = _watcher, None
    with contained("forking"):
        if watcher is not None:
            watcher.leave_to_the_parent()
    _unblock()


def watch(deliver: Callable[[], None], hurry: Callable[[], None]) -> None:
    """Call `deliver` before SIGTERM ends this process, or `hurry` if the process outlives it."""
    global _watcher  # noqa: PLW0603
    # A program that blocks the signal collects it by itself, with `sigwait`.
    if not CAN_BE_CAUGHT or SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        return
    if _watcher is None:
        _watcher = _Watcher(deliver, hurry)
        _follow_the_applications_handlers()
    _watcher.stand_in()
