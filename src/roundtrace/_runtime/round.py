"""The span and the metrics of one round."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from roundtrace._base.errors import error_type, lost_the_reply
from roundtrace._base.prices import Price
from roundtrace._base.records import (
    GuardEvent,
    RefusalReason,
    Reply,
    Request,
    RoundInfo,
    RoundOutcome,
)
from roundtrace._base.safety import contained, report_fault
from roundtrace._formats.base import Fold, Format
from roundtrace._pricing.costs import cost_of, price_of
from roundtrace._pricing.listings import UNKNOWN_COST, Cost
from roundtrace._pricing.loading import price_list
from roundtrace._telemetry import markers, names, spans
from roundtrace._telemetry.backend import RunTelemetry
from roundtrace._telemetry.conversation_log import ConversationLog
from roundtrace._telemetry.metrics import RoundFigures


class Round:
    """One provider call. Whoever sends it sets `read` and the times, and has the run end it.

    A call that is no round of the loop, such as an embedding, has the index -1.
    """

    def __init__(
        self,
        telemetry: RunTelemetry,
        index: int,
        request: Request,
        parent: Context,
        of_run: Context,
    ) -> None:
        self.index = index
        self.request = request
        self.read: Callable[[], Reply] = Reply
        """Gives the reply as far as it has arrived."""
        self.fold: Fold | None = None
        """Set while the reply is a stream."""
        self._with_usage: tuple[int, Reply] | None = None
        self.idle = False
        """The caller holds the reply unread, and may never come back for it."""
        self.started_at = self.active_at = time.time_ns()
        self.first_output_at: int | None = None
        self.finished_at: int | None = None
        """When a stream's finish reason came. The caller may run tools before it reads on."""
        self.ended = False
        self.price: Price | None = None
        self._telemetry = telemetry

        name = f"{request.operation} {request.model}" if request.model else request.operation
        attributes = spans.request_attributes(request, telemetry.attributes, index)
        self.span = spans.start_span(
            telemetry, name, parent, attributes, self.started_at, trace.SpanKind.CLIENT
        )
        self.context = trace.set_span_in_context(self.span, parent)
        self.capture = telemetry.capture if index >= 0 and self.span.is_recording() else None
        self.keeps_text = self.capture is not None
        """A stream's text is gathered, for capture or to guess a usage that may not come."""
        self._parent_holds_usage = parent is not of_run and spans.parent_holds_usage(
            trace.get_current_span(parent), self.span
        )
        price_list.start()

    def report(self, events: Sequence[GuardEvent]) -> None:
        with contained("recording guard events"):
            markers.report_guard_events(self.span, self._telemetry, events, self.started_at)

    def capture_request(
        self, log: ConversationLog, format_: Format, messages: Sequence[Any]
    ) -> None:
        with contained("capturing a request"):
            instructions = format_.instructions(self.request.instructions)
            tools = format_.definitions(self.request.tools)
            attributes = log.request_attributes(messages, format_.message, instructions, tools)
            self.span.set_attributes(attributes)

    def capture_question(self, format_: Format) -> str | None:
        """The latest thing that the user has said, as opposed to a tool's result."""
        with contained("capturing a request"):
            for message in map(format_.message, reversed(self.request.messages)):
                parts = [part for part in message["parts"] if part["type"] != "tool_call_response"]
                if self.capture and message["role"] == "user" and parts:
                    return self.capture.messages([{"role": "user", "parts": parts}])
        return None

    def info(self) -> RoundInfo:
        request = self.request
        return RoundInfo(
            self._telemetry.agent, self.index, request.endpoint.provider, request.model
        )

    def final_info(
        self, reply: Reply, figures: RoundFigures, error: BaseException | None
    ) -> RoundInfo:
        return replace(
            self.info(),
            outcome=figures.outcome,
            response_model=reply.model,
            usage=reply.usage,
            cost=figures.cost,
            seconds=figures.seconds,
            tool_calls=reply.tool_names(),
            refusal_reason=reply.refusal,
            error=error,
            declined_in_text=figures.declined_in_text,
        )

    def peek(self) -> Reply:
        try:
            return self.read()
        except Exception as fault:
            report_fault("reading a reply", fault)
            return Reply(complete=True)

    def peek_at_usage(self) -> Reply:
        """The reply as it was when its usage last changed. A caller may ask at every chunk."""
        if (fold := self.fold) is None:
            return self.peek()
        if self._with_usage is None or self._with_usage[0] != fold.usage_changes:
            self._with_usage = fold.usage_changes, self.peek()
        return self._with_usage[1]

    def conclude(
        self, error: BaseException | None, refusal: RefusalReason | None, *, abandoned: bool
    ) -> tuple[Reply, RoundFigures]:
        """Work out how the round ended. Nothing is recorded yet, as another thread may be first."""
        reply, request, failure, cost = self.peek(), self.request, None, UNKNOWN_COST
        if error is not None:
            failure, reply.refusal = error_type(error), reply.refusal or refusal
        else:
            self.active_at = self.finished_at or self.active_at
            if reply.error_code or not (reply.complete or abandoned):
                failure = reply.error_code or "incomplete_reply"
        with contained("pricing a round"):
            cost = cost_of(request, reply)
            self.price = cost.price or price_of(request, reply)
        first_output = self.first_output_at
        if error is not None and not (reply.id or first_output or lost_the_reply(error)):
            reply.was_rejected = True
        return reply, RoundFigures(
            (
                self._telemetry.owner,
                request.operation,
                request.endpoint,
                request.model,
                reply.model,
            ),
            _outcome(reply, failure),
            refusal=reply.refusal,
            error_type=failure,
            usage=reply.usage,
            usage_details=reply.usage_details,
            cost=cost.dollars,
            cost_is_complete=reply.was_rejected or is_whole(cost, reply),
            seconds=spans.seconds(self.started_at, self.active_at),
            first_chunk_seconds=first_output and spans.seconds(self.started_at, first_output),
        )

    def record(
        self,
        reply: Reply,
        figures: RoundFigures,
        tool_names: list[str],
        error: BaseException | None,
    ) -> str | None:
        """Gives the captured reply, if there is one."""
        span, instruments = self.span, self._telemetry.backend.instruments
        count = instruments.round_ended if self.index >= 0 else instruments.other_call_ended
        instruments.later(count, figures, self.context)
        if not span.is_recording():
            return None
        attributes = spans.reply_attributes(reply, figures, tool_names)
        if self.index < 0:
            del attributes[names.ROUND_OUTCOME]
        if self._parent_holds_usage:
            attributes = spans.with_usage_renamed(attributes)
        span.set_attributes(attributes)
        if figures.error_type:
            spans.mark_failed(span, figures.error_type, error, self.capture)
        if figures.refusal:
            title = f"model refusal ({figures.refusal})"
            markers.mark(span, self._telemetry, "model_refusal", title, self.active_at)
        elif figures.declined_in_text:
            title = "model declined in text"
            markers.mark(span, self._telemetry, "declined_in_text", title, self.active_at)
        if self.capture is None:
            return None
        reasons = reply.finish_reasons or ["stop"] * reply.complete
        if output := self.capture.output_messages(reply.output(), reasons):
            span.set_attribute(names.OUTPUT_MESSAGES, output)
        return output


def is_whole(cost: Cost, reply: Reply) -> bool:
    """A reply that was left early goes on being billed past the usage that we saw."""
    return cost.dollars is not None and cost.is_complete and reply.complete


def _outcome(reply: Reply, failure: str | None) -> RoundOutcome:
    if reply.refusal:
        return "refusal"
    if reply.truncated:
        return "truncated"
    if failure:
        return "error"
    if not reply.complete:
        return "cancelled"
    return "tool_calls" if reply.tool_calls else "answer"
