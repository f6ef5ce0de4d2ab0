"""Spans of no length that say what happened, as viewers draw a span's events only as hairlines."""

from collections.abc import Iterable
from typing import Any

from opentelemetry.trace import Span, set_span_in_context

from roundtrace._base.records import GuardEvent

from . import names
from .backend import RunTelemetry
from .spans import end_span, start_span

# A viewer lists every span name, so these take only values of which there are few.
_TITLES = {
    "round_warning": "warning: {remaining} of {limit} tool rounds left",
    "round_limit": "round limit of {limit} reached",
    "repeat_notice": "repeat {level}: {tool}",
    "stuck": "stuck in a loop",
    "budget_warning": "warning: budget for {kind} is low",
    "budget_limit": "budget for {kind} ran out",
    "tool_refused": "tool refused: {tool} ({reason})",
}


def mark(span: Span, telemetry: RunTelemetry, kind: str, title: str, at: int) -> None:
    if span.is_recording():
        attributes = {**telemetry.attributes, names.MARKER: kind}
        end_span(start_span(telemetry, title, set_span_in_context(span), attributes, at), at)


def report_guard_events(
    span: Span, telemetry: RunTelemetry, events: Iterable[GuardEvent], at: int
) -> None:
    """Each decision is an event on `span`, a marker below it, and a count."""
    for event in events:
        attributes: dict[str, Any] = {names.GUARD_PREFIX + k: v for k, v in event.details.items()}
        attributes[names.GUARD_APPLIED] = event.applied
        if event.tool:
            attributes[names.TOOL_NAME] = event.tool
        span.add_event(names.EVENT_PREFIX + event.name, attributes)
        telemetry.backend.instruments.guard_decided(telemetry.owner, event)
        title = _TITLES[event.name].format(tool=event.tool_label, **event.details)
        mark(span, telemetry, event.name, title if event.applied else f"{title} [not applied]", at)
