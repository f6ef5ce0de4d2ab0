"""Calls that no provider's SDK makes for us, and calls that are paid for but are no rounds."""

import gzip
import json

import httpx2
import pytest
from support.clients import iterate, settled
from support.loops import SCHEMA
from support.mocked import ASK, OPENAI, client_for, completion
from support.model import Raw
from support.wire import Turn, calling

import roundtrace
from roundtrace import Budget, LimitExceeded, Usage

CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
CHAT = {"model": "gpt-4o", "messages": ASK}


def outcomes(captured):
    return [span.attributes["roundtrace.round.outcome"] for span in captured.rounds]


def test_geminis_stream_as_one_array(model, captured):
    parts = [{"candidates": [{"content": {"parts": [{"text": "Hi"}]}}]}]
    parts.append(
        {"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"promptTokenCount": 9}}
    )
    model.strict = False
    model.plays(Raw(200, "application/json", json.dumps(parts).encode()))
    with roundtrace.run("by hand") as run:
        httpx2.post(f"{model.url}/models/g:streamGenerateContent", json={"contents": []})
    assert (outcomes(captured), run.usage) == (["answer"], Usage(9, 0))


def post(url, reply=None, **request):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply or {}))
    return httpx2.Client(transport=transport).post(url, **request)


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("https://surveys.example/forms/7/responses", {"input": "Yes"}),
        ("https://sms.example/v1/messages", {"to": "1", "text": "Hi"}),
        ("https://cars.example/api/chat", {"model": "T"}),
        ("https://music.example/audio/uploads", {"model": "SM58"}),
        (f"{OPENAI}/conversations", {}),
        (f"{OPENAI}/responses/input_tokens", {"model": "gpt-4o", "input": "Hi"}),
    ],
)
def test_other_posts_are_left_alone_and_a_run_with_no_round_says_so_once(
    url, body, captured, caplog
):
    for _ in range(2):
        with roundtrace.run("busy") as run:
            post(url, json=body)
    assert (len(captured.spans), run.cost_is_complete) == (2, True)
    assert caplog.text.count("no model call in a run of 'busy'") == 1


@pytest.mark.parametrize(
    ("url", "request_"),
    [
        (f"{OPENAI}/chat/completions", {"content": gzip.compress(json.dumps(CHAT).encode())}),
        (f"{OPENAI}/chat/completions", {"content": iter([json.dumps(CHAT).encode()])}),
        (f"{OPENAI}/images/generations", {"json": {"model": "gpt-image-1", "prompt": "A cat"}}),
        (f"{OPENAI}/audio/transcriptions", {"files": {"file": b"sound"}}),
        ("https://api.cohere.com/v2/chat", {"json": CHAT}),
        ("https://api.anthropic.com/v1/messages/batches", {"json": {"requests": []}}),
    ],
    ids=["compressed", "an iterator", "an image", "a form", "another format", "a batch"],
)
def test_a_call_that_we_cannot_read_makes_the_cost_incomplete(url, request_, captured, caplog):
    with roundtrace.run("opaque") as run:
        post(url, **request_)
    assert (len(captured.spans), captured.rounds, run.cost_is_complete) == (2, [], False)
    assert not caplog.text


def test_a_budget_bounds_a_loop_in_a_format_that_we_do_not_have(captured):
    reply = {"usage": {"billed_units": {"input_tokens": 1000, "output_tokens": 10}}}
    with pytest.raises(LimitExceeded), roundtrace.run("cohere", budget=Budget(rounds=3)) as run:
        for _ in range(50):
            post("https://api.cohere.com/v2/chat", reply, json=CHAT | {"model": "command-r-plus"})
    assert (run.usage, run.cost_is_complete) == (Usage(4000, 40), True)


EMBEDDING = {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 50_000, "total_tokens": 1}}


def test_embeddings_are_priced_spans_but_no_rounds(captured):
    heard = []
    with (
        roundtrace.run("outer", budget=Budget(tokens=99_000)) as outer,
        roundtrace.run("retrieval", on_round_ended=heard.append, capture_content=True) as run,
    ):
        client_for(EMBEDDING).embeddings.create(model="text-embedding-3-small", input="ferry")
        post(
            f"{OPENAI}/embeddings",
            EMBEDDING,
            json={"model": "text-embedding-3-small", "input": "a"},
        )
        assert not (run.has_recorded_round or outer.tools_allowed or heard)
    assert [span.name for span in captured.spans[2:]] == ["embeddings text-embedding-3-small"] * 2
    assert (outer.total_usage, outer.cost_is_complete) == (Usage(100_000, 0), True)
    assert outer.total_cost == captured.total("roundtrace.cost") == pytest.approx(0.002)
    assert (captured.rounds, captured.total("roundtrace.rounds")) == ([], 0)


