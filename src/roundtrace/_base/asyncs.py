"""Two things that we need from an event loop."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Awaitable
from typing import Any


def in_asyncio_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def adopt[Item](generator: AsyncGenerator[Item, Any]) -> Awaitable[Item]:
    """The first step of a generator that a wrapper of ours will close.

    This hides the generator from the event loop. At shutdown the loop would otherwise close both
    the generator and its wrapper at once, and log that one of them is already running.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
