"""Beside the official GenAI packages, tokens and tool calls count once."""

import json
from contextlib import contextmanager

import pytest
from opentelemetry.instrumentation.genai.anthropic import AnthropicInstrumentor
from opentelemetry.instrumentation.genai.bedrock import BedrockInstrumentor
from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
from opentelemetry.instrumentation.google_genai import GoogleGenAiSdkInstrumentor
from opentelemetry.util.genai.handler import TelemetryHandler
from support.clients import settled
from support.examples import provider_environment
from support.loops import make_loop
from support.receiver import run_program
from support.wire import Turn, calling

import roundtrace

CLAUDE = {
    "model": "claude-sonnet-4-5",
    "max_tokens": 99,
    "messages": [{"role": "user", "content": "Hi"}],
}


def tokens(spans):
    return sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in spans)


@contextmanager
def officially(instrumentor, captured):
    roundtrace._hooks.install()  # first, or their wrapper could not be taken off again
    instrumentor().instrument(
        tracer_provider=captured.tracer_provider,
        meter_provider=captured.meter_provider,
        skip_dep_check=True,  # Google's names an older SDK
    )
    try:
        yield
    finally:
        instrumentor().uninstrument()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "instrumentor"),
    [
        ("chat", OpenAIInstrumentor),
        ("responses", OpenAIInstrumentor),
        ("messages", AnthropicInstrumentor),
    ],
)
def test_the_official_instrumentation(name, instrumentor, stream, model, clients, captured):
    with officially(instrumentor, captured):
        loop = make_loop(clients, name, stream=stream)
        model.plays(calling(), Turn())
        clients.run(roundtrace.agent(loop.run)(lambda *_: "found"))
        assert (len(captured.spans), tokens(captured.spans)) == (4, 200)
        assert "gen_ai.client.token.usage" not in captured.metrics
        clients.run(loop.run(None))  # outside a run, it works as before
        assert tokens(captured.spans) == 300


def test_the_official_instrumentation_keeps_a_provider_that_we_do_not_hook(captured):
    handler = TelemetryHandler(tracer_provider=captured.tracer_provider)
    with roundtrace.run("mixed"), handler.inference("cohere", request_model="command-r"):
        pass
    assert [span.name for span in captured.spans] == ["invoke_agent mixed", "chat command-r"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_beside_the_official_bedrock_package_invoke_model_counts_once(
    is_async, stream, model, clients, captured
):
    async def agent():
        await loop.run(None)
        call = loop.client.invoke_model(modelId=loop.model, body=json.dumps(CLAUDE))
        await settled((await settled(call))["body"].read())

    loop = make_loop(clients, "converse", stream=stream, is_async=is_async)
    with officially(BedrockInstrumentor, captured):
        clients.run(roundtrace.agent(agent)())
    assert (len(captured.spans), tokens(captured.spans)) == (3, 200)


def test_the_official_google_package_keeps_the_calls_that_we_cannot_read(model, clients, captured):
    loop = make_loop(clients, "gemini")
    with officially(GoogleGenAiSdkInstrumentor, captured), roundtrace.run("mixed"):
        clients.run(loop.run(None))
        loop.client.interactions.create(model=loop.model, input="Hi")
    assert [span.name.split()[0] for span in captured.spans] == [
        "invoke_agent",
        "generate_content",
        "chat",
        "text_completion",
    ]
    assert captured.runs[0].attributes["roundtrace.run.cost_is_complete"] is False


def test_a_bedrock_stream_that_the_official_package_has_already_wrapped(model):
    source = """
        import boto3, roundtrace
        from opentelemetry.instrumentation.genai.bedrock import BedrockInstrumentor

        BedrockInstrumentor().instrument()
        with roundtrace.run("second") as run:
            messages = [{"role": "user", "content": [{"text": "Hi"}]}]
            reply = boto3.client("bedrock-runtime").converse_stream(modelId="m", messages=messages)
            print(list(reply["stream"])[-1]["metadata"]["usage"]["inputTokens"])
        print(run.usage.input_tokens)
    """
    assert run_program(source, env=provider_environment(model.url)).stdout == "100\n100\n"
