"""The telemetry of one tool call."""

import time
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context

from ._formats.base import short
from ._recorder import start_span
from ._records import GuardEvent, ToolOutcome
from ._safety import contained
from ._telemetry import content, names, spans
from ._telemetry.metrics import NO_EXEMPLAR

if TYPE_CHECKING:
    from ._ledger import Call
    from ._state import RunState


class ToolSpan:
    """The span and the metrics of one tool call, decorated or inferred."""

    def __init__(self, run: "RunState", call: "Call", parent: Context, *, inferred: bool) -> None:
        self._run, self._call, self._inferred = run, call, inferred
        self._backend = run.backend
        self._started_at = call.asked_at if inferred else time.time_ns()
        attributes = {
            names.OPERATION: "execute_tool",
            names.TOOL_NAME: call.name,
            names.TOOL_TYPE: "function",
            names.TOOL_INFERRED: inferred,
            **run.span_attributes,
        }
        if call.id:
            attributes[names.TOOL_CALL_ID] = short(call.id)
        if call.repeat_count:
            attributes[names.TOOL_REPEAT_COUNT] = call.repeat_count
        name = f"execute_tool {call.name}"
        self._span = start_span(self._backend.tracer, name, parent, attributes, self._started_at)
        # An inferred span has no code to run inside it, and its duration deserves no exemplar.
        self.context = NO_EXEMPLAR if inferred else trace.set_span_in_context(self._span, parent)
        if run.captures_content and self._span.is_recording():
            with contained("capturing a tool's arguments"):
                self._span.set_attribute(names.TOOL_ARGUMENTS, content.tool_value(call.arguments))

    def report_refusal(self, reason: str, *, applied: bool) -> None:
        event = GuardEvent(
            "tool_refused", applied, {"reason": reason}, self._call.name, self._call.label
        )
        spans.report_guard_events(self._span, self._backend.instruments, self._run.name, [event])

    def end(
        self,
        outcome: ToolOutcome,
        *,
        result: Any = None,
        error: BaseException | None = None,
        error_type: str | None = None,
        at: int | None = None,
    ) -> None:
        ended_at = max(at or time.time_ns(), self._started_at)
        span, with_content = self._span, self._run.captures_content
        if outcome == "error":
            error_type = error_type or "tool_error"
        with contained("recording a tool call"):
            self._backend.instruments.tool_ended(
                self._run.name,
                self._call.label,
                outcome=outcome,
                inferred=self._inferred,
                error_type=error_type,
                seconds=(ended_at - self._started_at) / 1e9,
                context=self.context,
            )
            span.set_attribute(names.TOOL_OUTCOME, outcome)
            if error_type:
                spans.mark_failed(span, error_type, error, with_content=with_content)
            elif with_content and result is not None and span.is_recording():
                span.set_attribute(names.TOOL_RESULT, content.tool_value(result))
        with contained("ending a span"):
            span.end(ended_at)
