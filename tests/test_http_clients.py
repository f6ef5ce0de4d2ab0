"""Model calls that are written by hand, on each of the usual HTTP clients."""

import asyncio
import gc
import gzip
import json
import threading
from functools import partial

import aiohttp
import httpx2
import pytest
import requests
from support.clients import iterate, settled
from support.mocked import ASK
from support.model import Raw
from support.wire import Turn, calling

import roundtrace
from roundtrace import Usage

CHAT = {"model": "gpt-4o", "messages": ASK}
REQUESTS = {
    "/v1/chat/completions": CHAT | {"stream_options": {"include_usage": True}},
    "/openai/deployments/mine/chat/completions?api-version=v1": {
        "messages": ASK,
        "stream_options": {"include_usage": True},
    },
    "/v1/responses": {"model": "gpt-4o", "input": "Hi"},
    "/v1/messages": CHAT | {"max_tokens": 9},
    "/v1beta/models/gemini-2.5-flash:generateContent": {"contents": [{"parts": [{"text": "Hi"}]}]},
    "/model/nova/converse": {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]},
    "/api/chat": CHAT,
}


def outcomes(captured):
    return [span.attributes["roundtrace.round.outcome"] for span in captured.rounds]


async def httpx_at_once(url, body):
    return httpx2.post(url, content=body).content


async def httpx_in_pieces(url, body):
    with httpx2.stream("POST", url, content=body) as response:
        return b"".join(response.iter_bytes(7))


async def httpx_async(url, body):
    async with httpx2.AsyncClient() as client, client.stream("POST", url, content=body) as response:
        return await response.aread()


async def requests_at_once(url, body):
    return requests.post(url, data=body).content


async def requests_in_lines(url, body):
    with requests.post(url, data=body.encode(), stream=True) as response:
        response.encoding = "latin-1"
        return "".join(response.iter_lines(7, decode_unicode=True)).encode("latin-1")


async def aiohttp_at_once(url, body):
    async with aiohttp.request("POST", url, data=body) as response:
        return await response.read()


async def aiohttp_in_pieces(url, body):
    async with aiohttp.ClientSession() as session, session.post(url, data=body) as response:
        return b"".join([piece async for piece in response.content.iter_chunked(7)])


