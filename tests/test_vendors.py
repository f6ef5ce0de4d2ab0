"""Servers that imitate OpenAI's: their usage, charges, model names and streams."""

import json

import anthropic
import genai_prices
import openai
import pytest
from genai_prices.data_snapshot import get_snapshot
from support.clients import httpx_of
from support.mocked import ASK, OPENAI, chat_run, chunk, client_for, completion, usage
from support.wire import Turn

import roundtrace
from roundtrace import Usage

GEMINI = "https://generativelanguage.googleapis.com/v1beta/openai"
OPENROUTER, XAI = "https://openrouter.ai/api/v1", "https://api.x.ai/v1"
GATEWAY = "https://llm.example/v1"
CACHED = {"prompt_tokens_details": {"cached_tokens": 800}}


@pytest.mark.parametrize(
    ("used", "expected"),
    [
        (usage(prompt_cache_hit_tokens=800), Usage(1000, 100, 800)),
        (usage(total_tokens=1600, **CACHED), Usage(1000, 600, 800, None, 500)),
        (usage(cache_read_input_tokens=8, cache_creation_input_tokens=9), Usage(1000, 100, 8, 9)),
        (usage(10, cache_read_input_tokens=800), Usage(810, 100, 800)),
        (usage(total_tokens=1900, cache_read_input_tokens=800), Usage(1800, 100, 800)),
        (usage(total_tokens=1100, reasoning_tokens=60), Usage(1000, 100, reasoning_tokens=60)),
        (usage(total_tokens=1100, reasoning_tokens=900), Usage(1000, 1000, reasoning_tokens=900)),
    ],
)
def test_counts_in_a_vendors_own_places(used, expected, captured):
    assert chat_run(completion(used=used), GATEWAY).usage == expected


def test_we_read_a_usage_as_each_of_the_librarys_chat_extractors_does(captured):
    used = usage(total_tokens=1100, cache_read_input_tokens=800, **CACHED)
    body, compared = completion(used=used), 0
    for provider in get_snapshot().providers:
        for extractor in provider.extractors or ():
            if extractor.api_flavor == "chat":
                _, theirs = provider.extract_usage(body, api_flavor="chat")
                ours = chat_run(body, GATEWAY).usage
                assert (ours.input_tokens, ours.output_tokens) == (theirs.input_tokens, 100)
                assert not theirs.cache_read_tokens or ours.cache_read_tokens == 800
                compared += 1
    assert compared > 20


@pytest.mark.parametrize(
    "last",
    [
        chunk({}, "stop", usage=usage()),
        chunk({}, "stop") | {"x_groq": {"usage": usage()}},
        chunk({}, "stop") | {"timings": {"prompt_n": 400, "cache_n": 600, "predicted_n": 100}},
    ],
    ids=["Moonshot", "Groq", "llama.cpp"],
)
def test_a_streams_usage_in_a_vendors_own_place(last, captured):
    found = chat_run([chunk({"content": "Hi"}), last], GATEWAY).usage
    assert (found.input_tokens, found.output_tokens) == (1000, 100)


def call(name, arguments, **more):
    return chunk({"tool_calls": [{"function": {"name": name, "arguments": arguments}, **more}]})


A, B = '{"q": "a"}', '{"q": "b"}'
STREAMS = {
    "one index and no ids": [call("search", A, index=0), call("search", B, index=0)],
    "no index, and empty ids": [call("search", A, id=""), call("search", B, id="")],
    "one id for both": [call("search", A, index=0, id="x"), call("search", B, index=0, id="x")],
    "objects": [call("search", {"q": "a"}, id="1"), call("search", {"q": "b"}, id="2")],
    "the name in every fragment": [
        *(call("search", piece, index=0) for piece in (A[:4], A[4:])),
        *(call("search", piece, index=1) for piece in (B[:4], B[4:])),
    ],
    "each finished call again": [
        *[call("search", A, index=0, id="1")] * 2,
        *[call("search", B, index=1, id="2")] * 2,
    ],
    "a new index for each fragment": [
        call("search", "", index=0, id="1"),
        call(None, A, index=1),
        call("search", B, index=2, id="2"),
    ],
}


