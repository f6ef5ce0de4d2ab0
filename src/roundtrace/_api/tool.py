"""One execution of a decorated tool: its arguments by name, its refusal and its outcome."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from roundtrace._base.errors import ToolRefused, is_interruption
from roundtrace._base.records import ToolOutcome, short
from roundtrace._base.safety import after_drop, contained
from roundtrace._runtime.context import Frame, ResumableScope, current_frame
from roundtrace._runtime.defaults import current_defaults
from roundtrace._runtime.run import RunState
from roundtrace._runtime.tool_span import ToolSpan

from .wrapping import Activity

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Tool:
    """A function that `@tool` has decorated."""

    def __init__(
        self, function: Callable[..., Any], name: str, failed: Callable[[Any], bool] | None
    ) -> None:
        self._name = short(name) or "tool"
        self._failed = failed
        self._positional: list[str] = []
        with suppress(ValueError):  # Some built-ins have no signature.
            parameters = inspect.signature(function).parameters.values()
            self._positional = [p.name for p in parameters if p.kind in _POSITIONAL]

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Activity | str | None:
        frame, refusal = current_frame(), None
        if frame is None:
            return None
        with contained("starting a tool call"):
            run = frame.run.for_new_work()
            arguments = self._named(args, kwargs)
            span, refusal = run.start_tool(self._name, arguments, frame.tool_of_round)
            if refusal is None:
                # A helper that the model did not ask for is still inside its caller's round.
                of_round = max(span.call.round_index, frame.tool_of_round)
                return _Execution(run, span, of_round, self._failed)
        if isinstance(refusal, ToolRefused):
            raise refusal
        return refusal

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._positional, args, strict=False))
        if self._positional and self._positional[0] in ("self", "cls"):
            named.pop(self._positional[0], None)
        if len(args) > len(self._positional):
            named["*args"] = args[len(self._positional) :]
        return named | kwargs


class _Execution(Activity):
    def __init__(
        self, run: RunState, span: ToolSpan, of_round: int, failed: Callable[[Any], bool] | None
    ) -> None:
        frame = Frame(run, tool_of_round=of_round)
        self.scope = ResumableScope(frame, span.context, current_defaults.get())
        self._run, self._span, self._failed = run, span, failed
        self._ended = False

    def end(self, error: BaseException | None, result: Any = None) -> None:
        if self._ended:
            return
        self._ended = True
        if isinstance(error, GeneratorExit):
            after_drop(lambda: self._run.end_tool(self._span, "unknown"))
        else:
            self._run.end_tool(self._span, self._outcome(error, result), result, error)

    def _outcome(self, error: BaseException | None, result: Any) -> ToolOutcome:
        if error is not None:
            return "unknown" if is_interruption(error) else "error"
        with contained("calling a tool's `failed` function"):
            return "error" if self._failed and self._failed(result) else "ok"
        return "unknown"
