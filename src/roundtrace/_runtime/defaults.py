"""The `defaults()` blocks around the current code, and when they stop applying.

A task, a thread or a forked process keeps the context variables that it was started with. That
suits work which was handed over inside a block. It does not suit a worker that lives on and takes
other people's work, so a block that has ended is dropped wherever the code may be such a worker.
"""

import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from roundtrace._base.options import Options, merged


class Defaults:
    """One block, with its options merged over those of the blocks around it."""

    def __init__(self, own: Options, outer: "Defaults | None", *, ended: bool) -> None:
        self.options: Options = merged(outer.options, own) if outer else own
        self.outer = outer
        self._began_at = time.time_ns()
        self._process = os.getpid()
        self._ended: bytearray | mmap.mmap = bytearray([ended])

    def end(self) -> None:
        if self._process == os.getpid():
            self._ended[0] = True

    def share_with_children(self) -> None:
        """Move the flag to shared memory, so that a forked child sees the block end."""
        if isinstance(self._ended, bytearray):
            own, self._ended = self._ended, mmap.mmap(-1, 1)
            self._ended[0] |= own[0]

    def is_left_over(self, run_ended_at: int | None) -> bool:
        outlived_a_run = run_ended_at is not None and self._began_at <= run_ended_at
        return bool(self._ended[0]) and (outlived_a_run or self._process != os.getpid())


current_defaults: ContextVar[Defaults | None] = ContextVar("roundtrace.defaults", default=None)


def defaults_in_force(run_ended_at: int | None) -> Defaults | None:
    """`run_ended_at` is set if the current code was started by a run that is over."""
    block = innermost = current_defaults.get()
    while block is not None and block.is_left_over(run_ended_at):
        block = block.outer
    # Work that was told to keep its content private may still be going on.
    if innermost and block is not innermost and innermost.options.get("capture_content") is False:
        return Defaults({"capture_content": False}, block, ended=True)
    return block


@contextmanager
def applied(block: Defaults) -> Iterator[None]:
    token = current_defaults.set(block)
    try:
        yield
    finally:
        block.end()
        with suppress(ValueError):  # A generator may be closed by another task.
            current_defaults.reset(token)


def _share_with_children() -> None:
    block = current_defaults.get()
    while block is not None:
        block.share_with_children()
        block = block.outer


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_share_with_children)