@pytest.mark.parametrize("way", STREAMS)
def test_two_streamed_calls_stay_two(way, captured):
    chat_run([*STREAMS[way], chunk({}, "tool_calls")], GATEWAY, capture_content=True)
    asked = [span.attributes["gen_ai.tool.call.arguments"] for span in captured.tools]
    assert asked == [json.loads(A), json.loads(B)]


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    ],
    ids=["Mistral", "Databricks"],
)
@pytest.mark.parametrize("stream", [False, True])
def test_content_in_blocks(thought, stream, captured):
    blocks = [thought, {"type": "text", "text": "Yes."}]
    streamed = [*(chunk({"content": [block]}) for block in blocks), chunk({}, "stop")]
    chat_run(streamed if stream else completion(content=blocks), GATEWAY, capture_content=True)
    (message,) = captured.rounds[0].attributes["gen_ai.output.messages"]
    assert [(p["type"], p["content"]) for p in message["parts"]] == [
        ("reasoning", "Hm."),
        ("text", "Yes."),
    ]


def listed(model, provider):
    counts = genai_prices.Usage(input_tokens=1000, output_tokens=100)
    return float(genai_prices.calc_price(counts, model, provider_id=provider).total_price)


@pytest.mark.parametrize(
    ("url", "model", "more", "dollars"),
    [
        (OPENROUTER, "new/model", {"cost": 0.5}, 0.5),
        (OPENROUTER, "openai/gpt-4o", {"cost": 0}, 0),
        (
            OPENROUTER,
            "openai/gpt-4o",
            {"cost": 0.01, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}},
            0.21,
        ),
        (XAI, "grok-4", {"cost_in_usd_ticks": 25 * 10**8, "num_sources_used": 9}, 0.25),
        ("https://api.perplexity.ai", "sonar", {"cost": {"total_cost": 0.006}}, 0.006),
        (OPENROUTER, "openai/gpt-4o", {"cost": "much"}, listed("openai/gpt-4o", "openrouter")),
        (GEMINI, "gemma-4-31b-it", {}, 0),
        (GEMINI, "models/gemini-2.5-pro", {}, listed("gemini-2.5-pro", "google")),
        (GATEWAY, "gpt-4o", {}, listed("gpt-4o", "openai")),
        (GATEWAY, "anthropic/claude-sonnet-4.5", {}, listed("claude-sonnet-4-5", "anthropic")),
        (GATEWAY, "gemini-2.5-pro", {}, listed("gemini-2.5-pro", "google")),
        (GATEWAY, "openai/gpt-oss-120b", {}, None),
        (GATEWAY, "deepseek-chat", {}, None),
        ("https://eu.api.openai.com/v1", "gpt-5.4", {}, 1.1 * listed("gpt-5.4", "openai")),
        ("https://eu.api.openai.com/v1", "gpt-4o", {}, listed("gpt-4o", "openai")),
    ],
)
def test_cost(url, model, more, dollars, captured):
    run = chat_run(completion(model, used=usage(**more)), url)
    assert (run.cost, run.cost_is_complete) == (pytest.approx(dollars), dollars is not None)


def response_run(*output, **more):
    used = {"input_tokens": 1000, "output_tokens": 100}
    body = {"status": "completed", "model": "gpt-5", "output": output, "usage": used, **more}
    with roundtrace.run("one call") as run:
        client_for(body).responses.create(model="gpt-5", input="Hi")
    return run


@pytest.mark.parametrize(
    ("item", "more", "added", "is_complete"),
    [
        ("file_search_call", {}, 0.0025, True),
        ("web_search_call", {"tool_usage": {"web_search": {"num_requests": 3}}}, 0.03, True),
        ("mcp_call", {}, 0, True),
        ("code_interpreter_call", {}, 0, False),
        ("image_generation_call", {}, 0, False),
        ("not_yet_invented_call", {}, 0, False),
    ],
)
def test_hosted_tools(item, more, added, is_complete, captured):
    run = response_run({"type": item, "id": "1"}, **more)
    assert run.cost == pytest.approx(listed("gpt-5", "openai") + added)
    assert run.cost_is_complete == is_complete
    assert (
        captured.rounds[0].attributes.get("roundtrace.round.cost_is_complete", True) == is_complete
    )


def test_a_search_that_the_list_has_no_price_for_leaves_a_lower_bound(captured):
    run = chat_run(completion("grok-4", used=usage(num_sources_used=9)), XAI)
    assert (run.cost, run.cost_is_complete) == (pytest.approx(listed("grok-4", "x-ai")), False)


@pytest.mark.parametrize(("tier", "has_cost"), [("priority", True), ("flex", False)])
def test_a_tier_that_the_list_lacks(tier, has_cost, model, clients, captured):
    used = {"inputTokens": 1000, "outputTokens": 100}
    model.plays(Turn(body={"stopReason": "end_turn", "usage": used, "serviceTier": {"type": tier}}))
    model.strict = False
    with roundtrace.run("tiered") as run:
        clients.get("bedrock").converse(modelId="us.amazon.nova-pro-v1:0", messages=[])
    assert (run.cost is not None, run.cost_is_complete) == (has_cost, False)


