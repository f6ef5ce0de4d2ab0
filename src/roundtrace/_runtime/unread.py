"""Model calls that we can notice but not read. They leave a hole in a run's cost."""

from roundtrace._base.safety import warn_once

from .context import current_frame

_UNREAD = (
    "roundtrace cannot read model calls through {}, so they count for no budget and the run's cost "
    "is incomplete. Make each inside `with run.round(...)`, and report its usage there."
)


def note_unread_call(through: str) -> None:
    frame = current_frame()
    if frame is not None and not frame.in_round:
        run = frame.run.for_new_work()
        with run.lock:
            for sums in run.totals.own, *(outer.totals.nested for outer in run.enclosing):
                sums.has_unread_calls = True
        warn_once(_UNREAD.format(through))
