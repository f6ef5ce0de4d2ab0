"""A request goes out: the guards steer it, and its round opens."""

from collections.abc import Mapping, Sequence
from typing import Any

from roundtrace._base.errors import LimitExceeded
from roundtrace._base.records import Reply
from roundtrace._base.safety import report_fault
from roundtrace._formats.parts import Result
from roundtrace._loop.conversations import Placement
from roundtrace._pricing.costs import price_of

from .context import call_listener
from .round import Round
from .run import RunState
from .run_span import RunSpan


def steer(run: RunState, placement: Placement, results: Sequence[Result] = ()) -> dict[str, Any]:
    """The guards' changes to a request's body. Only `LimitExceeded` gets out."""
    key = placement.format.messages_key
    try:
        if run.purse and run.purse.counts_cost:
            placement.price = price_of(placement.request, Reply())
        changes = run.ask(lambda loop, now: loop.before_request(placement, now, results))
        # A nested run may reuse an outer run's messages, so it must repeat that run's text too.
        for guarded in () if placement.is_manual else (run, *run.enclosing):
            if guarded.loop.has_guards:
                with run.lock:
                    messages = changes.get(key, placement.request.messages)
                    if edited := guarded.loop.with_sent_text(placement, messages):
                        changes[key] = edited
        if placement.closing_text:
            messages = changes.get(key, placement.request.messages)
            changes[key] = run.loop.with_closing_text(placement, messages)
    except LimitExceeded:
        with run.lock:
            run.loop.withdraw(placement)
        raise
    except Exception as error:
        report_fault("applying the guards", error)
        return {}  # Half of the changes could make the request invalid.
    return changes


def open_round(run: RunState, placement: Placement, changes: Mapping[str, Any]) -> Round:
    request, format_ = placement.request, placement.format
    with run.lock:
        index = run.totals.rounds if request.is_round else -1
        round_ = Round(run.telemetry, index, request, run.parent_context(), run.context)
        run.open_rounds[round_] = placement
        if not request.is_round:
            return round_
        round_.keeps_text |= run.purse is not None and run.purse.counts_tokens
        run.totals.rounds += 1
        if events := run.loop.take_events():
            round_.report(events)
        if run.content_log and round_.capture:
            messages = changes.get(format_.messages_key, request.messages)
            round_.capture_request(run.content_log, format_, messages)
            if unasked := [span for span in spans_with_content(run) if not span.question]:
                question = round_.capture_question(format_)
                for span in unasked:
                    span.question = question
    if listener := run.options.get("on_round_started"):
        call_listener(listener, round_.info(), run, round_.context)
    return round_


def spans_with_content(run: RunState) -> list[RunSpan]:
    """The spans that may show this run's content: its own, and those with the same settings."""
    redact = run.options.get("redact")
    return [
        each.span
        for each in (run, *run.enclosing)
        if each.span and each.telemetry.capture and each.options.get("redact") in (None, redact)
    ]
