"""The span and the metrics of one run."""

import time
from collections.abc import Sequence

from opentelemetry import trace
from opentelemetry.context import Context

from roundtrace._base.errors import is_limit
from roundtrace._base.records import GuardEvent, RunOutcome
from roundtrace._base.safety import contained, warn_once
from roundtrace._loop.loop import Summary
from roundtrace._telemetry import markers, names, spans, viewers
from roundtrace._telemetry.backend import RunTelemetry

from .totals import Totals

_NO_ROUNDS = (
    "roundtrace saw no model call in a run of {!r}. If it made one, check `roundtrace doctor`, "
    "or record that client's calls with run.round(...)."
)


class RunSpan:
    """Starts when the agent is called, and ends after its last round."""

    def __init__(self, telemetry: RunTelemetry, parent: Context) -> None:
        self.cancelled = self._stopped_by_a_limit = False
        self.error_type: str | None = None
        self._telemetry, self._started_at = telemetry, time.time_ns()
        attributes = {**telemetry.attributes, names.OPERATION: "invoke_agent"}
        name = f"invoke_agent {telemetry.agent}"
        self._span = spans.start_span(telemetry, name, parent, attributes, self._started_at)
        self.context = trace.set_span_in_context(self._span, parent)
        self.question: str | None = None
        self.answer: str | None = None
        """With content on: the first round's question and the last answer, as captured messages."""
        telemetry.backend.instruments.open_runs.add(self, telemetry.agent, self._started_at)

    def fail(self, kind: str | None, error: BaseException | None) -> None:
        """Only the first failure counts."""
        if self.error_type or not kind:
            return
        self.error_type = kind
        with contained("recording a run"):
            spans.mark_failed(self._span, kind, error, self._telemetry.capture)
            self._stopped_by_a_limit = is_limit(error)

    def _outcome(self, summary: Summary) -> RunOutcome:
        if self.error_type and not (self._stopped_by_a_limit and summary.wrapped_up_for):
            return "error"
        if self.cancelled:
            return "cancelled"
        return summary.wrapped_up_for or "completed"

    def record(
        self,
        summary: Summary,
        totals: Totals,
        events: Sequence[GuardEvent],
        ended_at: int,
        *,
        has_open_runs: bool,
    ) -> None:
        outcome = self._outcome(summary)
        saw_a_call = any(s.usages or s.has_unread_calls for s in (totals.own, totals.nested))
        if outcome == "completed" and not (saw_a_call or has_open_runs):
            warn_once(_NO_ROUNDS.format(self._telemetry.agent))
        markers.report_guard_events(self._span, self._telemetry, events, ended_at)
        self._telemetry.backend.instruments.run_ended(
            self._telemetry.owner,
            outcome=outcome,
            error_type=self.error_type,
            seconds=spans.seconds(self._started_at, ended_at),
            rounds=totals.rounds,
            tool_calls=summary.tool_calls,
            context=self.context,
        )
        self._span.set_attributes(
            {
                names.RUN_OUTCOME: outcome,
                **totals.attributes(
                    self._telemetry.backend.longest_attribute, has_open_runs=has_open_runs
                ),
                names.RUN_TOOL_REFUSALS: summary.tool_refusals,
                names.RUN_REPEAT_NOTICES: summary.repeat_notices,
            }
        )

        for messages, name, as_text in (
            (self.question, names.INPUT_MESSAGES, viewers.QUESTION),
            (self.answer, names.OUTPUT_MESSAGES, viewers.ANSWER),
        ):
            if messages:
                self._span.set_attributes({name: messages, as_text: viewers.plain_text(messages)})

    def end(self, at: int) -> None:
        self._telemetry.backend.instruments.open_runs.remove(self)
        spans.end_span(self._span, at)
