"""Prints each run as a tree: a quick run when it ends, and a slow one as it goes."""

import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from rich.console import Console
from rich.text import Text

from roundtrace._base.safety import LOCKING_MODULES, contained, is_broken_pipe
from roundtrace._telemetry import names

from . import lines

SLOW_SECONDS = 2.0
MOST_WAITING = 200
"""A run is slow after this long, or once this many of its spans wait to be printed."""

LOCKING_MODULES.append(__name__)


@dataclass(slots=True)
class _Branch:
    """A line, and those below it. It keeps nothing of its span, whose content may be large."""

    line: Text
    started_at: int = 0
    is_tool: bool = False
    asks_for_tools: bool = False
    below: list["_Branch"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _Open:
    """A span of ours that has not ended."""

    agent: str
    trace_id: int
    parent: "_Open | None"
    ended_below: list[_Branch] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)
    waiting: int = 0
    is_slow: bool = False
    has_ended: bool = False

    @property
    def root(self) -> "_Open":
        return self.parent.root if self.parent else self


def _arranged(branches: list[_Branch]) -> list[_Branch]:
    """In the order of their starts. A tool call reads best under the round that asked for it."""
    arranged: list[_Branch] = []
    below_the_asker = arranged
    for branch in sorted(branches, key=lambda branch: branch.started_at):
        (below_the_asker if branch.is_tool else arranged).append(branch)
        if branch.asks_for_tools:
            below_the_asker = branch.below
    return arranged


def _drawn(branches: list[_Branch], indent: str = "", *, goes_on: bool = False) -> Iterator[Text]:
    for branch in branches:
        is_last = branch is branches[-1] and not goes_on
        line = branch.line
        guide = (indent + ("└── " if is_last else "├── "), "dim")
        yield Text.assemble(guide, line, no_wrap=line.no_wrap, overflow=line.overflow)
        yield from _drawn(branch.below, indent + ("    " if is_last else "│   "))


def _is_shown(span: ReadableSpan) -> bool:
    """A marker only repeats what the tree shows anyway."""
    scope = span.instrumentation_scope
    return (
        scope is not None
        and scope.name == names.SCOPE
        and names.MARKER not in (span.attributes or {})
    )


class TreePrinter(SpanProcessor):
    """Gathers the spans of each outermost run, and prints them."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._open: dict[int, _Open] = {}
        self._nearest_ours: dict[int, _Open] = {}
        """For each open span inside a run: the nearest span of ours, itself included."""
        self._printed_last: _Open | None = None
        self._is_watching = False

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        own = span.get_span_context()
        with contained("printing a run"), self._lock:
            above = self._nearest_ours.get(span.parent.span_id) if span.parent else None
            if _is_shown(span):
                agent = lines.plain((span.attributes or {}).get(names.AGENT))
                above = self._open[own.span_id] = _Open(agent, own.trace_id, above)
            if above:
                self._nearest_ours[own.span_id] = above

    def on_end(self, span: ReadableSpan) -> None:
        own_id = span.context.span_id if span.context else 0
        with contained("printing a run"), self._lock:
            self._nearest_ours.pop(own_id, None)
            if (own := self._open.pop(own_id, None)) is None:
                return
            attributes, own.has_ended = span.attributes or {}, True
            branch = _Branch(
                lines.describe(span),
                span.start_time or 0,
                names.TOOL_NAME in attributes,
                names.ROUND_TOOL_CALLS in attributes,
                list(map(_Branch, lines.details(span))) + _arranged(own.ended_below),
            )
            own.ended_below = []
            if own.parent is None:
                self._end_run(own, branch, span)
                return
            root = own.root
            own.parent.ended_below.append(branch)
            root.waiting += 1
            # Work that outlives its parent has no tree left to wait for.
            if root.is_slow or root.waiting >= MOST_WAITING or own.parent.has_ended:
                self._print_so_far(root, own.parent)
            elif not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, name="roundtrace-tree", daemon=True).start()

    def _end_run(self, run: _Open, branch: _Branch, span: ReadableSpan) -> None:
        below = branch.below + list(map(_Branch, lines.closing_lines(span)))
        if run.is_slow:
            self._print(run, _drawn([*below, _Branch(branch.line)]))
        else:
            self._print(None, iter([branch.line, *_drawn(below)]))

    def _watch(self) -> None:
        """A run that hangs ends no span, so only the clock can show that it is slow."""
        while self._is_watching:
            time.sleep(SLOW_SECONDS / 8)
            with contained("printing a run"), self._lock:
                waiting = [s for s in self._open.values() if s.waiting and not s.is_slow]
                self._is_watching = bool(waiting)
                for root in waiting:
                    if time.monotonic() - root.began > SLOW_SECONDS:
                        self._print_so_far(root, root)

    def _print_so_far(self, root: _Open, parent: _Open) -> None:
        others = [] if root.is_slow else [s for s in self._open.values() if s.root is root]
        root.is_slow = True
        for span in *others, parent:
            branches, span.ended_below = _arranged(span.ended_below), []
            for branch in branches if span.agent != root.agent else ():
                branch.line = Text.assemble((f"{span.agent}  ", "bold"), branch.line)
            if branches:
                self._print(root, _drawn(branches, "" if span is root else "│   ", goes_on=True))

    def _print(self, slow_run: _Open | None, texts: Iterator[Text]) -> None:
        """The lines of slow runs come in turns, so each turn says whose it is."""
        heading = []
        if slow_run and slow_run is not self._printed_last:
            running = f"  running, in trace {slow_run.trace_id:032x}"
            heading = [Text.assemble((slow_run.agent, "bold"), (running, "dim"))]
        self._printed_last = slow_run
        try:
            if not is_broken_pipe(self.console.file):
                with self.console:  # The lines leave in one write.
                    for text in *heading, *texts:
                        self.console.print(text, no_wrap=text.no_wrap, overflow=text.overflow)
        except (OSError, ValueError):  # The stream is closed.
            self.console.quiet = True


class _GuestConsole(Console):
    def on_broken_pipe(self) -> None:
        """Rich would end the program here, which is not ours to end."""
        self.quiet = True


# It prints to standard error, so that a program's own output stays as it is.
printer = TreePrinter(_GuestConsole(stderr=True, highlight=False))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=printer.start_afresh)
