"""Prints each finished run as a tree."""

import json
import threading
from collections.abc import Iterable
from itertools import islice
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Event, ReadableSpan, Span, SpanProcessor
from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from roundtrace._base.safety import LOCKING_MODULES, contained, is_broken_pipe
from roundtrace._telemetry import names

_OUTCOME_STYLES = {
    "completed": "green",
    "answer": "green",
    "ok": "green",
    "tool_calls": "cyan",
    "error": "bold red",
    "refusal": "bold magenta",
    "refused": "bold magenta",
    "declined_in_text": "magenta",
    "stuck": "bold yellow",
    "budget": "bold yellow",
}
_OUTCOME_WORDS = {"refusal": "model refusal", "refused": "tool refusal"}
_TOOL_COSTS_SHOWN = 3

LOCKING_MODULES.append(__name__)


def _plain(value: object) -> str:
    """Names come from the model, and must not drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def _duration(span: ReadableSpan) -> str:
    seconds = ((span.end_time or 0) - (span.start_time or 0)) / 1e9
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def _tokens(input_tokens: Any, output_tokens: Any) -> str:
    if input_tokens is None and output_tokens is None:
        return "usage unknown"
    given = [f"{count:,}" if count is not None else "?" for count in (input_tokens, output_tokens)]
    return f"{given[0]} in, {given[1]} out"


def _cost(dollars: Any, is_complete: Any = True) -> str:
    if dollars is None:
        return ""
    amount = f"${dollars:.4f}" if dollars >= 0.001 or not dollars else f"${dollars:.6f}"
    return amount if is_complete else f"at least {amount}"


def _line(title: Text, facts: Iterable[str], outcome: Any, cause: Any = None) -> Text:
    line = Text.assemble(title, *((f"  {_plain(fact)}", "dim") for fact in facts if fact))
    if outcome != "unknown":
        word = _OUTCOME_WORDS.get(outcome, str(outcome).replace("_", " "))
        suffix = f" ({_plain(cause)})" if cause else ""
        line.append(f"  {word}{suffix}", _OUTCOME_STYLES.get(outcome, "yellow"))
    return line


def _describe(span: ReadableSpan) -> Text:
    get: Any = (span.attributes or {}).get
    if get(names.RUN_OUTCOME):
        rounds = get(names.RUN_ROUNDS)
        tokens = get(names.RUN_TOTAL_INPUT_TOKENS), get(names.RUN_TOTAL_OUTPUT_TOKENS)
        has_nested = tokens != (get(names.RUN_INPUT_TOKENS), get(names.RUN_OUTPUT_TOKENS))
        facts = [
            f"{rounds} round{'' if rounds == 1 else 's'}",
            _duration(span),
            _tokens(*tokens) if rounds or has_nested else "",
            _cost(get(names.RUN_TOTAL_COST), get(names.RUN_COST_IS_COMPLETE)),
            "with nested runs" if has_nested else "",
        ]
        title = Text(_plain(get(names.AGENT)), "bold")
        return _line(title, facts, get(names.RUN_OUTCOME), get(names.ERROR_TYPE))
    if get(names.TOOL_OUTCOME) is None:
        model = get(names.REQUEST_MODEL) or get(names.RESPONSE_MODEL) or get(names.PROVIDER)
        facts = [
            _duration(span),
            _tokens(
                get(names.INPUT_TOKENS, get(names.ROUND_INPUT_TOKENS)),
                get(names.OUTPUT_TOKENS, get(names.ROUND_OUTPUT_TOKENS)),
            ),
            _cost(get(names.ROUND_COST), get(names.ROUND_COST_IS_COMPLETE, True)),
        ]
        cause = get(names.ROUND_REFUSAL_REASON) or get(names.ERROR_TYPE)
        index = get(names.ROUND_INDEX)
        title = Text(
            _plain(f"{get(names.OPERATION) if index is None else f'round {index}'}  {model}")
        )
        outcome = "declined_in_text" if get(names.ROUND_DECLINED) else get(names.ROUND_OUTCOME)
        return _line(title, facts, outcome or ("error" if cause else "unknown"), cause)
    repeats = get(names.TOOL_REPEAT_COUNT, 1)
    facts = [
        f"at most {_duration(span)}" if get(names.TOOL_INFERRED) else _duration(span),
        f"same call x{repeats}" if repeats > 1 else "",
    ]
    title = Text(f"tool {_plain(get(names.TOOL_NAME))}", "blue")
    return _line(title, facts, get(names.TOOL_OUTCOME), get(names.ERROR_TYPE))


def _describe_event(event: Event) -> Text:
    details = dict(event.attributes or {})
    applied = details.pop(names.GUARD_APPLIED)
    pairs = [
        f"{key.rpartition('.')[2].replace('name', 'tool')}={value}"
        for key, value in details.items()
    ]
    words = event.name.removeprefix(names.EVENT_PREFIX).replace("_", " ")
    line = f"! {words}{'' if applied else ' (not applied)'}  {' '.join(pairs)}"
    return Text(_plain(line), "yellow")


def _describe_tool_costs(as_json: Any) -> Text:
    shares = (
        f"{tool} {share['input_tokens']:,} in {_cost(share['cost_usd'])}".strip()
        for tool, share in islice(json.loads(as_json).items(), _TOOL_COSTS_SHOWN)
    )
    return Text(_plain(f"estimated by tool: {', '.join(shares)}"), "dim")


def _span_id(span: ReadableSpan) -> int:
    return span.context.span_id if span.context else 0


def _is_ours(span: ReadableSpan) -> bool:
    return span.instrumentation_scope is not None and span.instrumentation_scope.name == names.SCOPE


class TreePrinter(SpanProcessor):
    """Gathers the spans of a run, and prints them when the outermost one ends."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._lock = threading.RLock()
        self._nearest_ours: dict[int, int] = {}
        """For each open span inside a run: the nearest span of ours, itself included."""
        self._parents: dict[int, int] = {}
        self._children: dict[int, list[tuple[ReadableSpan, Tree]]] = {}

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        own_id = _span_id(span)
        with self._lock:
            above = self._nearest_ours.get(span.parent.span_id) if span.parent else None
            if _is_ours(span):
                self._nearest_ours[own_id], self._children[own_id] = own_id, []
                if above:
                    self._parents[own_id] = above
            elif above:
                self._nearest_ours[own_id] = above

    def on_end(self, span: ReadableSpan) -> None:
        own_id = _span_id(span)
        with contained("printing a run"), self._lock:
            self._nearest_ours.pop(own_id, None)
            if own_id not in self._children:
                return
            tree = self._tree(span, self._children.pop(own_id))
            siblings = self._children.get(self._parents.pop(own_id, 0))
            if siblings is None:
                if by_tool := (span.attributes or {}).get(names.RUN_COST_BY_TOOL):
                    tree.add(_describe_tool_costs(by_tool))
                self._print(tree)
            else:
                siblings.append((span, tree))

    def _print(self, tree: Tree) -> None:
        try:
            if not is_broken_pipe(self.console.file):
                self.console.print(tree)
        except (OSError, ValueError):  # The stream is closed.
            self.console.quiet = True

    def _tree(self, span: ReadableSpan, children: list[tuple[ReadableSpan, Tree]]) -> Tree:
        tree = Tree(_describe(span), guide_style="dim")
        events = [
            Tree(_describe_event(e)) for e in span.events if e.name.startswith(names.EVENT_PREFIX)
        ]
        asker = tree
        for child, branch in sorted(children, key=lambda pair: pair[0].start_time or 0):
            attributes = child.attributes or {}
            # A tool call reads best under the round that asked for it.
            (asker if names.TOOL_NAME in attributes else tree).children.append(branch)
            if names.ROUND_TOOL_CALLS in attributes:
                asker = branch
        tree.children += events
        return tree


class _GuestConsole(Console):
    def on_broken_pipe(self) -> None:
        """Rich would end the program here, which is not ours to end."""
        self.quiet = True


# It prints to standard error, so that a program's own output stays as it is.
printer = TreePrinter(_GuestConsole(stderr=True, highlight=False))