@pytest.mark.parametrize(("profile", "factor"), [("global", 1), ("us", 1.1)])
def test_bedrocks_profile_sets_the_price_though_the_reply_names_the_bare_model(
    profile, factor, model, clients, captured
):
    used = {"input_tokens": 1000, "output_tokens": 100}
    model.plays(Turn(body={"model": "claude-sonnet-4-5-20250929", "content": [], "usage": used}))
    name = f"{profile}.anthropic.claude-sonnet-4-5-20250929-v1:0"
    with roundtrace.run("bedrock") as run:
        clients.get("anthropic_bedrock").messages.create(model=name, max_tokens=9, messages=ASK)
    assert run.cost == pytest.approx(0.0045 * factor)


def test_anthropics_us_only_inference(captured):
    used = {"input_tokens": 1000, "output_tokens": 100, "inference_geo": "us"}
    client = client_for({"content": [], "usage": used}, "https://api.anthropic.com", anthropic)
    with roundtrace.run("in the US") as run:
        client.messages.create(model="claude-sonnet-4-6", max_tokens=9, messages=ASK)
    assert run.cost == pytest.approx(0.0045 * 1.1)


def test_geminis_audio_with_cached_text_and_no_output_count(model, clients, captured):
    used = {"promptTokenCount": 1000, "cachedContentTokenCount": 600}
    used["promptTokensDetails"] = [
        {"modality": "TEXT", "tokenCount": 700},
        {"modality": "AUDIO", "tokenCount": 300},
    ]
    used["cacheTokensDetails"] = [{"modality": "TEXT", "tokenCount": 600}]
    model.plays(Turn(body={"candidates": [{"finishReason": "STOP"}], "usageMetadata": used}))
    with roundtrace.run("listener") as run:
        clients.get("google").models.generate_content(model="gemini-3-flash-preview", contents="Hi")
    assert run.cost == pytest.approx((100 * 0.5 + 600 * 0.05 + 300 * 1) / 1e6)


def streaming(body):
    last = [{"id": "r", "choices": [], "usage": usage()}] * ("stream_options" in body)
    return [chunk({"content": "Hi"}), chunk({}, "stop"), *last]


@pytest.mark.parametrize(
    ("url", "setting", "asks"),
    [
        (OPENAI, None, True),
        (GEMINI, None, True),
        ("http://localhost:11434/v1", None, True),
        (OPENAI, False, False),
        ("https://api.mistral.ai/v1", None, False),
        (GATEWAY, None, False),
        (GATEWAY, True, True),
    ],
)
@pytest.mark.parametrize("way", ["chunks", "lines", "raw"])
def test_where_a_stream_is_asked_for_its_usage(way, url, setting, asks, captured, caplog):
    sent, request = [], {"model": "gpt-4o", "messages": ASK, "stream": True}
    completions = client_for(streaming, url, sent=sent).chat.completions
    with roundtrace.run("streaming", stream_usage=setting) as run:
        for _ in range(2):
            if way == "chunks":
                assert len([c.choices[0] for c in completions.create(**request)]) == 2
                continue
            with completions.with_streaming_response.create(**request) as response:
                raw = response.http_response.iter_raw
                assert "usage" not in str(list(raw() if way == "raw" else response.iter_lines()))
    assert ("stream_options" in sent[0], run.usage.known) == (asks, asks)
    assert caplog.text.count("pass stream_usage=True") == (not asks and setting is None)


@pytest.mark.parametrize(("version", "asks"), [("2024-02-01", False), ("2024-10-21", True)])
def test_azure_is_asked_only_in_versions_that_take_the_option(version, asks, captured):
    sent, httpx = [], httpx_of(openai)
    transport = httpx.MockTransport(lambda r: sent.append(r.content) or httpx.Response(200))
    client = openai.AzureOpenAI(
        api_key="fake",
        api_version=version,
        azure_endpoint="https://shop.openai.azure.com",
        http_client=httpx.Client(transport=transport),
    )
    with roundtrace.run("streaming"):
        list(client.chat.completions.create(model="mine", messages=ASK, stream=True))
    assert (b"stream_options" in sent[0]) == asks


def test_tools_of_one_name_in_two_namespaces_are_no_repeat(captured):
    item = {"type": "function_call", "name": "list", "arguments": "{}"}
    response_run(*(item | {"call_id": name, "namespace": name} for name in ("crm", "billing")))
    assert [span.attributes["roundtrace.tool.repeat_count"] for span in captured.tools] == [1, 1]
