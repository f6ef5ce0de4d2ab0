"""A conversation as a budget sees it."""

from dataclasses import dataclass
from typing import NamedTuple

from roundtrace._guards.forecast import NOTHING, Spend, Trend
from roundtrace._guards.wrap_up import WrapUp


@dataclass(slots=True, eq=False)
class Line:
    """A line of requests that carry on from each other, with or without tool calls."""

    trend: Trend
    depth: int = 0
    """How many lines wait for this one, as a supervisor waits for its sub-agent."""
    length: int = 0
    """How many messages its latest request had. It is -1 if they were not its whole history."""
    has_started: bool = False
    replied_at: int = 0
    answer: Spend = NOTHING
    """The forecast of its next request, if that has to be its answer."""
    held: Spend = NOTHING
    """What is held back for it while its tools run."""
    is_waiting: bool = False
    """Its tools are running, so it is owed one more request."""
    unstarted_calls: int = 0
    """How many of those tools may yet start a line of their own."""
    has_helpers: bool = False
    """One of its tools has started a line, so the others probably will too."""
    wrap_up: WrapUp | None = None

    def run_out_of(self, kind: str) -> None:
        """The line must now answer. The first budget that runs out stays the cause."""
        self.wrap_up = self.wrap_up or WrapUp("budget", kind)


class Ticket(NamedTuple):
    """A request that the budget has let go out."""

    line: Line
    size: float
    held: Spend
    sent_at: int
    was_waiting: bool
