"""The `defaults()` blocks around the current code, and when they stop applying.

A task, a thread or a forked process keeps the context variables that it was started with. That
suits work which was handed over inside a block. It does not suit a worker that lives on and takes
other people's work, so a block that has ended is dropped wherever the code may be such a worker.
"""

import mmap
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import cast

from roundtrace._base.options import INHERITED, MERGED_BY_KEY, Options, checked, merged

# These options say whose work a run is, where the others only say how to guard it.
_PERSONAL = (
    "capture_content",
    "conversation_id",
    "on_round_started",
    "on_round_ended",
    *MERGED_BY_KEY,
)


class Defaults:
    """One block, with its options merged over those of the blocks around it."""

    def __init__(self, own: Options, outer: "Defaults | None", *, ended: bool = True) -> None:
        self.options: Options = merged(outer.options, own) if outer else own
        while outer and outer.ended:
            outer = outer.outer
        self.outer: Defaults | None = outer
        """The nearest block that was still open."""
        self.had_run = False
        """Whether a run started under it while it was open."""
        self._began_at = time.time_ns()
        self._process = os.getpid()
        self._ended: bytearray | mmap.mmap = bytearray([ended])

    @property
    def ended(self) -> bool:
        return bool(self._ended[0])

    def end(self) -> None:
        if self._process == os.getpid():
            self._ended[0] = True

    def share_with_children(self) -> None:
        """Move the flag to shared memory, so that a forked child sees the block end."""
        if isinstance(self._ended, bytearray) and not self.ended:
            own, self._ended = self._ended, mmap.mmap(-1, 1)
            self._ended[0] |= own[0]

    def is_left_over(self, run_ended_at: int | None) -> bool:
        outlived_a_run = run_ended_at is not None and self._began_at <= run_ended_at
        return self.ended and (outlived_a_run or self._process != os.getpid())


current_defaults: ContextVar[Defaults | None] = ContextVar("roundtrace.defaults", default=None)


def _outwards(block: Defaults | None) -> Iterator[Defaults]:
    while block is not None:
        yield block
        block = block.outer


def defaults_in_force(run_ended_at: int | None) -> Defaults | None:
    """`run_ended_at` is set if the current code was started by a run that has returned."""
    innermost = current_defaults.get()
    if innermost is None or not innermost.ended:
        return innermost
    guarding = next((b for b in _outwards(innermost) if not b.is_left_over(run_ended_at)), None)
    # A block that had its run and then ended was for that run, not for what a task does next.
    owning = next((b for b in _outwards(guarding) if not (b.ended and b.had_run)), None)
    if owning is innermost:
        return innermost
    kept = {k: v for k, v in (guarding.options if guarding else {}).items() if k not in _PERSONAL}
    if innermost.options.get("capture_content") is False:  # The private work may still go on.
        kept["capture_content"] = False
    return Defaults(checked(kept), owning)


def handed_over(block: Defaults | None) -> Defaults | None:
    """A copy for one piece of work, which keeps it even if the block ends first."""
    return block and Defaults({}, block)


def for_a_run(here: Defaults | None, made_under: Defaults | None) -> Defaults | None:
    """The defaults of a run that starts now, from a generator or coroutine made `made_under`."""
    for block in _outwards(here):
        block.had_run |= not block.ended
    if made_under is None or made_under in _outwards(here):
        return handed_over(here)
    block = Defaults(made_under.options, here)
    if here and here.options.get("capture_content") is False:
        return Defaults({"capture_content": False}, block)
    return block


def inside_a_run(options: Options, outer: Defaults | None) -> Defaults | None:
    """The defaults of the runs that are nested in one with these options."""
    inherited = {option: value for option, value in options.items() if option in INHERITED}
    return Defaults(cast(Options, inherited), outer) if inherited else outer


@contextmanager
def applied(block: Defaults) -> Iterator[None]:
    token = current_defaults.set(block)
    try:
        yield
    finally:
        # A parent that exits to leave a daemon behind has not ended the daemon's block.
        if not isinstance(sys.exception(), SystemExit):
            block.end()
        with suppress(ValueError):  # A generator may be closed by another task.
            current_defaults.reset(token)


def _share_with_children() -> None:
    for block in _outwards(current_defaults.get()):
        block.share_with_children()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_share_with_children)
