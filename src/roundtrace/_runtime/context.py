"""Which run the current code belongs to."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from opentelemetry import context as otel

from roundtrace._base.safety import contained

from .defaults import Defaults, current_defaults, defaults_in_force
from .run import RunState


class Frame:
    """The run that some code belongs to, and what within the run it is part of."""

    __slots__ = ("in_round", "replaced_by", "run", "tool_of_round")

    def __init__(self, run: RunState, in_round: bool = False, tool_of_round: int = -1) -> None:
        self.run = run
        self.in_round = in_round
        """Provider calls made here are part of a round that is already being recorded."""
        self.tool_of_round = tool_of_round
        """Inside a decorated tool, the round that asked for that tool.

        A tool that is called from here cannot be one of that round's other calls.
        """
        self.replaced_by: tuple[Frame | None] | None = None
        """The frame to use instead, once another task has left this frame's block."""


_frame: ContextVar[Frame | None] = ContextVar("roundtrace.frame", default=None)


_whole_program: Frame | None = None


def claim_every_thread() -> None:
    """From now on, code that belongs to no run belongs to the current one."""
    global _whole_program  # noqa: PLW0603
    _whole_program = _frame.get()


def current_frame() -> Frame | None:
    frame = _frame.get() or _whole_program
    while frame is not None and frame.replaced_by is not None:
        (frame,) = frame.replaced_by
    return frame


def defaults_here() -> Defaults | None:
    frame = current_frame()
    return defaults_in_force(frame.run.returned_at if frame else None)


class Scope:
    """Makes a frame and a trace context current."""

    __slots__ = ("_context", "_context_token", "_frame", "_frame_token")

    def __init__(self, frame: Frame | None, context: otel.Context) -> None:
        self._frame = frame
        self._context = context

    def __enter__(self) -> None:
        self._frame_token = _frame.set(self._frame)
        self._context_token = otel.attach(self._context)

    def __exit__(self, *exception: object) -> None:
        try:
            _frame.reset(self._frame_token)
        except ValueError:  # Another task has closed the generator that entered this scope.
            earlier = self._frame_token.old_value
            if self._frame is not None and self._frame is not earlier:
                self._frame.replaced_by = (earlier if isinstance(earlier, Frame) else None,)
            return
        otel.detach(self._context_token)


class ResumableScope(Scope):
    """Entered for each step of a generator: what one step made current is there for the next."""

    __slots__ = ("_defaults", "_defaults_token")

    def __init__(
        self, frame: Frame | None, context: otel.Context, defaults: Defaults | None
    ) -> None:
        super().__init__(frame, context)
        self._defaults = defaults

    def __enter__(self) -> None:
        super().__enter__()
        self._defaults_token = current_defaults.set(self._defaults)

    def __exit__(self, *exception: object) -> None:
        left = _frame.get(), otel.get_current(), current_defaults.get()
        super().__exit__()
        with suppress(ValueError):  # Another task has closed the generator.
            current_defaults.reset(self._defaults_token)
        self._frame, self._context, self._defaults = left


def call_listener(
    listener: Callable[[Any], object], given: object, run: RunState, context: otel.Context
) -> object:
    # A provider call that the listener makes is not a round, or the listener would call itself.
    with Scope(Frame(run, in_round=True), context), contained("calling a listener"):
        return listener(given)
    return None
