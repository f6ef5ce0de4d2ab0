"""Beside Anthropic's own tracing, tokens and tool calls count once."""

import anthropic
import pytest
from opentelemetry.sdk.trace import TracerProvider
from support.wire import Turn, calling

import roundtrace

CLAUDE = {
    "model": "claude-sonnet-4-5",
    "max_tokens": 99,
    "messages": [{"role": "user", "content": "Hi"}],
}

SDK_TRACES = hasattr(anthropic.Anthropic, "open_telemetry")


def tokens(spans):
    return sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in spans)


def tracing_client(model, provider):
    if not SDK_TRACES:
        return anthropic.Anthropic(api_key="fake", base_url=model.url)
    return anthropic.Anthropic(
        api_key="fake", base_url=model.url, open_telemetry={"tracer_provider": provider}
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "decorate", [lambda function: function, roundtrace.tool], ids=["inferred", "decorated"]
)
def test_anthropics_own_tracing_and_tool_runner(decorate, stream, model, captured):
    def search(query: str) -> str:
        """Looks things up."""
        return "found"

    client = tracing_client(model, captured.tracer_provider)
    model.plays(calling(query="a"), calling(query="b"), Turn())
    with roundtrace.run("runner"):
        client.beta.messages.tool_runner(
            **CLAUDE, tools=[anthropic.beta_tool(decorate(search))], stream=stream
        ).until_done()
    assert (len(captured.spans), len(captured.rounds), len(captured.tools)) == (6, 3, 2)
    assert {span.parent_id for span in captured.spans[1:]} == {captured.runs[0].span_id}
    assert tokens(captured.spans) == 300
    # An SDK that propagates the trace still does, now with the round as the parent.
    propagated = model.requests[0].headers.get("traceparent", "")
    assert (f"{captured.rounds[0].span_id:016x}" in propagated) == SDK_TRACES


@pytest.mark.skipif(not SDK_TRACES, reason="this version of the SDK has no spans of its own")
def test_anthropics_other_spans_are_left_alone(model, captured):
    client = tracing_client(model, captured.tracer_provider)
    client.messages.create(**CLAUDE)
    with roundtrace.run("counting"):
        client.messages.count_tokens(model=CLAUDE["model"], messages=CLAUDE["messages"])
        assert (
            tracing_client(model, TracerProvider(shutdown_on_exit=False))
            ._tracer.start_span("anthropic.messages.tool_runner")
            .is_recording()
        )
    assert [span.name for span in captured.spans] == [
        "anthropic.messages.create",
        "invoke_agent counting",
        "anthropic.messages.count_tokens",
    ]
