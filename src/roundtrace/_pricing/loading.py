"""Loads genai-prices on a thread, so that no event loop waits for it."""

import asyncio
import importlib
import os
import threading
from typing import Any

from roundtrace._base.asyncs import in_asyncio_loop
from roundtrace._base.safety import contained


class _PriceList:
    """genai-prices, which is imported on a thread at the first round."""

    def __init__(self) -> None:
        self.loaded = False
        self.snapshot: Any = None
        self._thread = threading.Thread(target=self._load, name="roundtrace-prices")
        self._starting = threading.Lock()

    def _load(self) -> None:
        with contained("loading prices"):
            from genai_prices.data_snapshot import get_snapshot

            self.snapshot = get_snapshot()
        self.loaded = True

    def start_loading(self) -> None:
        if not self.loaded:
            with self._starting:
                if self._thread.ident is None:
                    with contained("loading prices"):
                        # genai-prices imports this. OpenAI's SDK uses it if it is in sys.modules,
                        # and would fail the caller's request while it is half imported.
                        importlib.import_module("httpx2")
                        self._thread.start()
                        return
                    self.loaded = True  # No thread can be started, so there are no list prices.

    def wait(self) -> None:
        self.start_loading()
        if not self.loaded and self._thread is not threading.current_thread():
            self._thread.join()

    async def wait_off_loop(self) -> None:
        """Call this before an async round, so that pricing the round cannot stall the loop."""
        if not self.loaded and in_asyncio_loop():
            # This polls, as the loop's executor is the application's and may be full or shut down.
            self.start_loading()
            while not self.loaded:
                await asyncio.sleep(0.005)

    def finish_before_fork(self) -> None:
        # The child would inherit a half-done import, and its lock.
        if self._thread.ident is not None:
            self.wait()


price_list = _PriceList()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=price_list.finish_before_fork)
