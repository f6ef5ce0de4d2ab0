"""The Anthropic SDK: Messages, on its own API, Bedrock and Vertex."""

from types import ModuleType
from typing import Any

from opentelemetry import trace

from roundtrace._base.records import Endpoint
from roundtrace._base.safety import contained
from roundtrace._formats.anthropic_messages import MESSAGES
from roundtrace._hooks.endpoints import endpoint_at
from roundtrace._runtime.context import Frame, current_frame

from .stainless import Sdk


class _Anthropic(Sdk):
    formats = {"/v1/messages": MESSAGES}  # noqa: RUF012

    def endpoint(self, client: Any) -> Endpoint:
        classes = " ".join(base.__name__ for base in type(client).__mro__)
        cloud = (
            "aws.bedrock"
            if "Bedrock" in classes
            else "gcp.vertex_ai"
            if "Vertex" in classes
            else None
        )
        return endpoint_at(str(client.base_url), cloud or "anthropic")


class _YieldingTracer:
    """The SDK's own tracer, without the spans that a run already has.

    In place of such a span it gives the context of our current one, which the SDK then propagates.
    """

    def __init__(self, tracer: trace.Tracer, frame: Frame) -> None:
        self._tracer = tracer
        self._frame = frame

    def start_span(self, name: str, *args: Any, **kwargs: Any) -> trace.Span:
        attributes = kwargs.get("attributes") or {}
        operation = attributes.get("gen_ai.operation.name")
        if (
            (operation == "chat" and self._frame.in_round)
            or (operation == "execute_tool" and "anthropic.session.id" not in attributes)
            or name == "anthropic.messages.tool_runner"
        ):
            return trace.NonRecordingSpan(trace.get_current_span().get_span_context())
        return self._tracer.start_span(name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tracer, name)


def patch(module: ModuleType) -> None:
    _Anthropic().patch(module)
    own_tracer = getattr(getattr(module, "BaseClient", None), "_tracer", None)
    if not isinstance(own_tracer, property):  # This version has no spans of its own.
        return

    def tracer(client: Any) -> Any:
        found, frame = own_tracer.__get__(client), current_frame()
        if found is None or frame is None:
            return found
        # Spans that the application sends to another provider are no duplicates of ours.
        with contained("quieting the SDK's own tracing"):
            provider = client._open_telemetry.get("tracer_provider")
            if provider is None or provider is frame.run.telemetry.backend.tracer_provider:
                return _YieldingTracer(found, frame)
        return found

    module.BaseClient._tracer = own_tracer.getter(tracer)
