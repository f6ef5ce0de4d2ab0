"""A model call that we notice but cannot read makes the cost incomplete, and says so."""

import io
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import boto3
import grpc
import pytest
from support.clients import AWS_KEYS
from websockets.asyncio.client import connect as connect_async
from websockets.sync.client import connect
from websockets.sync.server import serve

import roundtrace


@pytest.fixture(scope="module")
def echo():
    with serve(lambda socket: [socket.send(said) for said in socket], "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


@contextmanager
def expecting(is_noticed, caplog):
    with roundtrace.run("outer") as outer, roundtrace.run("inner") as inner:
        yield
    assert (outer.cost_is_complete, inner.cost_is_complete) == (not is_noticed,) * 2
    assert caplog.text.count("cannot read model calls") == is_noticed
    assert ("saw no model call" in caplog.text) != is_noticed


@pytest.mark.parametrize(
    ("path", "is_noticed"),
    [
        ("/v1/realtime?model=gpt-realtime", True),
        ("/v1/responses", True),
        ("/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent", True),
        ("/realtime/v1/websocket", False),
        ("/chat", False),
    ],
)
def test_a_websocket_that_was_opened_before_the_run(path, is_noticed, echo, captured, caplog):
    with connect(echo + path) as socket, expecting(is_noticed, caplog):
        for _ in range(2):
            socket.send("Hi")
            assert socket.recv() == "Hi"


def test_an_async_websocket(echo, clients, captured, caplog):
    async def agent():
        async with connect_async(f"{echo}/v1/responses") as socket:
            await socket.send("Hi")
            return await socket.recv()

    with expecting(True, caplog):
        assert clients.run(agent()) == "Hi"


def test_a_call_that_the_user_reports_leaves_no_hole(echo, captured):
    with (
        connect(f"{echo}/v1/responses") as socket,
        roundtrace.run("by hand") as run,
        run.round(provider="openai", model="gpt-4o") as round_,
    ):
        socket.send("Hi")
        round_.finish(usage=roundtrace.Usage(100, 20))
    assert run.cost_is_complete


@pytest.fixture(scope="module")
def grpc_echo():
    server = grpc.server(ThreadPoolExecutor(1))
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", methods)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield address
    server.stop(0).wait()


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("module", "name", "is_noticed"),
    [
        ("google.ai.generativelanguage_v1beta.types.generative_service", "GenerateContent", True),
        ("xai.api.v1.chat_pb2", "GetCompletions", True),
        ("tensorflow_serving.apis.predict_pb2", "Predict", False),
        ("google.cloud.firestore_v1.types.firestore", "GetDocument", False),
    ],
)
def test_grpc(module, name, is_noticed, is_async, grpc_echo, clients, captured, caplog):
    async def call_async():
        async with grpc.aio.insecure_channel(grpc_echo) as channel:
            return await channel.unary_unary("/test/Echo", bytes)(request)

    request = type(f"{name}Request", (bytes,), {"__module__": module})(b"Hi")
    with grpc.insecure_channel(grpc_echo) as channel, expecting(is_noticed, caplog):
        call = channel.unary_unary("/test/Echo", bytes)
        assert (clients.run(call_async()) if is_async else call(request)) == b"Hi"


@pytest.mark.parametrize(
    ("url", "body", "is_noticed"),
    [
        ("https://api.anthropic.com/v1/messages", b"{}", True),
        ("https://api.openai.com/v1/chat/completions", None, False),
        ("https://sms.example/v1/messages", b"{}", False),
    ],
)
def test_urllib(url, body, is_noticed, captured, caplog):
    class Canned(urllib.request.BaseHandler):
        def https_open(self, request):
            return io.BytesIO(b"Hi")

    opener = urllib.request.OpenerDirector()
    opener.add_handler(Canned())
    with expecting(is_noticed, caplog):
        assert opener.open(url, body).read() == b"Hi"


def test_bedrock_agents(model, captured, caplog):
    client = boto3.client("bedrock-agent-runtime", endpoint_url=model.url, **AWS_KEYS)
    with expecting(True, caplog):
        client.retrieve_and_generate(input={"text": "Hi"})
