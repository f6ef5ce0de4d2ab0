"""One run's state: its span, its rounds and its totals."""

import os
import threading
import time
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from opentelemetry import context as otel
from opentelemetry import trace

from ._context import Frame, Scope, current_frame
from ._errors import error_type, is_interruption
from ._formats.base import Format, short
from ._loop import Loop
from ._options import Listener, Settings
from ._recorder import Round
from ._records import Request, RoundInfo, RunOutcome
from ._safety import after_drop, contained, report_fault
from ._steering import Placement
from ._telemetry import content, names, spans
from ._telemetry.backend import Backend, router
from ._totals import Totals

_runs: WeakSet["RunState"] = WeakSet()


class RunState:
    def __init__(
        self, settings: Settings, parent: otel.Context, after: "RunState | None" = None
    ) -> None:
        """With `after`, it has no span of its own and only records what outlives that run."""
        self.settings = settings
        self.name = short(settings.name) or "agent"
        capture = settings.capture_content
        self.captures_content = (
            content.enabled_by_environment() if capture is None else bool(capture)
        )
        self.span_attributes = spans.agent_attributes(self.name, short(settings.conversation_id))
        self.tool_attributes = {
            names.OPERATION: "execute_tool",
            names.TOOL_TYPE: "function",
            **self.span_attributes,
        }
        # Re-entrant, because the garbage collector can end a dropped stream's round at any point.
        self.lock = threading.RLock()
        frame = current_frame()
        outer = frame.run if frame and frame.run.over_since is None and not after else None
        self.loop: Loop = Loop(self, outer.loop if outer else None)
        self.totals = Totals()
        self.round_count = 0
        self.tool_refusals = 0
        self.closed = False
        """Its span has ended. Work that outlives it is still traced, but no longer guarded."""
        self.queued_rounds: dict[str, Round] = {}
        """Rounds that go on in the provider's background, by the id of their reply."""
        self.public: Any = None

        self._content_log = (
            content.ConversationLog(full=capture == "full") if self.captures_content else None
        )
        self._outermost = outer is None
        self.inherited: bool = False
        """The run belongs to the process that this one was forked from."""
        self.over_since: int | None = None
        """When its settings stopped applying to new work."""
        self._late_work: RunState | None = None
        self._ended_at: int | None = None
        self._cancelled = False
        self._error_type: str | None = None

        self._backend: Backend | None = None
        self._started_at = time.time_ns()
        _runs.add(self)
        if after:
            self.closed, self._ended_at, self.over_since = True, after.over_since, after.over_since
            self.context, self.public, self.round_count = parent, after.public, after.round_count
            self._backend, self._late_work = after._backend, self
            return
        attributes = {names.OPERATION: "invoke_agent", **self.span_attributes}
        name = f"invoke_agent {self.name}"
        self._span = spans.start_span(
            self.backend.tracer, name, parent, attributes, self._started_at
        )
        self.context = trace.set_span_in_context(self._span, parent)

    def for_new_work(self) -> "RunState":
        """What records a call that starts now.

        A task, thread or forked process that outlives the run may be doing somebody else's work.
        Its calls stay in the trace, but get none of the run's settings.
        """
        if self.over_since is None:
            return self
        with self.lock:
            if self._late_work is None:
                settings = Settings(self.name, capture_content=False)
                self._late_work = RunState(settings, self.context, after=self)
            return self._late_work

    @property
    def ending(self) -> bool:
        return self._ended_at is not None

    def parent_context(self) -> otel.Context:
        """The caller's own current span if it has one, so that its structure shows."""
        context = otel.get_current()
        if context is self.context or trace.get_current_span(context).get_span_context().is_valid:
            return context
        return self.context

    @property
    def open_rounds(self) -> list[Round]:
        return list(self.loop.unfinished)

    def open_round(self, request: Request, placement: Placement) -> Round:
        with self.lock:
            round_ = Round(self, self.round_count, request, self.parent_context())
            self.round_count += 1
            self.loop.unfinished[round_] = placement
            if self.loop.steering.events:
                with contained("recording guard events"):
                    round_.report(self.loop.steering.take_events())
            if self._content_log and round_.span.is_recording():
                with contained("capturing a request"):
                    _capture_request(self._content_log, round_, placement.format)
        if self.settings.on_round_started:
            self._notify(self.settings.on_round_started, round_, self._info(round_))
        return round_

    def shown_tool_names(self, round_: Round) -> list[str]:
        with self.lock:
            return self.loop.shown_names(round_)

    def round_ended(self, round_: Round) -> None:
        with self.lock:
            self.totals.add(round_)
            try:
                self.loop.round_ended(round_)
            except Exception as fault:
                report_fault("reading tool calls", fault)
            if self._ended_at is not None and not self.closed:
                self._ended_at = max(self._ended_at, round_.active_at)
                if round_.outcome == "error" and round_.error_type and not self._error_type:
                    self._fail(round_.error_type, round_.error)
        if self.settings.on_round_ended:
            self._notify(self.settings.on_round_ended, round_, self._final_info(round_))
        if self._late_work is self:
            router.outermost_run_ended()
        elif self._ended_at is not None:
            self._close_if_done()

    def _info(self, round_: Round) -> RoundInfo:
        request = round_.request
        return RoundInfo(self.name, round_.index, request.endpoint.provider, request.model)

    def _final_info(self, round_: Round) -> RoundInfo:
        return replace(
            self._info(round_),
            outcome=round_.outcome,
            response_model=round_.reply.model,
            usage=round_.reply.usage,
            cost=round_.cost,
            seconds=round_.seconds,
            tool_calls=round_.reply.tool_names(),
            refusal_reason=round_.reply.refusal,
            error=round_.error,
        )

    def _notify(self, listener: Listener, round_: Round, info: RoundInfo) -> None:
        # A provider call that the listener makes is not a round, or it would call itself.
        with Scope(Frame(self, in_round=True), round_.context), contained("calling a listener"):
            listener(info)

    def end(self, error: BaseException | None) -> None:
        """The agent function has returned or raised. Open streams keep the span open."""
        if isinstance(error, GeneratorExit):
            after_drop(lambda: self._end(error))
        else:
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        with self.lock:
            if self._ended_at is not None or self.inherited:  # then it is the parent's to end
                return
            self._ended_at = self.over_since = time.time_ns()
            if error is not None and is_interruption(error):
                self._cancelled = True
            elif error is not None:
                self._fail(error_type(error), error)
            open_rounds, queued = list(self.loop.unfinished), list(self.queued_rounds.values())
        for round_ in open_rounds:
            # After a failure nobody will read a stream, and a finished one has no more to give.
            if round_.idle and (error is not None or round_ in queued or round_.peek().complete):
                round_.abandon()
        self._close_if_done()

    def _fail(self, kind: str, error: BaseException | None) -> None:
        self._error_type = kind
        with contained("recording a run"):
            spans.mark_failed(self._span, kind, error, with_content=self.captures_content)

    def forked(self) -> None:
        """In a child process, which cannot tell when the run ends or whose work it is given."""
        self.lock = threading.RLock()
        self._backend, self._late_work, self.inherited = None, None, True
        self.over_since = self.over_since or time.time_ns()

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            self._backend = router.current()
        return self._backend

    def abort(self) -> None:
        """The process is leaving: end whatever is still open."""
        self.end(GeneratorExit())
        for round_ in list(self.loop.unfinished):
            round_.abandon()

    def _close_if_done(self) -> None:
        with self.lock:
            if self.closed or self.loop.unfinished or self._ended_at is None:
                return
            self.closed = True
            with contained("recording a run"):
                self.loop.ledger.settle_rest(self._ended_at)
                self.loop.steering.close()
                self._record(self._ended_at)
            self.queued_rounds.clear()
            self._content_log = None
        spans.end_span(self._span, self._ended_at)
        if self._outermost:
            with contained("flushing"):
                router.outermost_run_ended()

    def _outcome(self) -> RunOutcome:
        if self._error_type and not self.loop.steering.limit_exceeded:
            return "error"
        if self._cancelled:
            return "cancelled"
        return "round_limit" if self.loop.steering.limit_reached else "completed"

    def _record(self, ended_at: int) -> None:
        instruments, outcome = self.backend.instruments, self._outcome()
        spans.report_guard_events(
            self._span, instruments, self.name, self.loop.steering.take_events()
        )
        instruments.run_ended(
            self.name,
            outcome=outcome,
            error_type=self._error_type,
            seconds=max(ended_at - self._started_at, 0) / 1e9,
            rounds=self.round_count,
            tool_calls=self.loop.ledger.total,
            context=self.context,
        )
        self._span.set_attributes(
            {
                names.RUN_OUTCOME: outcome,
                names.RUN_ROUNDS: self.round_count,
                **self.totals.attributes(),
                names.RUN_TOOL_REFUSALS: self.tool_refusals,
                names.RUN_REPEAT_NOTICES: self.loop.steering.notice_count,
            }
        )


def _capture_request(log: content.ConversationLog, round_: Round, format_: Format) -> None:
    request = round_.request
    attributes = log.request_attributes(
        request.messages,
        format_.message,
        format_.instructions(request.instructions),
        format_.definitions(request.tools),
    )
    round_.span.set_attributes(attributes)


def unfinished_runs() -> list[RunState]:
    return [run for run in list(_runs) if not run.closed or run.loop.unfinished]


def _abort_open_runs() -> None:
    for run in unfinished_runs():
        if not run.inherited:
            run.abort()


def _leave_open_runs_to_the_parent() -> None:
    for run in list(_runs):
        run.forked()


router.before_exit.append(_abort_open_runs)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_open_runs_to_the_parent)