def test_geminis_embeddings(model, clients, captured):
    with roundtrace.run("retrieval") as run:
        clients.get("google").models.embed_content(model="gemini-embedding-001", contents="ferry")
    assert captured.spans[1].name == "embeddings gemini-embedding-001"
    assert not run.cost_is_complete  # This reply has no usage.


def test_compaction_is_priced_but_no_round(captured):
    used = {"input_tokens": 1000, "output_tokens": 100}
    request = {"model": "gpt-4o", "input": ASK}
    with roundtrace.run("long") as run:
        client_for({"usage": used}).post("/responses/compact", body=request, cast_to=object)
        client_for(completion("gpt-4o")).chat.completions.create(**CHAT)
    assert [span.name for span in captured.spans[1:]] == ["compaction gpt-4o", "chat gpt-4o"]
    assert (captured.rounds[0].attributes["roundtrace.round.index"], run.cost) == (0, 0.007)


@pytest.mark.parametrize("way", ["read", "in pieces", "stream"])
@pytest.mark.parametrize("is_async", [False, True])
def test_claude_through_invoke_model(is_async, way, model, clients, captured):
    async def ask(messages):
        tools = [{"name": "search", "input_schema": SCHEMA}]
        body = {"anthropic_version": "v", "max_tokens": 9, "messages": messages, "tools": tools}
        request = {"modelId": CLAUDE, "body": json.dumps(body)}
        if way == "stream":
            stream = (await settled(client.invoke_model_with_response_stream(**request)))["body"]
            events = [json.loads(event["chunk"]["bytes"]) async for event in iterate(stream)]
            return [event["content_block"] for event in events if "content_block" in event]
        body = (await settled(client.invoke_model(**request)))["body"]
        pieces = body.iter_chunks(9) if way == "in pieces" else [await settled(body.read())]
        return json.loads(b"".join([piece async for piece in iterate(pieces)]))["content"]

    async def agent():
        messages = [*ASK]
        while (last := (await ask(messages))[-1])["type"] == "tool_use":
            result = {"type": "tool_result", "tool_use_id": last["id"], "content": "-"}
            messages.append({"role": "assistant", "content": [last]})
            messages.append({"role": "user", "content": [result]})

    client = clients.get("bedrock", is_async)
    model.plays(lambda request: calling() if request.tools_allowed else Turn())
    with roundtrace.run("invoked", max_tool_rounds=2) as run:
        clients.run(agent())
    assert outcomes(captured) == ["tool_calls", "tool_calls", "answer"]
    assert run.cost == pytest.approx(3 * (100 * 3.3 + 20 * 16.5) / 1e6)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_invoked_reply_that_is_closed_half_read(is_async, clients, captured):
    async def agent():
        request = json.dumps({"anthropic_version": "v", "max_tokens": 9, "messages": ASK})
        body = (await settled(client.invoke_model(modelId=CLAUDE, body=request)))["body"]
        await settled(body.read(9))
        body.close()
        assert outcomes(captured) == ["cancelled"]

    client = clients.get("bedrock", is_async)
    clients.run(roundtrace.agent(agent)())


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("amazon.titan-embed-text-v2:0", "embeddings"),
        ("meta.llama3-8b-instruct-v1:0", "text_completion"),
    ],
)
def test_other_models_through_invoke_model(name, operation, model, clients, captured):
    def with_counts(response_dict, **_):
        response_dict["headers"]["x-amzn-bedrock-input-token-count"] = "1000"
        response_dict["headers"]["x-amzn-bedrock-output-token-count"] = "0"

    client, model.strict = clients.get("bedrock"), False
    client.meta.events.register("before-parse", with_counts)
    try:
        with roundtrace.run("invoked") as run:
            assert client.invoke_model(modelId=name, body='{"prompt": "Hi"}')["body"].read()
    finally:
        client.meta.events.unregister("before-parse", with_counts)
    assert [span.name for span in captured.spans[1:]] == [f"{operation} {name}"]
    assert (run.usage, run.cost_is_complete) == (Usage(1000, 0), True)
