"""The agent's function returns, or the process ends with runs still open."""

import time

from roundtrace._base.errors import error_type, is_interruption
from roundtrace._base.safety import after_drop
from roundtrace._export.router import router

from .round_end import abandon_round
from .run import RunState, live_runs
from .run_close import close_if_done


def end_run(run: RunState, error: BaseException | None) -> None:
    """The agent's function has returned or raised."""
    if isinstance(error, GeneratorExit):
        after_drop(lambda: _end(run, error))
    else:
        _end(run, error)


def _end(run: RunState, error: BaseException | None) -> None:
    with run.lock:
        if run.returned_at is not None or run.span is None:
            return
        run.returned_at = time.time_ns()
        if error is not None and is_interruption(error):
            run.span.cancelled = True
        elif error is not None:
            run.span.fail(error_type(error), error)
        returned = [each for each in (run, *run.nested) if each.returned_at]
        open_rounds = [(each, round_) for each in returned for round_ in list(each.open_rounds)]
        queued = list(run.queued_rounds.values())
    for owner, round_ in open_rounds:
        # After a failure nobody will read a stream, and a finished one has no more to give.
        if round_.idle and (error is not None or round_ in queued or round_.peek().complete):
            abandon_round(owner, round_)
    close_if_done(run)


def _end_open_runs() -> None:
    """The process is ending, so its open runs and rounds end as cancelled."""
    for run in list(live_runs):
        if not run.is_inherited:
            end_run(run, GeneratorExit())
            for round_ in list(run.open_rounds):
                abandon_round(run, round_)


router.before_exit.append(_end_open_runs)
