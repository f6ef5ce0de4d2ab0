"""Starts and ends the three kinds of span, and gives them attributes, events and status."""

from collections.abc import Sequence
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, Span, SpanKind, StatusCode, get_current_span

from roundtrace._base.errors import error_type
from roundtrace._base.records import Reply, Request
from roundtrace._base.safety import report_fault

from . import names, viewers
from .backend import RunTelemetry
from .content import Capture
from .metrics import RoundFigures, inference_labels

Attributes = dict[str, Any]

_LONGEST_LIST = 1000
_MODEL_CALLS = ("chat", "generate_content", "text_completion", "embeddings")


def start_span(
    telemetry: RunTelemetry,
    name: str,
    parent: Context,
    attributes: Attributes,
    started_at: int,
    kind: SpanKind = SpanKind.INTERNAL,
) -> Span:
    """A span, or a stand-in if a sampler or a processor fails: the guards work without one."""
    try:
        return telemetry.backend.tracer.start_span(
            name, parent, kind, attributes, start_time=started_at
        )
    except Exception as fault:
        report_fault("starting a span", fault)
        return NonRecordingSpan(get_current_span(parent).get_span_context())


def end_span(span: Span, ended_at: int) -> None:
    try:
        span.end(ended_at)
    except Exception as fault:
        report_fault("ending a span", fault)


def seconds(started_at: int, ended_at: int) -> float:
    return max(ended_at - started_at, 0) / 1e9  # The clock can be set back.


def request_attributes(request: Request, of_run: Attributes, index: int) -> Attributes:
    labels = inference_labels(request.operation, request.endpoint, request.model)
    attributes = {**of_run, **labels, **request.parameters}
    if request.is_round:
        attributes[names.ROUND_INDEX] = index
    return attributes


def reply_attributes(reply: Reply, figures: RoundFigures, tool_names: Sequence[str]) -> Attributes:
    attributes: Attributes = {names.ROUND_OUTCOME: figures.outcome}
    if figures.cost is not None:
        attributes[names.ROUND_COST] = figures.cost
        if not figures.cost_is_complete:
            attributes[names.ROUND_COST_IS_COMPLETE] = False
    if figures.declined_in_text:
        attributes[names.ROUND_DECLINED] = True
    if figures.first_chunk_seconds is not None:
        attributes[names.TIME_TO_FIRST_CHUNK] = figures.first_chunk_seconds
    if reply.id:
        attributes[names.RESPONSE_ID] = reply.id
    if reply.model:
        attributes[names.RESPONSE_MODEL] = reply.model
    # The conventions ask for "error" where a finish reason was due but never came.
    if reply.finish_reasons or not reply.complete:
        attributes[names.FINISH_REASONS] = reply.finish_reasons[:_LONGEST_LIST] or ("error",)
    if tool_names:
        attributes[names.ROUND_TOOL_CALLS] = tool_names[:_LONGEST_LIST]
    if reply.refusal:
        attributes[names.ROUND_REFUSAL_REASON] = reply.refusal
    usage = reply.usage
    if usage.input_tokens is not None:
        attributes[names.INPUT_TOKENS] = usage.input_tokens
    if usage.output_tokens is not None:
        attributes[names.OUTPUT_TOKENS] = usage.output_tokens
    if usage.cache_read_tokens:
        attributes[names.CACHE_READ_TOKENS] = usage.cache_read_tokens
    if usage.cache_write_tokens:
        attributes[names.CACHE_WRITE_TOKENS] = usage.cache_write_tokens
        attributes[viewers.CACHE_WRITE_TOKENS] = usage.cache_write_tokens
    if usage.reasoning_tokens:
        attributes[names.REASONING_TOKENS] = usage.reasoning_tokens
    if reply.usage_details:
        for detail, amount in reply.usage_details.items():
            if part := names.MODALITY_PARTS.get(detail):
                attributes[part[2]] = amount
    return attributes


def parent_holds_usage(parent: Any, span: Any) -> bool:
    """Whether another library has put a span of its own around this model call.

    By the conventions such a span has the usage, so ours must not have it too.
    """
    return (
        (getattr(parent, "attributes", None) or {}).get(names.OPERATION) in _MODEL_CALLS
        and parent.resource is getattr(span, "resource", None)  # Both come from one provider.
    )


def with_usage_renamed(attributes: Attributes) -> Attributes:
    """Keeps a round's totals out of any sum of `gen_ai.usage.*` over the trace."""
    renamed = {
        names.INPUT_TOKENS: names.ROUND_INPUT_TOKENS,
        names.OUTPUT_TOKENS: names.ROUND_OUTPUT_TOKENS,
    }
    return {
        renamed.get(name, name): value
        for name, value in attributes.items()
        if name in renamed or not name.startswith(names.USAGE_PREFIX)
    }


def mark_failed(
    span: Span, kind: str, error: BaseException | None, capture: Capture | None
) -> None:
    """An exception's message quotes prompts and arguments, so it counts as content."""
    span.set_attribute(names.ERROR_TYPE, kind)
    if error is None or capture is None:
        span.set_status(StatusCode.ERROR)
        return
    message = capture.exception_message(error)
    span.set_status(StatusCode.ERROR, message)
    span.add_event("exception", {"exception.type": error_type(error), "exception.message": message})
