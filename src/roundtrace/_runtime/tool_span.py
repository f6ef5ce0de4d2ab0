"""The span and the metrics of one tool call."""

import time
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import StatusCode

from roundtrace._base.errors import error_type
from roundtrace._base.records import GuardEvent, ToolOutcome, short
from roundtrace._base.safety import contained
from roundtrace._loop.calls import Call
from roundtrace._loop.tool_names import has_safe_id
from roundtrace._telemetry import markers, names, spans
from roundtrace._telemetry.backend import RunTelemetry
from roundtrace._telemetry.metrics import NO_EXEMPLAR


class ToolSpan:
    """One execution of a decorated tool or, for an inferred call, the gap in which it ran."""

    def __init__(
        self,
        telemetry: RunTelemetry,
        call: Call,
        arguments: Any,
        parent: Context,
        objection: GuardEvent | None,
        inferred_outcome: ToolOutcome | None = None,
    ) -> None:
        self.call, self._telemetry = call, telemetry
        self._inferred = inferred = inferred_outcome is not None
        self._started_at = call.asked_at if inferred else time.time_ns()
        attributes = {
            **telemetry.attributes,
            names.OPERATION: "execute_tool",
            names.TOOL_TYPE: "function",
            names.TOOL_NAME: call.shown_name,
            names.TOOL_INFERRED: inferred,
        }
        if inferred:  # Setting an attribute later costs the SDK several microseconds.
            attributes[names.TOOL_OUTCOME] = inferred_outcome
        if call.id and (telemetry.shows_any_name or has_safe_id(call)):
            attributes[names.TOOL_CALL_ID] = short(call.id)
        if call.repeat_count:
            attributes[names.TOOL_REPEAT_COUNT] = call.repeat_count
        name = f"execute_tool {call.shown_name}"
        self._span = spans.start_span(telemetry, name, parent, attributes, self._started_at)
        # No code runs inside an inferred span, and its duration is too rough for an exemplar.
        self.context = NO_EXEMPLAR if inferred else trace.set_span_in_context(self._span, parent)
        self._capture = capture = telemetry.capture if self._span.is_recording() else None
        if capture:
            with contained("capturing a tool's arguments"):
                self._span.set_attribute(names.TOOL_ARGUMENTS, capture.tool_value(arguments))
        if objection:
            markers.report_guard_events(self._span, telemetry, [objection], self._started_at)

    def end(
        self, outcome: ToolOutcome, result: Any, error: BaseException | None, ended_at: int
    ) -> None:
        span, telemetry, failure = self._span, self._telemetry, None
        with contained("recording a tool call"):
            if outcome == "error":
                failure = "tool_error" if error is None else error_type(error)
            elif outcome == "refused":
                failure = "tool_refused"
            telemetry.backend.instruments.later(
                telemetry.backend.instruments.tool_ended,
                telemetry.owner,
                self.call.label,
                outcome,
                self._inferred,
                failure,
                spans.seconds(self._started_at, ended_at),
                self.context,
            )
            if not self._inferred:
                span.set_attribute(names.TOOL_OUTCOME, outcome)
            if failure:
                spans.mark_failed(span, failure, error, self._capture)
                if self._capture and error is None and result is not None:
                    span.set_status(StatusCode.ERROR, self._capture.failure_message(result))
            elif self._capture and result is not None:
                span.set_attribute(names.TOOL_RESULT, self._capture.tool_value(result))
        spans.end_span(span, max(ended_at, self._started_at))
