"""Inside a web request, under `opentelemetry-instrument`, and in gunicorn's workers."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import openai
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from support.receiver import run_python
from support.wire import Turn, calling

import roundtrace

CHAT = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
SCRIPTS = Path(sys.executable).parent


@pytest.mark.parametrize(
    "path", ["/plain", "/generator", "/async-generator", "/returned-stream", "/returned-body"]
)
def test_the_run_is_a_child_of_the_request(path, model, clients, captured):
    app, create = FastAPI(), clients.get("openai").chat.completions.create
    agent = roundtrace.agent(stream_usage=True)

    @app.get("/plain")
    @agent
    def plain():
        return create(**CHAT).choices[0].message.content

    @agent
    def words():
        for chunk in create(**CHAT, stream=True):
            yield chunk.choices[0].delta.content or ""

    @agent
    async def async_words():
        async with openai.AsyncOpenAI() as client:
            async for chunk in await client.chat.completions.create(**CHAT, stream=True):
                yield chunk.choices[0].delta.content or ""

    @app.get("/returned-stream")
    @agent
    def returned_stream():
        return StreamingResponse(
            c.choices[0].delta.content or "" for c in create(**CHAT, stream=True)
        )

    app.get("/returned-body")(agent(lambda: StreamingResponse(words.__wrapped__())))
    app.get("/generator")(lambda: StreamingResponse(words()))
    app.get("/async-generator")(lambda: StreamingResponse(async_words()))
    FastAPIInstrumentor.instrument_app(app, tracer_provider=captured.tracer_provider)
    with TestClient(app) as client:
        assert "Done." in client.get(path).text
    (run,), by_id = captured.runs, {span.span_id: span for span in captured.spans}
    above = by_id[run.parent_id]
    assert by_id.get(above.parent_id, above).name == f"GET {path}"
    assert captured.rounds[0].parent_id == run.span_id
    assert run.attributes["roundtrace.run.input_tokens"] == 100


def test_under_opentelemetry_instrument(project, model, receiver):
    model.plays(calling("weather", city="Lisbon"), Turn())
    env = receiver.env | {
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_LOGS_EXPORTER": "none",
    }
    example = project / "examples" / "openai_agent.py"
    # This also turns on the official OpenAI instrumentation, which is installed here.
    run_python(SCRIPTS / "opentelemetry-instrument", sys.executable, example, env=env)
    names = ["chat gpt-5-mini", "chat gpt-5-mini", "execute_tool weather", "invoke_agent forecast"]
    assert sorted(span.name for span in receiver.spans) == names
    assert receiver.total("gen_ai.client.inference.usage.input_tokens") == 200
    assert "telemetry.auto.version" in str(receiver.trace_requests[0].resource_spans[0].resource)


APP = """
import roundtrace

@roundtrace.agent
def work():
    with roundtrace.current_run().round(provider="acme") as round_:
        round_.finish(usage=roundtrace.Usage(10, 2))

work()  # in the master, before it forks

def app(environ, start_response):
    work()
    start_response("200 OK", [])
    return [b"ok"]
"""


@pytest.mark.parametrize("receiver", ["http", "grpc"], indirect=True)
def test_gunicorn_with_preload_counts_once_and_flushes(receiver, tmp_path):
    (tmp_path / "served.py").write_text(APP)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        bind = f"fd://{listener.fileno()}"
        server = subprocess.Popen(
            [SCRIPTS / "gunicorn", "--preload", "--workers=2", "--bind", bind, "served:app"],
            cwd=tmp_path,
            env=os.environ | receiver.env | {"HOME": str(tmp_path)},
            pass_fds=[listener.fileno()],
        )
        try:
            for _ in range(10):
                assert (
                    httpx2.get(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=30).text
                    == "ok"
                )
        finally:
            server.terminate()
            server.wait(60)
    assert (receiver.total("roundtrace.rounds"), len(receiver.spans)) == (11, 22)
