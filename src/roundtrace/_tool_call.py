"""One execution of a decorated tool: its span, its outcome and the refusal before it runs."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ._context import Frame, ResumableScope, current_frame
from ._defaults import current_defaults
from ._errors import RaisedFailure, ToolRefused, is_interruption, refusal_like
from ._formats.base import short
from ._guards import repeats, rounds
from ._ledger import Call
from ._safety import after_drop, contained
from ._state import RunState
from ._tool_span import ToolSpan
from ._wrapping import Activity

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Tool:
    def __init__(
        self, function: Callable[..., Any], name: str, failed: Callable[[Any], bool] | None
    ) -> None:
        self._name = short(name) or "tool"
        self._failed = failed
        self._positional: list[str] = []
        with suppress(ValueError):  # some built-ins have no signature
            parameters = inspect.signature(function).parameters.values()
            self._positional = [p.name for p in parameters if p.kind in _POSITIONAL]

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Activity | str | None:
        frame = current_frame()
        if frame is None:
            return None
        verdict: _Execution | ToolRefused | str | None = None
        with contained("starting a tool call"):
            verdict = self._start(frame, self._named(args, kwargs))
        if isinstance(verdict, ToolRefused):
            raise verdict
        return verdict

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._positional, args, strict=False))
        if self._positional and self._positional[0] in ("self", "cls"):
            named.pop(self._positional[0], None)
        if len(args) > len(self._positional):
            named["*args"] = args[len(self._positional) :]
        return named | kwargs

    def _start(self, frame: Frame, arguments: dict[str, Any]) -> "_Execution | ToolRefused | str":
        run = frame.run.for_new_work()
        steering = run.loop.steering
        with run.lock:
            run.loop.register_streamed_calls()
            call = run.loop.ledger.claim(self._name, arguments, frame.tool_of_round)
            if call is None:
                call = run.loop.ledger.own_call(self._name, arguments)
                # Where we see the model's calls, the guards answer for those alone.
                if not (run.closed or run.loop.ledger.has_model_calls):
                    steering.count(call)
            call.label = call.shown_name = self._name
            key = call.key
            # The loop's own retry of a call that was let through is let through too.
            keeps_failing = key in steering.repeats.refusable and not call.failed
            refused = call.past_limit or (keeps_failing and steering.acts_on_repeats)
            if refused:
                run.tool_refusals += 1
                if key:
                    steering.repeats.record(key, failed=True)
            last_raised = steering.raised.get(key) if key else None

        span = ToolSpan(run, call, run.parent_context())
        if call.past_limit or keeps_failing:
            span.report_refusal(
                "round_limit" if call.past_limit else "repeated_failure", applied=refused
            )
        if not refused:
            return _Execution(run, call, span, self._failed)
        span.end("refused")
        if call.past_limit:
            return ToolRefused(rounds.REFUSAL_TEXT)
        text = repeats.refusal_text(self._name)
        return refusal_like(last_raised, text) if last_raised else text


class _Execution(Activity):
    def __init__(
        self, run: RunState, call: Call, span: ToolSpan, failed: Callable[[Any], bool] | None
    ) -> None:
        frame = Frame(run, tool_of_round=call.round_index)
        self.scope = ResumableScope(frame, span.context, current_defaults.get())
        self._run, self._call, self._span, self._failed = run, call, span, failed
        self._ended = False

    def end(self, error: BaseException | None, result: Any = None) -> None:
        if self._ended:
            return
        self._ended = True
        if isinstance(error, GeneratorExit):
            after_drop(lambda: self._span.end("unknown"))
            return
        failed = self._has_failed(error, result)
        if failed is None:
            self._span.end("unknown", result)
            return
        with contained("counting a tool's outcome"):
            self._count(failed, error)
        self._span.end("error" if failed else "ok", result, error=error)

    def _has_failed(self, error: BaseException | None, result: Any) -> bool | None:
        if error is not None:
            return None if is_interruption(error) else True
        if self._failed is None:
            return False
        with contained("calling a tool's `failed` function"):
            return bool(self._failed(result))
        return None

    def _count(self, failed: bool, error: BaseException | None) -> None:
        key, steering = self._call.key, self._run.loop.steering
        if key is None:
            return
        with self._run.lock:
            if not (failed and self._call.failed):
                steering.repeats.record(key, failed=failed)
            self._call.failed = failed
            if error is not None and steering.acts_on_repeats and key in steering.repeats.refusable:
                steering.raised[key] = RaisedFailure(type(error), dict(vars(error)))
            else:
                steering.raised.pop(key, None)
