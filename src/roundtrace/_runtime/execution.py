"""One execution of a tool that we see run: a decorated one, or one behind an MCP client."""

import time
from collections.abc import Callable
from typing import Any

from roundtrace._base.errors import is_interruption
from roundtrace._base.records import ToolOutcome
from roundtrace._base.safety import after_drop, contained
from roundtrace._loop.loop import ToolUse
from roundtrace._loop.refusals import Refusal

from .activity import Activity
from .context import Frame, ResumableScope, current_frame
from .defaults import current_defaults
from .run import RunState
from .tool_span import ToolSpan

Failed = Callable[[Any], bool]
"""Given a tool's result, says whether that is a failure."""


def begin_tool(use: ToolUse, failed: Failed) -> Activity | Refusal | None:
    """None if the tool is just to run, as it does outside any run."""
    if (frame := current_frame()) is None:
        return None
    with contained("starting a tool call"):
        run, of_round = frame.run.for_new_work(), frame.tool_of_round
        if admission := run.ask(lambda loop, now: loop.admit_tool(use, now, of_round)):
            call, objection, refusal = admission
            span = ToolSpan(run.telemetry, call, call.arguments, run.parent_context(), objection)
            # A helper that the model did not ask for is still inside its caller's round.
            execution = _Execution(run, span, max(call.round_index, of_round), failed)
            if refusal:
                execution.record("refused")
            return refusal or execution
    return None


class _Execution(Activity):
    def __init__(self, run: RunState, span: ToolSpan, of_round: int, failed: Failed) -> None:
        frame = Frame(run, tool_of_round=of_round)
        self.scope = ResumableScope(frame, span.context, current_defaults.get())
        self._run, self._span, self._failed = run, span, failed
        self._ended = False

    def end(self, error: BaseException | None, result: Any = None) -> None:
        if self._ended:
            return
        self._ended = True
        if isinstance(error, GeneratorExit):
            after_drop(lambda: self.record("unknown"))
        else:
            self.record(self._outcome(error, result), result, error)

    def _outcome(self, error: BaseException | None, result: Any) -> ToolOutcome:
        if error is not None:
            return "unknown" if is_interruption(error) else "error"
        with contained("calling a tool's `failed` function"):
            return "error" if self._failed(result) else "ok"
        return "unknown"

    def record(
        self, outcome: ToolOutcome, result: Any = None, error: BaseException | None = None
    ) -> None:
        with contained("counting a tool's outcome"), self._run.lock:
            self._run.loop.tool_finished(self._span.call, outcome, result, error)
        self._span.end(outcome, result, error, time.time_ns())
