"""The life of a round. Every round, from any SDK and any call style, ends here exactly once."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from opentelemetry import trace
from opentelemetry.context import Context

from ._errors import error_type, is_interruption
from ._records import GuardEvent, RefusalReason, Reply, Request, RoundOutcome
from ._safety import after_drop, report_fault
from ._telemetry import content, names, spans
from ._telemetry.backend import Backend
from ._telemetry.prices import cost_of, price_list
from ._telemetry.spans import end_span, start_span

_NOTHING_YET = Reply()


class RoundOwner(Protocol):
    name: str
    span_attributes: dict[str, Any]
    captures_content: bool

    context: Context

    @property
    def backend(self) -> Backend: ...

    def round_ended(self, round_: "Round") -> None: ...

    def shown_tool_names(self, round_: "Round") -> list[str]: ...


class Round:
    """One provider call. Whoever sends it sets `read`, then calls `end` or `abandon`."""

    def __init__(self, owner: RoundOwner, index: int, request: Request, parent: Context) -> None:
        self.index = index
        self.request = request
        self.read: Callable[[], Reply] = Reply
        """Gives the reply as far as it has arrived."""
        self.reply = _NOTHING_YET
        self.outcome: RoundOutcome | None = None
        self.error: BaseException | None = None
        self.error_type: str | None = None
        self.cost: float | None = None
        self.seconds = 0.0
        self.idle = False
        """The caller holds the reply unread, and may never come back for it."""
        self.started_at = self.active_at = time.time_ns()
        self.first_output_at: int | None = None
        self.finished_at: int | None = None
        """When a stream's finish reason came. The caller may run tools before it reads on."""
        self.ended = False
        self._owner = owner
        self._unfinished = True

        _, tracer, self._instruments = owner.backend
        attributes = spans.request_attributes(request, owner.span_attributes, index)
        self.span = start_span(
            tracer,
            f"{request.operation} {request.model}" if request.model else request.operation,
            parent,
            attributes,
            self.started_at,
            trace.SpanKind.CLIENT,
        )
        self.context = trace.set_span_in_context(self.span, parent)
        self._parent_holds_usage = parent is not owner.context and spans.parent_holds_usage(
            trace.get_current_span(parent), self.span
        )
        if not price_list.loaded:
            price_list.start_loading()

    def report(self, events: Sequence[GuardEvent]) -> None:
        spans.report_guard_events(self.span, self._instruments, self._owner.name, events)

    def peek(self) -> Reply:
        try:
            return self.reply if self.ended else self.read()
        except Exception as fault:
            report_fault("reading a reply", fault)
            return Reply(complete=True)

    def end(
        self,
        error: BaseException | None = None,
        refusal: RefusalReason | None = None,
        at: int | None = None,
    ) -> None:
        """The call returned, raised `error`, or its stream ran out."""
        if not self.ended:
            self.active_at = at or time.time_ns()
            if error is not None and is_interruption(error):
                self._finish(None, None, abandoned=True)
            else:
                self._finish(error, refusal)

    def abandon(self) -> None:
        """The caller closed or dropped the reply. The round ends at its last activity."""
        if not self.ended:
            after_drop(lambda: self._finish(None, None, abandoned=True))

    def _finish(
        self, error: BaseException | None, refusal: RefusalReason | None, abandoned: bool = False
    ) -> None:
        try:
            del self._unfinished  # atomic, where a test and a set are not
        except AttributeError:
            return
        reply = self.reply = self.peek()
        self.read = Reply
        if error is not None:
            self.error, self.error_type = error, error_type(error)
            reply.refusal = reply.refusal or refusal
        else:
            self.active_at = self.finished_at or self.active_at
            if reply.error_code or not (reply.complete or abandoned):
                self.error_type = reply.error_code or "incomplete_reply"
        if self.active_at > self.started_at:  # the clock can be set back
            self.seconds = (self.active_at - self.started_at) / 1e9
        outcome = self.outcome = _outcome(reply, self.error_type)
        try:
            try:
                self.cost = cost_of(self.request, reply)
            except Exception as fault:
                report_fault("pricing a round", fault)
            self._record(reply, outcome)
        except Exception as fault:
            report_fault("recording a round", fault)
        finally:
            self.ended = True
            end_span(self.span, self.active_at)
            try:
                self._owner.round_ended(self)
            except Exception as fault:
                report_fault("counting a round", fault)
            # A traceback leads back to us, and the cycle would keep the caller's frames alive.
            self.error = None

    def _record(self, reply: Reply, outcome: RoundOutcome) -> None:
        request, span, instruments = self.request, self.span, self._instruments
        first_chunk = None
        if self.first_output_at is not None:
            first_chunk = max(self.first_output_at - self.started_at, 0) / 1e9
        instruments.later(
            instruments.round_ended,
            (self._owner.name, request.operation, request.endpoint, request.model, reply.model),
            outcome,
            reply.refusal,
            self.error_type,
            reply.usage,
            reply.usage_details,
            self.cost,
            self.seconds,
            first_chunk,
            self.context,
        )
        if not span.is_recording():
            return
        attributes = spans.reply_attributes(reply, self._owner.shown_tool_names(self))
        if self._parent_holds_usage:
            attributes = spans.with_usage_renamed(attributes)
        attributes[names.ROUND_OUTCOME] = outcome
        if self.cost is not None:
            attributes[names.ROUND_COST] = self.cost
        if first_chunk is not None:
            attributes[names.TIME_TO_FIRST_CHUNK] = first_chunk
        span.set_attributes(attributes)
        with_content = self._owner.captures_content
        if self.error_type:
            spans.mark_failed(span, self.error_type, self.error, with_content=with_content)
        if with_content and (output := content.output_messages(reply.output())):
            span.set_attribute(names.OUTPUT_MESSAGES, output)


def _outcome(reply: Reply, error_type: str | None) -> RoundOutcome:
    if reply.refusal:
        return "refusal"
    if reply.truncated:
        return "truncated"
    if error_type:
        return "error"
    if not reply.complete:
        return "cancelled"
    return "tool_calls" if reply.tool_calls else "answer"
