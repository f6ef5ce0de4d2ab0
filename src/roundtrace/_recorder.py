"""The life of a round. Every round, from any SDK and any call style, ends here exactly once."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from opentelemetry import trace
from opentelemetry.context import Context

from ._errors import error_type, is_interruption
from ._records import GuardEvent, RefusalReason, Reply, Request, RoundOutcome
from ._safety import after_drop, contained
from ._telemetry import content, names, spans
from ._telemetry.backend import Backend
from ._telemetry.prices import cost_of, price_list

_NOTHING_YET = Reply()


class RoundOwner(Protocol):
    name: str
    span_attributes: dict[str, Any]
    captures_content: bool

    context: Context

    @property
    def backend(self) -> Backend: ...

    def round_ended(self, round_: "Round") -> None: ...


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
        self.idle = False
        """The caller holds the reply unread, and may never come back for it."""
        self.started_at = self.active_at = time.time_ns()
        self.first_output_at: int | None = None
        self.finished_at: int | None = None
        """When a stream's finish reason came. The caller may run tools before it reads on."""
        self.ended = False
        self._owner = owner
        self._once = [True]

        self._backend = owner.backend
        attributes = spans.request_attributes(request, owner.span_attributes, index)
        self.span = start_span(
            self._backend.tracer,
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

    @property
    def seconds(self) -> float:
        return max(self.active_at - self.started_at, 0) / 1e9

    def report(self, events: Sequence[GuardEvent]) -> None:
        spans.report_guard_events(self.span, self._backend.instruments, self._owner.name, events)

    def peek(self) -> Reply:
        with contained("reading a reply"):
            return self.reply if self.ended else self.read()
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
                self._finish(error, refusal, abandoned=False)

    def abandon(self) -> None:
        """The caller closed or dropped the reply. The round ends at its last activity."""
        if not self.ended:
            after_drop(lambda: self._finish(None, None, abandoned=True))

    def _finish(
        self, error: BaseException | None, refusal: RefusalReason | None, *, abandoned: bool
    ) -> None:
        try:
            self._once.pop()  # atomic, where a test and a set are not
        except IndexError:
            return
        reply = self.reply = self.peek()
        self.read = Reply
        if error is None and self.finished_at:
            self.active_at = self.finished_at
        reply.refusal = reply.refusal or refusal
        self.error = error
        self.error_type = error_type(error) if error is not None else reply.error_code
        if not (reply.complete or abandoned or self.error_type):
            self.error_type = "incomplete_reply"
        self.outcome = _outcome(reply, failed=self.error_type is not None)
        try:
            with contained("pricing a round"):
                self.cost = cost_of(self.request, reply)
            with contained("recording a round"):
                self._record(reply, self.outcome)
        finally:
            self.ended = True
            with contained("ending a span"):
                self.span.end(self.active_at)
            with contained("counting a round"):
                self._owner.round_ended(self)
            # A traceback leads back to us, and the cycle would keep the caller's frames alive.
            self.error = None

    def _record(self, reply: Reply, outcome: RoundOutcome) -> None:
        first_chunk = None
        if self.first_output_at is not None:
            first_chunk = max(self.first_output_at - self.started_at, 0) / 1e9
        self._backend.instruments.round_ended(
            self._owner.name,
            self.request,
            reply,
            outcome=outcome,
            error_type=self.error_type,
            cost=self.cost,
            seconds=self.seconds,
            first_chunk_seconds=first_chunk,
            context=self.context,
        )
        if not self.span.is_recording():
            return
        attributes = spans.reply_attributes(reply)
        if self._parent_holds_usage:
            attributes = spans.with_usage_renamed(attributes)
        attributes[names.ROUND_OUTCOME] = outcome
        if tool_names := self.tool_names():
            attributes[names.ROUND_TOOL_CALLS] = tool_names
        if self.cost is not None:
            attributes[names.ROUND_COST] = self.cost
        if first_chunk is not None:
            attributes[names.TIME_TO_FIRST_CHUNK] = first_chunk
        self.span.set_attributes(attributes)
        with_content = self._owner.captures_content
        if self.error_type:
            spans.mark_failed(self.span, self.error_type, self.error, with_content=with_content)
        if with_content and (output := content.output_messages(reply.output())):
            self.span.set_attribute(names.OUTPUT_MESSAGES, output)

    def tool_names(self) -> tuple[str, ...]:
        return tuple(
            [call.name for call in (*self.reply.tool_calls, *self.reply.alternative_calls)]
        )


def start_span(
    tracer: trace.Tracer,
    name: str,
    parent: Context,
    attributes: dict[str, Any],
    started_at: int,
    kind: trace.SpanKind = trace.SpanKind.INTERNAL,
) -> trace.Span:
    """A span, or a stand-in if a sampler or a processor fails: the guards work without one."""
    with contained("starting a span"):
        return tracer.start_span(name, parent, kind, attributes, start_time=started_at)
    return trace.NonRecordingSpan(trace.get_current_span(parent).get_span_context())


def _outcome(reply: Reply, *, failed: bool) -> RoundOutcome:
    if reply.refusal:
        return "refusal"
    if reply.truncated:
        return "truncated"
    if failed:
        return "error"
    if not reply.complete:
        return "cancelled"
    return "tool_calls" if reply.tool_calls else "answer"
