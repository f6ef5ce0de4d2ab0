"""Delivers telemetry before SIGTERM's default action ends the process.

We act only where that default would: a handler of the application's is never replaced or wrapped,
and `signal.getsignal` goes on showing the default. Afterwards the process dies of SIGTERM itself.

Python runs its signal handlers only on the main thread, and only that thread may set one. So the
signal is caught by `faulthandler`, which any thread may set up. It writes to a socket, and that
wakes a thread of ours. A Python handler, where we can set one, only holds the main thread still.
"""

import _thread
import ctypes
import faulthandler
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from signal import SIG_DFL, SIGTERM
from types import FrameType
from typing import Any

from roundtrace._base.safety import LOCKING_MODULES, RECORDING_MODULES, contained, runs_in

CAN_BE_CAUGHT = hasattr(faulthandler, "register")  # Windows ends a process without a signal.

_LONGEST_HOLD_SECONDS = 10
_TRIES_TO_HOLD = 200

# These see handlers that C code has set too, and work on any thread. None is the default action.
_Action = ctypes.c_void_p
_get_action = ctypes.PYFUNCTYPE(_Action, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(_Action, ctypes.c_int, _Action)(("PyOS_setsig", ctypes.pythonapi))
_set_handler, _get_handler = signal.signal, signal.getsignal


def _die() -> None:
    _set_action(SIGTERM, None)
    os.kill(os.getpid(), SIGTERM)


class _Watcher:
    """Waits for SIGTERM in one process."""

    def __init__(self, deliver: Callable[[], None], hurry: Callable[[], None]) -> None:
        self._deliver, self._hurry = deliver, hurry
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._our_action = None
        self._main_thread_is_held = False
        # The default action spares a container's first process, which is killed some time later.
        self._is_fatal = os.getpid() != 1
        threading.Thread(target=self._watch, name="roundtrace-sigterm", daemon=True).start()

    @property
    def stands_in(self) -> bool:
        return self._our_action is not None and _get_action(SIGTERM) == self._our_action

    def stand_in(self) -> None:
        """Take the place of the default action, if that is the current one."""
        if _get_action(SIGTERM) is not None:
            return
        # It still counts itself as set if a handler has come and gone since.
        faulthandler.unregister(SIGTERM)
        _set_action(SIGTERM, None)
        if self._is_fatal:
            with suppress(ValueError):  # This is not the main thread.
                _set_handler(SIGTERM, _hold_main_thread)
        holds = _get_action(SIGTERM) is not None
        faulthandler.register(SIGTERM, self._writer.fileno(), all_threads=False, chain=holds)
        self._our_action = _get_action(SIGTERM)

    def hold_main_thread(self, frame: FrameType | None) -> None:
        """Keep the program from doing more than it would have, had it ended at once."""
        with suppress(OSError):
            os.write(self._writer.fileno(), b"!")  # The application may have set us back itself.
        # Held inside our own code, the thread could keep a lock that the delivery needs.
        if self._main_thread_is_held or runs_in(frame, LOCKING_MODULES + RECORDING_MODULES):
            return
        self._main_thread_is_held = True
        with suppress(Exception):  # gevent's own loop cannot wait.
            time.sleep(_LONGEST_HOLD_SECONDS)
            _die()

    def _watch(self) -> None:
        with suppress(OSError):
            while self._reader.recv(1 << 16) and self is _watcher:
                if self._is_fatal:
                    self._deliver_and_die()
                else:
                    self._hurry()

    def _deliver_and_die(self) -> None:
        with contained("flushing at SIGTERM"):
            for _ in range(_TRIES_TO_HOLD):
                if self._main_thread_is_held or _get_handler(SIGTERM) is not _hold_main_thread:
                    break
                _thread.interrupt_main(SIGTERM)
                time.sleep(0.001)
            self._deliver()
        _die()

    def leave_to_the_parent(self) -> None:
        if self.stands_in:
            faulthandler.unregister(SIGTERM)
        if _get_handler(SIGTERM) is _hold_main_thread:
            _set_handler(SIGTERM, SIG_DFL)
        self._reader.close()
        self._writer.close()


_watcher: _Watcher | None = None


def _hold_main_thread(number: int, frame: FrameType | None) -> None:
    # A handler of the application's may call the one that it replaced, which must then do nothing.
    if _watcher is not None and _get_handler(SIGTERM) is _hold_main_thread:
        _watcher.hold_main_thread(frame)


def _as_seen_without_us(handler: Any) -> Any:
    return SIG_DFL if handler is _hold_main_thread else handler


@functools.cache
def _follow_the_applications_handlers() -> None:
    """Stand in again whenever the default comes back.

    A server such as uvicorn handles SIGTERM, finishes its requests, restores the default action
    and sends itself the signal again.
    """
    set_handler, get_handler = signal.signal, signal.getsignal

    @functools.wraps(set_handler)
    def set_and_stand_in(signalnum: Any, handler: Any) -> Any:
        earlier = set_handler(signalnum, handler)
        if signalnum == SIGTERM and _watcher is not None:
            with contained("watching for SIGTERM"):
                _watcher.stand_in()
        return _as_seen_without_us(earlier)

    signal.signal = set_and_stand_in
    signal.getsignal = functools.wraps(get_handler)(
        lambda signalnum: _as_seen_without_us(get_handler(signalnum))
    )
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_start_child)


def _block() -> None:
    """Until a new child has let go of the socket, its own SIGTERM would end the parent."""
    if _watcher is not None and _watcher.stands_in:
        signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])


def _unblock() -> None:
    if _watcher is not None and _watcher.stands_in:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])


def _start_child() -> None:
    global _watcher
    watcher, _watcher = _watcher, None
    if watcher is not None:
        was_blocked = watcher.stands_in
        watcher.leave_to_the_parent()
        if was_blocked:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])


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
