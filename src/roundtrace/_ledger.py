"""A run's tool calls: which were asked for, which are answered, and their spans."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context

from ._guards.repeats import RepeatTracker, identity, parse_arguments
from ._recorder import start_span
from ._records import GuardEvent, ToolCall, ToolOutcome, ToolResult
from ._safety import contained
from ._telemetry import content, names, spans
from ._telemetry.metrics import NO_EXEMPLAR

if TYPE_CHECKING:
    from ._state import RunState

# How many messages without a wanted result end the search, besides one for each open call.
_PATIENCE = 8
_MAX_PATIENCE = 128
_UNANSWERED = ToolResult()


@dataclass(slots=True, eq=False)
class Call:
    name: str
    label: str
    id: str | None
    arguments: Any
    key: bytes | None
    """Its identity for the repeat guard; None if it never counts."""
    asked_at: int
    round_index: int = -1
    repeat_count: int | None = None
    past_limit: bool = False
    results_only: bool = False
    claimed: bool = False
    """A decorated tool ran it, so it has an exact span and needs no inferred one."""


class Answers(NamedTuple):
    """The calls that a request answers, and where the last of its results is."""

    calls: list[Call]
    last_index: int


class ToolSpan:
    """The span and the metrics of one tool call, decorated or inferred."""

    def __init__(self, run: "RunState", call: Call, parent: Context, *, inferred: bool) -> None:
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
            attributes[names.TOOL_CALL_ID] = call.id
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


class Ledger:
    """Used under the run's lock."""

    def __init__(self, run: "RunState", repeats: RepeatTracker) -> None:
        self.total = 0
        self._run = run
        self._repeats = repeats
        self._open: dict[Call, None] = {}
        self._open_by_id: dict[str, Call] = {}
        self._unclaimed: dict[str, dict[Call, None]] = {}

    def new_call(self, asked: ToolCall, label: str, asked_at: int) -> Call:
        arguments = parse_arguments(asked.arguments)
        key = self._repeats.identify(asked.name, arguments)
        self.total += 1
        return Call(asked.name, label, asked.id, arguments, key, asked_at)

    def expect_result(self, call: Call) -> None:
        self._open[call] = None
        self._unclaimed.setdefault(call.name, {})[call] = None
        if call.id:
            self._open_by_id[call.id] = call

    def claim(self, name: str, arguments: Mapping[str, Any]) -> Call | None:
        """The model's call that a decorated tool is now running, if there is one."""
        waiting = self._unclaimed.get(name)
        if not waiting:
            return None
        call = next((call for call in waiting if _equal(call.arguments, arguments)), None)
        if call is None:
            # The loop or a framework converted the arguments: take the closest, latest call.
            call = max(waiting, key=lambda c: (_agreement(c.arguments, arguments), c.round_index))
        del waiting[call]
        call.claimed = True
        return call

    def find_answers(
        self, messages: Sequence[Any], results_in: Callable[[Any], Sequence[ToolResult]]
    ) -> Answers | None:
        """Settle the calls that a request answers. Only its newest messages are read."""
        if not self._open:
            return None
        found: list[ToolResult] = []
        last_index = -1
        patience = full_patience = min(_PATIENCE + len(self._open), _MAX_PATIENCE)
        for index in range(len(messages) - 1, -1, -1):
            results = results_in(messages[index])
            if results and last_index < 0:
                last_index = index
            wanted = [result for result in results if self._match(result)]
            found += reversed(wanted)
            patience = full_patience if wanted else patience - 1
            if len(found) >= len(self._open) or not patience:
                break
        calls = self.settle(found[::-1])
        return Answers(calls, last_index) if calls else None

    def settle(self, results: Sequence[ToolResult]) -> list[Call]:
        now, calls = time.time_ns(), []
        for result in results:
            if call := self._match(result):
                self._close(call, result, now)
                calls.append(call)
        return calls

    def settle_rounds(self, indexes: set[int]) -> None:
        """End these rounds' calls, whose results have gone to the model out of our sight."""
        now = time.time_ns()
        for call in [call for call in self._open if call.round_index in indexes]:
            self._close(call, ToolResult(), now)

    def settle_rest(self, at: int) -> None:
        """End the calls that were never answered."""
        for call in list(self._open):
            self._close(call, _UNANSWERED, at)

    def _match(self, result: ToolResult) -> Call | None:
        if result.id and result.id in self._open_by_id:
            return self._open_by_id[result.id]
        # Without an id on one side, the name and the order decide.
        if result.id is None or len(self._open_by_id) < len(self._open):
            for call in self._open:
                if not (call.id and result.id) and result.name in (None, call.name):
                    return call
                if result.id and call.id == result.id:  # a server that reuses ids
                    return call
        return None

    def _close(self, call: Call, result: ToolResult, at: int) -> None:
        del self._open[call]
        if call.id and self._open_by_id.get(call.id) is call:
            del self._open_by_id[call.id]
        if call.claimed:
            return
        del self._unclaimed[call.name][call]
        span = ToolSpan(self._run, call, self._run.context, inferred=True)
        # A call that is never answered may not be a tool at all, but a structured final answer.
        if call.past_limit and result is not _UNANSWERED:
            span.report_refusal("round_limit", applied=False)
        elif call.key and self._repeats.should_refuse(call.key):
            span.report_refusal("repeated_failure", applied=False)
        if result.failed is None:
            span.end("unknown", result=result.output, at=at)
            return
        if call.key:
            self._repeats.record(call.key, failed=result.failed)
        span.end("error" if result.failed else "ok", result=result.output, at=at)


def _equal(asked: Any, given: Any) -> bool:
    try:
        return bool(asked == given)
    except Exception:  # an array's comparison, for one, has no truth value
        return False


def _agreement(asked: Any, given: Mapping[str, Any]) -> int:
    if not isinstance(asked, Mapping):
        return int(any(_equal(asked, value) for value in given.values()))
    whole = identity("", asked)
    score = 0
    for name, value in given.items():
        digest = identity("", value)
        if digest is None:
            continue
        if digest == whole:  # the tool takes all its arguments as one object
            score += len(asked)
        elif name in asked:
            score += (
                1 if digest == identity("", asked[name]) or str(asked[name]) == str(value) else -1
            )
    return score
