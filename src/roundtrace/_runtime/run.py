"""The one owner of a run's lock, its enclosing runs, its open rounds and its totals."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakSet

from opentelemetry import context as otel
from opentelemetry import trace

from roundtrace._base.errors import LimitExceeded, error_type, is_interruption
from roundtrace._base.options import Options
from roundtrace._base.records import RefusalReason, Reply, ToolOutcome
from roundtrace._base.safety import after_drop, contained, report_fault, warn_once
from roundtrace._export.router import router
from roundtrace._formats.base import Result
from roundtrace._guards.declines import declines
from roundtrace._loop.conversations import Placement
from roundtrace._loop.loop import Loop, ToolUse
from roundtrace._loop.purse import Purse
from roundtrace._loop.refusals import Refusal
from roundtrace._pricing.costs import price_of
from roundtrace._telemetry.backend import Backend, RunTelemetry, run_telemetry
from roundtrace._telemetry.conversation_log import ConversationLog
from roundtrace._telemetry.metrics import RoundFigures
from roundtrace._telemetry.spans import end_span

from .round import Round
from .run_span import RunSpan
from .tool_span import ToolSpan
from .totals import Sums, Totals

CallListener = Callable[[Callable[[Any], object], Any, "RunState", otel.Context], object]

_NO_USAGE = (
    "roundtrace got no usage for a stream, so its tokens and cost are unknown. If the server takes "
    "`stream_options`, pass stream_usage=True to the run; stream_usage=False hides this line."
)
_Value = TypeVar("_Value")
_runs: WeakSet["RunState"] = WeakSet()


class RunState:
    """One call of an agent. Its methods take the lock, ask the loop, and record the answer.

    A run *returns* when the agent's function does. It *closes* when its last round has ended too,
    which is later if the function returned an unread stream.
    """

    def __init__(
        self,
        options: Options,
        parent: "RunState | None",
        call_listener: CallListener,
        after: "RunState | None" = None,
    ) -> None:
        """With `after`, it has no span, and only records the work that outlives that run."""
        backend = after.telemetry.backend if after and not after._is_inherited else router.current()
        self.options = options
        self.telemetry: RunTelemetry = run_telemetry(
            options, backend, self._redacted if "redact" in options else None
        )
        self.queued_rounds: dict[str, Round] = {}
        """Rounds that go on in the provider's background, by the id of their reply."""
        self.public: Any = None
        """The `Run` that users see."""
        self.returned_at: int | None = None
        """From then on, new work gets none of the run's settings."""
        # Re-entrant, because the garbage collector can end a dropped stream's round at any point.
        # Nested runs share it, as they share their totals and budgets.
        self._lock: threading.RLock = parent._lock if parent else threading.RLock()
        self._call_listener = call_listener
        self._enclosing: list[RunState] = []
        """The runs around this one that were open when it started, the nearest first."""
        self._nested: dict[RunState, None] = {}
        """The open runs inside this one, at any depth."""
        self._purse: Purse | None = None
        self._open_rounds: dict[Round, Placement] = {}
        self._totals = Totals()
        self._content_log: ConversationLog | None = None
        if capture := self.telemetry.capture:
            is_full = options.get("capture_content") == "full"
            self._content_log = ConversationLog(capture, full=is_full)
        self._late_work: RunState | None = None
        self._is_inherited: bool = False
        """The run belongs to the process that this one was forked from."""
        self._span: RunSpan | None = None
        """None once the run has closed."""
        self._last_round_ended_at = 0
        with self._lock:
            self._nest_in(parent)
        self._loop = Loop(options, self._purse, with_content=self.telemetry.shows_any_name)
        if after is None:
            self._span = RunSpan(
                self.telemetry, parent._parent_context() if parent else otel.get_current()
            )
            self.context: otel.Context = self._span.context
        else:
            self.context, self.public = after.context, after.public
            self.returned_at, self._totals.rounds = after.returned_at, after._totals.rounds
            self._late_work = self
            self._loop.close(0)
        _runs.add(self)

    def _nest_in(self, parent: "RunState | None") -> None:
        if parent is not None:
            self._enclosing = [run for run in (parent, *parent._enclosing) if run._span]
            for run in self._enclosing:
                run._nested[self] = None
        budget, outer = self.options.get("budget"), parent._purse if parent else None
        if budget or outer:
            self._purse = Purse(budget, outer, time.time_ns())

    def for_new_work(self) -> "RunState":
        """The run that records a call which starts now.

        A task, thread or forked process that outlives the run may be doing somebody else's work.
        Its calls stay in the trace, but get none of the run's settings.
        """
        if self.returned_at is None:
            return self
        with self._lock:
            if self._late_work is None:
                options = Options(name=self.telemetry.agent, capture_content=False)
                self._late_work = RunState(options, None, self._call_listener, after=self)
            return self._late_work

    def ask(self, question: Callable[[Loop, int], _Value]) -> _Value:
        """Call `question` with the up-to-date loop and the time. Record what the loop infers."""
        try:
            with self._lock:
                if self._open_rounds:
                    self._read_open_streams()
                return question(self._loop, time.time_ns())
        finally:
            self._record_inferred_calls()

    def _read_open_streams(self) -> None:
        """A loop may run a tool, or send its next request, before its stream has ended."""
        for round_, placement in list(self._open_rounds.items()):
            if round_.first_output_at is not None and not round_.ended and round_.index >= 0:
                asked_at = round_.finished_at or round_.active_at
                self._loop.after_reply(placement, round_.peek(), round_.index, asked_at)

    def read(self, reader: Callable[[Totals, list[Round]], _Value]) -> _Value:
        """Call `reader` with the totals, and with the rounds that these do not hold yet."""
        with self._lock:
            return reader(self._totals, [r for r in self._open_rounds if not r.ended])

    def add_up(
        self, adder: Callable[[Sequence[Sums], list[Round]], _Value], *, with_nested: bool
    ) -> _Value:
        """Call `adder` with the sums of the ended calls, and with the calls that are still open."""
        with self._lock:
            runs, totals = [self, *self._nested] if with_nested else [self], self._totals
            open_rounds = [r for run in runs for r in list(run._open_rounds) if not r.ended]
            return adder((totals.own, totals.nested) if with_nested else (totals.own,), open_rounds)

    def steer(self, placement: Placement, results: Sequence[Result] = ()) -> dict[str, Any]:
        """The guards' changes to a request's body. Only `LimitExceeded` gets out."""
        changes: dict[str, Any] = {}
        key = placement.format.messages_key
        try:
            if self._purse and self._purse.counts_cost:
                placement.price = price_of(placement.request, Reply())
            changes = self.ask(lambda loop, now: loop.before_request(placement, now, results))
            # A nested run may reuse an outer run's messages, so it must repeat that run's text too.
            for run in () if placement.is_manual else (self, *self._enclosing):
                if run._loop.has_guards:
                    with self._lock:
                        messages = changes.get(key, placement.request.messages)
                        if edited := run._loop.with_sent_text(placement, messages):
                            changes[key] = edited
            if placement.closing_text:
                messages = changes.get(key, placement.request.messages)
                changes[key] = self._loop.with_closing_text(placement, messages)
        except LimitExceeded:
            with self._lock:
                self._loop.withdraw(placement)
            raise
        except Exception as error:
            report_fault("applying the guards", error)
            return {}  # Half of the changes could make the request invalid.
        return changes

    def open_round(self, placement: Placement, changes: Mapping[str, Any]) -> Round:
        request, format_ = placement.request, placement.format
        with self._lock:
            parent = self._parent_context()
            index = self._totals.rounds if request.is_round else -1
            round_ = Round(self.telemetry, index, request, parent, self.context)
            self._open_rounds[round_] = placement
            if not request.is_round:
                return round_
            round_.keeps_text |= self._purse is not None and self._purse.counts_tokens
            self._totals.rounds += 1
            if events := self._loop.take_events():
                round_.report(events)
            if self._content_log and round_.capture:
                messages = changes.get(format_.messages_key, request.messages)
                round_.capture_request(self._content_log, format_, messages)
                if unasked := [span for span in self._spans_with_content() if not span.question]:
                    question = round_.capture_question(format_)
                    for span in unasked:
                        span.question = question
        if listener := self.options.get("on_round_started"):
            self._call_listener(listener, round_.info(), self, round_.context)
        return round_

    def _redacted(self, text: str) -> str:
        redact: Any = self.options["redact"]
        redacted = self._call_listener(redact, text, self, self.context)
        return str.__str__(redacted) if isinstance(redacted, str) else "[left out: redact failed]"

    def _spans_with_content(self) -> list[RunSpan]:
        """The spans that may show this run's content: its own, and those with the same settings."""
        redact = self.options.get("redact")
        return [
            run._span
            for run in (self, *self._enclosing)
            if run._span and run.telemetry.capture and run.options.get("redact") in (None, redact)
        ]

    def _parent_context(self) -> otel.Context:
        """The caller's own current span if it has one, so that its structure shows."""
        context = otel.get_current()
        if context is self.context or trace.get_current_span(context).get_span_context().is_valid:
            return context
        return self.context

    def end_round(
        self,
        round_: Round,
        error: BaseException | None = None,
        refusal: RefusalReason | None = None,
    ) -> None:
        """The call returned or raised `error`, or its stream ran out. Only the first end counts."""
        if not round_.ended:
            round_.active_at = time.time_ns()
            interrupted = error is not None and is_interruption(error)
            self._end_round(round_, None if interrupted else error, refusal, abandoned=interrupted)

    def abandon(self, round_: Round) -> None:
        """The caller closed or dropped the reply. The round ends at its last activity."""
        if not round_.ended:
            after_drop(lambda: self._end_round(round_, None, None, abandoned=True))

    def _end_round(
        self,
        round_: Round,
        error: BaseException | None,
        refusal: RefusalReason | None,
        *,
        abandoned: bool,
    ) -> None:
        reply, figures = round_.conclude(error, refusal, abandoned=abandoned)
        if figures.outcome == "answer" and reply.opening:
            figures.declined_in_text = self._declines(reply.opening, round_)
        with self._lock:
            if round_.ended:
                return
            round_.ended, round_.fold, round_.read = True, None, lambda: reply
            self._count_round(round_, reply, figures, error)
        try:
            end_span(round_.span, round_.active_at)
            if round_.index >= 0 and (listener := self.options.get("on_round_ended")):
                info = round_.final_info(reply, figures, error)
                self._call_listener(listener, info, self, round_.context)
        finally:
            with self._lock:
                del self._open_rounds[round_]
            if self.returned_at:
                self._close_if_done()

    def _declines(self, opening: str, round_: Round) -> bool:
        check = self.options.get("declined", True)
        if not callable(check):
            return bool(check) and declines(opening)
        return bool(
            self._call_listener(lambda text: bool(check(text)), opening, self, round_.context)
        )

    def _count_round(
        self, round_: Round, reply: Reply, figures: RoundFigures, error: BaseException | None
    ) -> None:
        placement = self._open_rounds[round_]
        with contained("counting a round"):
            figures.by_tool = self._loop.after_round(
                placement, reply, figures.cost, round_.price, round_.active_at
            )
        self._totals.add(round_.index, figures)
        lacks_usage = round_.first_output_at and reply.complete and not reply.usage.known
        if lacks_usage and "stream_usage" not in self.options:
            warn_once(_NO_USAGE)
        for run in self._enclosing:
            run._totals.nested.add(figures)
        for run in self, *self._enclosing:
            run._last_round_ended_at = max(run._last_round_ended_at, round_.active_at)
        with contained("recording a round"):
            if placement.is_manual:
                self._loop.manual.end_round(placement, reply)
                round_.report(self._loop.take_events())
            output = round_.record(reply, figures, self._loop.shown_names(placement, reply), error)
            if output and self._loop.answer_tools.issuperset(reply.tool_names()):
                for span in self._spans_with_content():
                    span.answer = output
        with contained("reading tool calls"):
            if reply.complete and not reply.error_code and round_.index >= 0:
                self._loop.after_reply(placement, reply, round_.index, round_.active_at)
                self._record_inferred_calls()
        # The failure of a stream that the agent returned is the run's failure too.
        if figures.outcome == "error" and self.returned_at and self._span:
            self._span.fail(figures.error_type, error)

    def start_tool(self, use: ToolUse) -> tuple[ToolSpan | None, Refusal | None]:
        """A tool's span, and the refusal to give in place of running the tool."""
        admission = self.ask(lambda loop, now: loop.admit_tool(use, now))
        if admission is None:
            return None, None
        call, objection, refusal = admission
        parent = self._parent_context()
        span = ToolSpan(self.telemetry, call, call.arguments, parent, objection)
        if refusal is not None:
            self.end_tool(span, "refused")
        return span, refusal

    def end_tool(
        self,
        span: ToolSpan,
        outcome: ToolOutcome,
        result: Any = None,
        error: BaseException | None = None,
    ) -> None:
        with contained("counting a tool's outcome"), self._lock:
            self._loop.tool_finished(span.call, outcome, result, error)
        span.end(outcome, result, error, time.time_ns())

    def _record_inferred_calls(self) -> None:
        with self._lock:
            inferred = self._loop.take_inferred_calls()
        for call, arguments, outcome, result, at, objection in inferred:
            span = ToolSpan(self.telemetry, call, arguments, self.context, objection, outcome)
            span.end(outcome, result, None, at)

    def end(self, error: BaseException | None) -> None:
        """The agent's function has returned or raised."""
        if isinstance(error, GeneratorExit):
            after_drop(lambda: self._end(error))
        else:
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        with self._lock:
            if self.returned_at is not None or self._span is None:
                return
            self.returned_at = time.time_ns()
            if error is not None and is_interruption(error):
                self._span.cancelled = True
            elif error is not None:
                self._span.fail(error_type(error), error)
            returned = [run for run in (self, *self._nested) if run.returned_at]
            open_rounds = [(run, round_) for run in returned for round_ in list(run._open_rounds)]
            queued = list(self.queued_rounds.values())
        for run, round_ in open_rounds:
            # After a failure nobody will read a stream, and a finished one has no more to give.
            if round_.idle and (error is not None or round_ in queued or round_.peek().complete):
                run.abandon(round_)
        self._close_if_done()

    def _close_if_done(self) -> None:
        with self._lock:
            if self.returned_at is None or self._open_rounds:
                return
            # A nested run that has returned waits only for a stream, which belongs in our totals.
            if any(run.returned_at for run in list(self._nested)):
                return
            ended_at = max(self.returned_at, self._last_round_ended_at)
            span, self._span, self._content_log = self._span, None, None
            enclosing, self._enclosing = self._enclosing, []
            for run in enclosing:
                run._nested.pop(self, None)
            self.queued_rounds.clear()
            if span is not None:
                with contained("recording a run"):
                    summary = self._loop.close(ended_at)
                    self._record_inferred_calls()
                    events, is_open = self._loop.take_events(), bool(self._nested)
                    span.record(summary, self._totals, events, ended_at, has_open_runs=is_open)
        if span is not None:
            span.end(ended_at)
        for run in enclosing:
            if run.returned_at and run._span:
                run._close_if_done()
        if not enclosing:
            with contained("flushing"):
                router.outermost_run_ended()


def waits_for_a_stream(backend: Backend) -> bool:
    """Whether a run on this backend has returned, and is kept open by an unread stream."""
    runs = (run for run in list(_runs) if run.telemetry.backend is backend)
    return any(run.returned_at and run._open_rounds for run in runs)


def _end_open_runs() -> None:
    """The process is ending, so its open runs and rounds end as cancelled."""
    for run in list(_runs):
        if not run._is_inherited:
            run.end(GeneratorExit())
            for round_ in list(run._open_rounds):
                run.abandon(round_)


def _leave_the_runs_to_the_parent() -> None:
    """A forked child cannot tell when a run returns, nor whose work it is given."""
    for run in list(_runs):
        run._lock, run._is_inherited = threading.RLock(), True
        run._span = run._late_work = run._purse = None
        run._enclosing, run._nested = [], {}
        run.returned_at = run.returned_at or time.time_ns()


router.before_exit.append(_end_open_runs)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_runs_to_the_parent)
