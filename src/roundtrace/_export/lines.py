"""The lines that the terminal shows for a span."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from opentelemetry.sdk.trace import Event, ReadableSpan
from rich.text import Text

from roundtrace._telemetry import names, viewers

_LONGEST_CONTENT = 400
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


def plain(value: object) -> str:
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
    line = Text.assemble(title, *((f"  {plain(fact)}", "dim") for fact in facts if fact))
    if outcome != "unknown":
        word = _OUTCOME_WORDS.get(outcome, str(outcome).replace("_", " "))
        suffix = f" ({plain(cause)})" if cause else ""
        line.append(f"  {word}{suffix}", _OUTCOME_STYLES.get(outcome, "yellow"))
    return line


def describe(span: ReadableSpan) -> Text:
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
        title = Text(plain(get(names.AGENT)), "bold")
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
            plain(f"{get(names.OPERATION) if index is None else f'round {index}'}  {model}")
        )
        outcome = "declined_in_text" if get(names.ROUND_DECLINED) else get(names.ROUND_OUTCOME)
        return _line(title, facts, outcome or ("error" if cause else "unknown"), cause)
    repeats = get(names.TOOL_REPEAT_COUNT, 1)
    facts = [
        f"at most {_duration(span)}" if get(names.TOOL_INFERRED) else _duration(span),
        f"same call x{repeats}" if repeats > 1 else "",
    ]
    title = Text(f"tool {plain(get(names.TOOL_NAME))}", "blue")
    cause = get(names.ERROR_TYPE) if get(names.TOOL_OUTCOME) == "error" else None
    return _line(title, facts, get(names.TOOL_OUTCOME), cause)


def describe_event(event: Event) -> Text:
    details = dict(event.attributes or {})
    applied = details.pop(names.GUARD_APPLIED)
    pairs = [
        f"{key.rpartition('.')[2].replace('name', 'tool')}={value}"
        for key, value in details.items()
    ]
    words = event.name.removeprefix(names.EVENT_PREFIX).replace("_", " ")
    line = f"! {words}{'' if applied else ' (not applied)'}  {' '.join(pairs)}"
    return Text(plain(line), "yellow")


def describe_tool_costs(as_json: Any) -> Text:
    shares = (
        f"{tool} {share['input_tokens']:,} in {_cost(share['cost_usd'])}".strip()
        for tool, share in islice(json.loads(as_json).items(), _TOOL_COSTS_SHOWN)
    )
    return Text(plain(f"estimated by tool: {', '.join(shares)}"), "dim")


def _content(title: str, value: Any, style: str) -> Text:
    shown = plain(" ".join(str(value)[:_LONGEST_CONTENT].split()))
    return Text(f"{title}: {shown}", style, no_wrap=True, overflow="ellipsis")


def _unwrapped(as_json: Any) -> Any:
    """A value that is no object was captured under `value`."""
    value = json.loads(as_json)
    return value["value"] if list(value) == ["value"] and type(value["value"]) is str else as_json


def details(span: ReadableSpan) -> Iterator[Text]:
    """What goes below a span's own line: its content, if that is captured, and its events."""
    get = (span.attributes or {}).get
    for title, name in ("arguments", names.TOOL_ARGUMENTS), ("result", names.TOOL_RESULT):
        if get(name):
            yield _content(title, _unwrapped(get(name)), "dim")
    if span.status.description:
        yield _content("error", span.status.description, "red")
    for event in span.events:
        if event.name.startswith(names.EVENT_PREFIX):
            yield describe_event(event)


def closing_lines(run: ReadableSpan) -> Iterator[Text]:
    """What goes at the end of an outermost run."""
    get = (run.attributes or {}).get
    for title, name in ("question", viewers.QUESTION), ("answer", viewers.ANSWER):
        if get(name):
            yield _content(title, get(name), "none")
    if by_tool := get(names.RUN_COST_BY_TOOL):
        yield describe_tool_costs(by_tool)
    yield Text(f"trace {run.context.trace_id if run.context else 0:032x}", "dim")
