"""The telemetry of one tool call."""

import time
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context

from ._errors import error_type
from ._formats.base import short
from ._records import GuardEvent, ToolOutcome
from ._safety import report_fault
from ._telemetry import content, names, spans
from ._telemetry.metrics import NO_EXEMPLAR
from ._telemetry.spans import end_span, start_span
from ._tool_names import is_safe_id

if TYPE_CHECKING:
    from ._ledger import Call
    from ._state import RunState


class ToolSpan:
    """The span and the metrics of one tool call. One that is `inferred` has its outcome at once."""

    __slots__ = ("_call", "_inferred", "_instruments", "_run", "_span", "_started_at", "context")

    def __init__(
        self, run: "RunState", call: "Call", parent: Context, inferred: ToolOutcome | None = None
    ) -> None:
        self._run, self._call, self._inferred = run, call, inferred is not None
        _, tracer, self._instruments = run.backend
        self._started_at = call.asked_at if inferred else time.time_ns()
        attributes = {**run.tool_attributes, names.TOOL_NAME: call.shown_name}
        attributes[names.TOOL_INFERRED] = self._inferred
        if inferred:
            attributes[names.TOOL_OUTCOME] = inferred
        if (call_id := short(call.id)) and (
            run.captures_content or is_safe_id(call_id, call.name, call.shown_name)
        ):
            attributes[names.TOOL_CALL_ID] = call_id
        if call.repeat_count:
            attributes[names.TOOL_REPEAT_COUNT] = call.repeat_count
        name = f"execute_tool {call.shown_name}"
        self._span = start_span(tracer, name, parent, attributes, self._started_at)
        # An inferred span has no code to run inside it, and its duration deserves no exemplar.
        self.context = NO_EXEMPLAR if inferred else trace.set_span_in_context(self._span, parent)
        if run.captures_content:
            self._capture(names.TOOL_ARGUMENTS, call.arguments)

    def _capture(self, attribute: str, value: Any) -> None:
        try:
            if self._span.is_recording():
                self._span.set_attribute(attribute, content.tool_value(value))
        except Exception as fault:
            report_fault("capturing a tool's content", fault)

    def report_refusal(self, reason: str, *, applied: bool) -> None:
        event = GuardEvent(
            "tool_refused", applied, {"reason": reason}, self._call.shown_name, self._call.label
        )
        spans.report_guard_events(self._span, self._instruments, self._run.name, [event])

    def end(
        self,
        outcome: ToolOutcome,
        result: Any = None,
        at: int | None = None,
        error: BaseException | None = None,
    ) -> None:
        ended_at = max(at or time.time_ns(), self._started_at)
        span, with_content, kind = self._span, self._run.captures_content, None
        try:
            if outcome == "error":
                kind = "tool_error" if error is None else error_type(error)
            self._instruments.later(
                self._instruments.tool_ended,
                self._run.name,
                self._call.label,
                outcome,
                self._inferred,
                kind,
                (ended_at - self._started_at) / 1e9,
                self.context,
            )
            if not self._inferred:
                span.set_attribute(names.TOOL_OUTCOME, outcome)
            if kind:
                spans.mark_failed(span, kind, error, with_content=with_content)
            elif with_content and result is not None:
                self._capture(names.TOOL_RESULT, result)
        except Exception as fault:
            report_fault("recording a tool call", fault)
        end_span(span, ended_at)
