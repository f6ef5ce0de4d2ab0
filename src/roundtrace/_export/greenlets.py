"""What exporting needs under gevent, where a thread runs only while the others wait."""

import _thread
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

_Work = Callable[[], Any]


def _gevent_with_threads_patched() -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"] if monkey and monkey.is_module_patched("threading") else None


def start_real_thread(work: _Work) -> None:
    gevent, start = _gevent_with_threads_patched(), _thread.start_new_thread
    if gevent:
        start = gevent.monkey.get_original("_thread", "start_new_thread")
    start(work, ())


def starter_beside_the_exporters() -> Callable[[_Work], object]:
    """A function with which a real thread can start work that waits for the exporters' threads."""
    if gevent := _gevent_with_threads_patched():
        return partial(gevent.get_hub().loop.run_callback_threadsafe, gevent.spawn)
    return start_real_thread


def without_blocking_greenlets(call: _Work) -> Any:
    """gRPC waits in C, which would stop every greenlet of the program."""
    gevent = _gevent_with_threads_patched()
    if gevent is None:
        return call()

    def outcome() -> Any:
        try:
            return call()
        except Exception as error:  # The pool would print it.
            return error

    result = gevent.get_hub().threadpool.apply(outcome)
    if isinstance(result, Exception):
        raise result
    return result
