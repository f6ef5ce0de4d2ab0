"""Slow one-time work, such as imports, on a thread, so that no event loop stalls for it."""

import asyncio
import os
import threading
from collections.abc import Callable

from .asyncs import in_asyncio_loop
from .safety import contained


class Preparation:
    """Does `work` once, when it is first wanted."""

    def __init__(self, task: str, work: Callable[[], object]) -> None:
        self.is_done = False
        self._task, self._work = task, work
        self._thread = threading.Thread(target=self._run, name="roundtrace-loading")
        self._starting = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._finish_before_fork)

    def _run(self) -> None:
        with contained(self._task):
            self._work()
        self.is_done = True

    def before_the_thread(self) -> None:
        """What must be done on the caller's own thread."""

    def start(self) -> None:
        if not self.is_done:
            with self._starting:
                if self._thread.ident is None:
                    with contained(self._task):
                        self.before_the_thread()
                        self._thread.start()
                        return
                    self.is_done = True  # No thread can be started, so the work is left undone.

    def wait(self) -> None:
        self.start()
        if not self.is_done and self._thread is not threading.current_thread():
            self._thread.join()

    async def wait_off_loop(self) -> None:
        if not self.is_done and in_asyncio_loop():
            # This polls, as the loop's executor is the application's and may be full or shut down.
            self.start()
            while not self.is_done:
                await asyncio.sleep(0.005)

    def _finish_before_fork(self) -> None:
        # The child would inherit a half-done import, and its lock.
        if self._thread.ident is not None:
            self.wait()
