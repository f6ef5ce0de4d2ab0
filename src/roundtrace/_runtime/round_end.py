"""A reply has come, failed or been left: its round ends, exactly once."""

import time

from roundtrace._base.errors import is_interruption
from roundtrace._base.records import RefusalReason, Reply
from roundtrace._base.safety import after_drop, contained, warn_once
from roundtrace._guards.declines import declines
from roundtrace._telemetry.metrics import RoundFigures
from roundtrace._telemetry.spans import end_span

from .context import call_listener
from .round import Round
from .round_start import spans_with_content
from .run import RunState
from .run_close import close_if_done

_NO_USAGE = (
    "roundtrace got no usage for a stream, so its tokens and cost are unknown. If the server takes "
    "`stream_options`, pass stream_usage=True to the run; stream_usage=False hides this line."
)


def end_round(
    run: RunState,
    round_: Round,
    error: BaseException | None = None,
    refusal: RefusalReason | None = None,
) -> None:
    """The call returned or raised `error`, or its stream ran out. Only the first end counts."""
    if not round_.ended:
        round_.active_at = time.time_ns()
        interrupted = error is not None and is_interruption(error)
        _end(run, round_, None if interrupted else error, refusal, abandoned=interrupted)


def abandon_round(run: RunState, round_: Round) -> None:
    """The caller closed or dropped the reply. The round ends at its last activity."""
    if not round_.ended:
        after_drop(lambda: _end(run, round_, None, None, abandoned=True))


def _end(
    run: RunState,
    round_: Round,
    error: BaseException | None,
    refusal: RefusalReason | None,
    *,
    abandoned: bool,
) -> None:
    reply, figures = round_.conclude(error, refusal, abandoned=abandoned)
    if figures.outcome == "answer" and reply.opening:
        figures.declined_in_text = _declines(run, round_, reply.opening)
    with run.lock:
        if round_.ended:
            return
        round_.ended, round_.fold, round_.read = True, None, lambda: reply
        _count(run, round_, reply, figures, error)
    try:
        end_span(round_.span, round_.active_at)
        if round_.index >= 0 and (listener := run.options.get("on_round_ended")):
            call_listener(listener, round_.final_info(reply, figures, error), run, round_.context)
    finally:
        with run.lock:
            del run.open_rounds[round_]
        if run.returned_at:
            close_if_done(run)


def _declines(run: RunState, round_: Round, opening: str) -> bool:
    check = run.options.get("declined", True)
    if not callable(check):
        return bool(check) and declines(opening)
    return bool(call_listener(lambda text: bool(check(text)), opening, run, round_.context))


def _count(
    run: RunState, round_: Round, reply: Reply, figures: RoundFigures, error: BaseException | None
) -> None:
    loop, placement, at = run.loop, run.open_rounds[round_], round_.active_at
    with contained("counting a round"):
        figures.by_tool = loop.after_round(placement, reply, figures.cost, round_.price, at)
    run.totals.add(round_.index, figures)
    run.last_round_ended_at = max(run.last_round_ended_at, at)
    for outer in run.enclosing:
        outer.totals.nested.add(figures)
        outer.last_round_ended_at = max(outer.last_round_ended_at, at)
    lacks_usage = round_.first_output_at and reply.complete and not reply.usage.known
    if lacks_usage and "stream_usage" not in run.options:
        warn_once(_NO_USAGE)
    with contained("recording a round"):
        if placement.is_manual:
            loop.manual.end_round(placement, reply)
            round_.report(loop.take_events())
        output = round_.record(reply, figures, loop.shown_names(placement, reply), error)
        if output and loop.answer_tools.issuperset(reply.tool_names()):
            for span in spans_with_content(run):
                span.answer = output
    with contained("reading tool calls"):
        if reply.complete and not reply.error_code and round_.index >= 0:
            loop.after_reply(placement, reply, round_.index, at)
            run.record_inferred_calls()
    # The failure of a stream that the agent returned is the run's failure too.
    if figures.outcome == "error" and run.returned_at and run.span:
        run.span.fail(figures.error_type, error)