WAYS = [
    httpx_at_once,
    httpx_in_pieces,
    httpx_async,
    requests_at_once,
    requests_in_lines,
    aiohttp_at_once,
    aiohttp_in_pieces,
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("post", WAYS)
@pytest.mark.parametrize("path", REQUESTS)
def test_a_hand_written_post_is_a_round(path, post, stream, model, clients, captured):
    body = json.dumps(REQUESTS[path] | {"stream": stream}, indent=1)
    model.strict = False
    model.plays(calling(query="a"))
    with roundtrace.run("by hand") as run:
        assert b"search" in clients.run(post(model.url + path, body))
    assert model.requests[0].raw == body.encode()
    assert (run.usage.input_tokens, run.usage.output_tokens) == (100, 20)
    assert (outcomes(captured), len(captured.tools)) == (["tool_calls"], 1)


async def aiohttp_with_json(url, body):
    headers = {"Content-Length": str(len(body))}
    base, _, path = url.rpartition("/chat")
    async with aiohttp.ClientSession(base) as session:
        response = await session.post(f"/chat{path}", json=json.loads(body), headers=headers)
        return await response.read()


@pytest.mark.parametrize("post", [*WAYS, aiohttp_with_json])
def test_the_guards_work_on_it(post, model, clients, captured):
    model.plays(lambda request: calling() if request.tools_allowed else Turn())
    messages, tools = [*ASK], [{"type": "function", "function": {"name": "search"}}]
    with roundtrace.run("by hand", max_tool_rounds=2):
        while True:
            body = json.dumps(CHAT | {"messages": messages, "tools": tools})
            reply = json.loads(clients.run(post(f"{model.url}/chat/completions", body)))
            messages.append(said := reply["choices"][0]["message"])
            if "tool_calls" not in said:
                break
            messages.append(
                {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "-"}
            )
    assert outcomes(captured) == ["tool_calls", "tool_calls", "answer"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("post", WAYS)
@pytest.mark.parametrize(
    ("code", "outcome"), [("slow_down", "error"), ("content_filter", "refusal")]
)
def test_an_errors_status(code, outcome, post, stream, model, clients, captured):
    model.plays(Turn(status=429, error={"code": code}))
    url, body = f"{model.url}/chat/completions", json.dumps(CHAT | {"stream": stream})
    with roundtrace.run("by hand") as run:
        assert code.encode() in clients.run(post(url, body))
    assert (outcomes(captured), captured.rounds[0].attributes["error.type"]) == ([outcome], "429")
    assert run.cost_is_complete


@pytest.mark.parametrize("post", WAYS)
def test_a_lost_connection_raises_the_same_and_fails_the_round(post, model, clients, captured):
    model.plays(Turn("word" * 20, cut=True))
    send = partial(post, f"{model.url}/chat/completions", json.dumps(CHAT | {"stream": True}))
    errors = httpx2.HTTPError, requests.RequestException, aiohttp.ClientError
    with pytest.raises(errors) as bare:
        clients.run(send())
    with pytest.raises(bare.type), roundtrace.run("by hand") as run:
        clients.run(send())
    assert (outcomes(captured), run.cost_is_complete) == (["error"], False)
    assert captured.rounds[0].attributes["error.type"].endswith(bare.type.__name__)


@pytest.mark.parametrize("post", WAYS)
def test_a_large_compressed_reply(post, model, clients, captured):
    said = {"message": {"content": " ".join(map(str, range(60_000)))}, "finish_reason": "stop"}
    reply = json.dumps({"choices": [said], "usage": {"prompt_tokens": 9, "completion_tokens": 2}})
    model.plays(Raw(200, "application/json", gzip.compress(reply.encode()), "gzip"))
    with roundtrace.run("by hand") as run:
        got = clients.run(post(f"{model.url}/chat/completions", json.dumps(CHAT)))
    assert (got, run.usage, outcomes(captured)) == (reply.encode(), Usage(9, 2), ["answer"])


@pytest.mark.parametrize("leaves_by", ["closing", "dropping"])
@pytest.mark.parametrize("client", ["requests", "aiohttp"])
def test_a_stream_that_is_left_is_cancelled(client, leaves_by, model, clients, captured):
    async def agent():
        url, body = f"{model.url}/chat/completions", CHAT | {"stream": True}
        async with aiohttp.ClientSession() as session:
            if client == "requests":
                response = requests.post(url, json=body, stream=True)
            else:
                response = await session.post(url, json=body)
            assert not captured.rounds
            if leaves_by == "closing":
                response.close()
                assert captured.rounds
        del response  # aiohttp's open connection kept it alive.
        await asyncio.sleep(0.01)
        gc.collect()
        assert outcomes(captured) == ["cancelled"]

    model.plays(Turn("word" * 20, hang=lambda: None))
    with roundtrace.run("by hand"):
        clients.run(agent())


def test_a_cancelled_task_on_aiohttp(model, clients, captured):
    async def agent():
        body = json.dumps(CHAT | {"stream": True})
        task = asyncio.create_task(aiohttp_in_pieces(f"{model.url}/chat/completions", body))
        await asyncio.to_thread(hanging.wait)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    hanging = threading.Event()
    model.plays(Turn("word" * 20, hang=hanging.set))
    with roundtrace.run("by hand"):
        clients.run(agent())
    assert outcomes(captured) == ["cancelled"]


@pytest.mark.parametrize("post", [httpx_at_once, requests_in_lines, aiohttp_in_pieces])
@pytest.mark.parametrize("setting", [None, True])
def test_a_chunk_that_we_cannot_hide_comes_only_if_the_user_asks(
    setting, post, model, clients, captured, monkeypatch
):
    monkeypatch.setattr("roundtrace._formats.openai_chat._streams_usage_when_asked", bool)
    with roundtrace.run("by hand", stream_usage=setting) as run:
        body = json.dumps(CHAT | {"stream": True})
        got = clients.run(post(f"{model.url}/chat/completions", body))
    assert (b"prompt_tokens" in got, run.usage.known) == (bool(setting),) * 2


def test_what_aiohttp_must_read_itself_is_left_alone(model, clients, captured):
    async def agent():
        url = f"{model.url}/chat/completions"
        async with aiohttp.ClientSession() as session:
            await session.post(url, json=CHAT, headers=iter([("x-mine", "kept")]))
            with pytest.raises(aiohttp.InvalidURL):
                await session.post("http://[", json=CHAT)

    with roundtrace.run("by hand"):
        clients.run(agent())
    assert model.requests[0].headers["x-mine"] == "kept"


@pytest.mark.parametrize("keeps_the_stream", [True, False])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_proxy_that_reads_the_response_of_an_sdks_stream(
    is_async, keeps_the_stream, model, clients, captured
):
    async def proxy():
        create = clients.get("openai", is_async).chat.completions.create
        stream = await settled(create(**CHAT, stream=True))
        pieces = stream.response.aiter_bytes() if is_async else stream.response.iter_bytes()
        if not keeps_the_stream:
            del stream
        return b"".join([piece async for piece in iterate(pieces)])

    bare = clients.run(proxy())
    with roundtrace.run("proxy", stream_usage=True) as run:
        assert clients.run(proxy()) == bare.replace(b"reply_0", b"reply_1")
    assert (outcomes(captured), run.usage) == (["answer"], Usage(100, 20))


def test_the_extra_chunk_stays_hidden_after_the_stream_is_dropped(model, clients, captured):
    with roundtrace.run("proxy", stream_usage=True):
        response = clients.get("openai").chat.completions.create(**CHAT, stream=True).response
        assert b"prompt_tokens" not in response.read()
    assert "stream_options" in model.requests[0].body
