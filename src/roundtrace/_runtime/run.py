"""The state of a live run: its lock, its place among nested runs, its open rounds, its totals."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

from opentelemetry import context as otel
from opentelemetry import trace

from roundtrace._base.options import Options
from roundtrace._export.router import router
from roundtrace._loop.conversations import Placement
from roundtrace._loop.loop import Loop
from roundtrace._loop.purse import Purse
from roundtrace._telemetry.backend import RunTelemetry, run_telemetry
from roundtrace._telemetry.conversation_log import ConversationLog
from roundtrace._telemetry.copying import Redact

from .round import Round
from .run_span import RunSpan
from .tool_span import ToolSpan
from .totals import Sums, Totals

live_runs: WeakSet["RunState"] = WeakSet()


class RunState:
    """One call of an agent. Whoever changes it, or asks its loop, holds its lock.

    A run *returns* when the agent's function does. It *closes* when its last round has ended too,
    which is later if the function returned an unread stream.
    """

    def __init__(
        self,
        options: Options,
        parent: "RunState | None" = None,
        redact: Redact | None = None,
        after: "RunState | None" = None,
    ) -> None:
        """With `after`, it has no span, and only records the work that outlives that run."""
        backend = after.telemetry.backend if after and not after.is_inherited else router.current()
        self.options = options
        self.telemetry: RunTelemetry = run_telemetry(options, backend, redact)
        # Re-entrant, because the garbage collector can end a dropped stream's round at any point.
        # Nested runs share it, as they share their totals and budgets.
        self.lock: threading.RLock = parent.lock if parent else threading.RLock()
        self.enclosing: list[RunState] = []
        """The runs around this one that were open when it started, the nearest first."""
        self.nested: dict[RunState, None] = {}
        """The open runs inside this one, at any depth."""
        self.purse: Purse | None = None
        self.open_rounds: dict[Round, Placement] = {}
        self.queued_rounds: dict[str, Round] = {}
        """Rounds that go on in the provider's background, by the id of their reply."""
        self.totals = Totals()
        self.content_log: ConversationLog | None = None
        if capture := self.telemetry.capture:
            is_full = options.get("capture_content") == "full"
            self.content_log = ConversationLog(capture, full=is_full)
        self.public: Any = None
        """The `Run` that users see."""
        self.returned_at: int | None = None
        """From then on, new work gets none of the run's settings."""
        self.last_round_ended_at = 0
        self.is_inherited: bool = False
        """The run belongs to the process that this one was forked from."""
        self.span: RunSpan | None = None
        """None once the run has closed."""
        self._late_work: RunState | None = None
        with self.lock:
            self._nest_in(parent)
        self.loop = Loop(options, self.purse, with_content=self.telemetry.shows_any_name)
        if after is None:
            self.span = RunSpan(
                self.telemetry, parent.parent_context() if parent else otel.get_current()
            )
            self.context: otel.Context = self.span.context
        else:
            self.context, self.public = after.context, after.public
            self.returned_at, self.totals.rounds = after.returned_at, after.totals.rounds
            self._late_work = self
            self.loop.close(0)
        live_runs.add(self)

    def _nest_in(self, parent: "RunState | None") -> None:
        if parent is not None:
            self.enclosing = [run for run in (parent, *parent.enclosing) if run.span]
            for run in self.enclosing:
                run.nested[self] = None
        budget, outer = self.options.get("budget"), parent.purse if parent else None
        if budget or outer:
            self.purse = Purse(budget, outer, time.time_ns())

    def for_new_work(self) -> "RunState":
        """The run that records a call which starts now.

        A task, thread or forked process that outlives the run may be doing somebody else's work.
        Its calls stay in the trace, but get none of the run's settings.
        """
        if self.returned_at is None:
            return self
        with self.lock:
            if self._late_work is None:
                options = Options(name=self.telemetry.agent, capture_content=False)
                self._late_work = RunState(options, after=self)
            return self._late_work

    def parent_context(self) -> otel.Context:
        """The caller's own current span if it has one, so that its structure shows."""
        context = otel.get_current()
        if context is self.context or trace.get_current_span(context).get_span_context().is_valid:
            return context
        return self.context

    def ask[Value](self, question: Callable[[Loop, int], Value]) -> Value:
        """Call `question` with the up-to-date loop and the time. Record what the loop infers."""
        try:
            with self.lock:
                if self.open_rounds:
                    self._read_open_streams()
                return question(self.loop, time.time_ns())
        finally:
            self.record_inferred_calls()

    def _read_open_streams(self) -> None:
        """A loop may run a tool, or send its next request, before its stream has ended."""
        for round_, placement in list(self.open_rounds.items()):
            if round_.first_output_at is not None and not round_.ended and round_.index >= 0:
                asked_at = round_.finished_at or round_.active_at
                self.loop.after_reply(placement, round_.peek(), round_.index, asked_at)

    def record_inferred_calls(self) -> None:
        with self.lock:
            inferred = self.loop.take_inferred_calls()
        for call, arguments, outcome, result, at, objection in inferred:
            span = ToolSpan(self.telemetry, call, arguments, self.context, objection, outcome)
            span.end(outcome, result, None, at)

    def read[Value](self, reader: Callable[[Totals, list[Round]], Value]) -> Value:
        """Call `reader` with the totals, and with the rounds that these do not hold yet."""
        with self.lock:
            return reader(self.totals, [r for r in self.open_rounds if not r.ended])

    def add_up[Value](
        self, adder: Callable[[Sequence[Sums], list[Round]], Value], *, with_nested: bool
    ) -> Value:
        """Call `adder` with the sums of the ended calls, and with the calls that are still open."""
        with self.lock:
            runs, totals = [self, *self.nested] if with_nested else [self], self.totals
            open_rounds = [r for run in runs for r in list(run.open_rounds) if not r.ended]
            return adder((totals.own, totals.nested) if with_nested else (totals.own,), open_rounds)


def _leave_the_runs_to_the_parent() -> None:
    """A forked child cannot tell when a run returns, nor whose work it is given."""
    for run in list(live_runs):
        run.lock, run.is_inherited = threading.RLock(), True
        run.span = run._late_work = run.purse = None
        run.enclosing, run.nested = [], {}
        run.returned_at = run.returned_at or time.time_ns()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_runs_to_the_parent)
