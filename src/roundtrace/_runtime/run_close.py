"""A run that has returned closes with its last round: its span gets the totals, and ends."""

from roundtrace._base.safety import contained
from roundtrace._export.router import router

from .run import RunState


def close_if_done(run: RunState) -> None:
    with run.lock:
        if run.returned_at is None or run.open_rounds:
            return
        # A nested run that has returned waits only for a stream, which belongs in our totals.
        if any(inner.returned_at for inner in list(run.nested)):
            return
        ended_at = max(run.returned_at, run.last_round_ended_at)
        span, run.span, run.content_log = run.span, None, None
        enclosing, run.enclosing = run.enclosing, []
        for outer in enclosing:
            outer.nested.pop(run, None)
        run.queued_rounds.clear()
        if span is not None:
            with contained("recording a run"):
                summary = run.loop.close(ended_at)
                run.record_inferred_calls()
                events = run.loop.take_events()
                span.record(summary, run.totals, events, ended_at, has_open_runs=bool(run.nested))
    if span is not None:
        span.end(ended_at)
    for outer in enclosing:
        if outer.returned_at and outer.span:
            close_if_done(outer)
    if not enclosing:
        with contained("flushing"):
            router.outermost_run_ended()
