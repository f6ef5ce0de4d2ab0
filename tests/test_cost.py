"""Usage in its parts, and what it costs."""

import random

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot
from support.wire import Turn

import roundtrace
from roundtrace import Price, Usage

CLAUDE = {
    "model": "claude-sonnet-4-5",
    "max_tokens": 99,
    "messages": [{"role": "user", "content": "Hi"}],
}


@pytest.fixture(autouse=True)
def no_own_prices():
    yield
    roundtrace.set_prices({})


def claude_run(model, clients, usage, answered_by=CLAUDE["model"]):
    model.plays(
        Turn(
            body={
                "model": answered_by,
                "content": [],
                "stop_reason": "end_turn",
                "usage": usage,
            }
        )
    )
    with roundtrace.run("priced") as run:
        clients.get("anthropic").beta.messages.create(**CLAUDE)
    return run


def test_each_part_of_anthropics_input_is_priced_once(model, clients, captured):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 900, "cache_creation_input_tokens": 90}
    usage |= {"cache_creation": {"ephemeral_1h_input_tokens": 30}, "output_tokens": 20}
    run = claude_run(model, clients, usage)
    assert run.usage == Usage(1000, 20, 900, 90)
    assert run.cost == pytest.approx((10 * 3 + 900 * 0.3 + 60 * 3.75 + 30 * 6 + 20 * 15) / 1e6)
    assert captured.total("roundtrace.cost") == run.cost
    assert captured.total("gen_ai.client.inference.usage.cache_read.input_tokens") == 900
    assert captured.rounds[0].attributes["gen_ai.usage.cache_write.input_tokens"] == 90


def test_web_searches_are_billed(model, clients, captured):
    usage = {"input_tokens": 0, "output_tokens": 0, "server_tool_use": {"web_search_requests": 2}}
    assert claude_run(model, clients, usage).cost == pytest.approx(0.02)


def test_compaction_and_an_advisor_are_added_each_at_its_own_price(model, clients, captured):
    steps = [
        {"type": "compaction", "input_tokens": 1000, "output_tokens": 100},
        {
            "type": "advisor_message",
            "model": "claude-haiku-4-5",
            "input_tokens": 500,
            "output_tokens": 50,
        },
        {"type": "message", "input_tokens": 10, "output_tokens": 1},
    ]
    run = claude_run(model, clients, {"input_tokens": 10, "output_tokens": 1, "iterations": steps})
    assert run.usage == Usage(1510, 151)
    assert run.cost == pytest.approx((1010 * 3 + 101 * 15 + 500 * 1 + 50 * 5) / 1e6)


def test_geminis_thoughts_are_output_and_its_audio_has_its_own_price(model, clients, captured):
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 20, "thoughtsTokenCount": 500}
    usage["promptTokensDetails"] = [
        {"modality": "TEXT", "tokenCount": 30},
        {"modality": "AUDIO", "tokenCount": 70},
    ]
    model.plays(Turn(body={"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage}))
    with roundtrace.run("thinker") as run:
        clients.get("google").models.generate_content(model="gemini-2.5-flash-lite", contents="Hi")
    assert run.usage == Usage(100, 520, reasoning_tokens=500)
    assert run.cost == pytest.approx((30 * 0.1 + 70 * 0.3 + 520 * 0.4) / 1e6)
    inputs = captured.metrics["gen_ai.client.inference.usage.input_tokens"]
    assert {p.attributes["gen_ai.token.modality"]: p.value for p in inputs} == {
        "text": 30,
        "audio": 70,
    }


def test_the_service_tier_sets_the_price(model, clients, captured):
    usage, costs = {"input_tokens": 1000, "output_tokens": 0}, []
    for tier in ("default", "flex"):
        model.plays(
            Turn(
                body={"status": "completed", "model": "gpt-5", "service_tier": tier, "usage": usage}
            )
        )
        with roundtrace.run("tiered") as run:
            clients.get("openai").responses.create(model="gpt-5", input="Hi")
        costs.append(run.cost)
    assert costs == pytest.approx([0.00125, 0.000625])


def manual_cost(provider, model, usage):
    with roundtrace.run("manual") as run, run.round(provider=provider, model=model) as round_:
        round_.finish(usage=usage)
    return run.cost


def test_an_unknown_model_has_no_cost_rather_than_zero(captured):
    assert manual_cost("openai", "no-such-model", Usage(10, 1)) is None
    assert manual_cost("ollama", "gpt-4o", Usage(10, 1)) is None
    assert not any("cost_usd" in name for span in captured.spans for name in span.attributes)
    assert "roundtrace.cost" not in captured.metrics


def test_own_prices_come_first(captured):
    roundtrace.set_prices({"M1": Price(input=2, output=10, cache_read=1), "gpt-4o": Price(0, 0)})
    assert manual_cost("acme", "m1", Usage(1000, 100, 400, 100)) == pytest.approx(0.0026)
    assert manual_cost("openai", "gpt-4o", Usage(1000, 100)) == 0
    with pytest.raises(ValueError, match="m2"):
        roundtrace.set_prices({"m2": (1, 2)})


def random_counts(rng):
    read, written, hour = (rng.choice([0, 150_000, 777]) for _ in range(3))
    return rng.choice([0, 50_000, 200_000, 200_001, 272_001]), read, written, hour


def listed_cost(provider, model, fresh, read, written, hour):
    counts = genai_prices.Usage(
        input_tokens=fresh + read + written + hour, output_tokens=321, cache_read_tokens=read,
        cache_write_tokens=written + hour, cache_write_1h_tokens=hour,
    )  # fmt: skip
    return float(genai_prices.calc_price(counts, model, provider_id=provider).total_price)


def test_our_arithmetic_agrees_with_the_library_on_every_listed_model(captured):
    rng, compared = random.Random(3), 0
    for provider in get_snapshot().providers:
        for info in provider.models:
            fresh, read, written, _ = random_counts(rng)
            usage = Usage(fresh + read + written, 321, read, written)
            if (cost := manual_cost(provider.id, info.id, usage)) is not None:
                compared += 1
                expected = listed_cost(provider.id, info.id, fresh, read, written, 0)
                assert cost == pytest.approx(expected), info.id
    assert compared > 1000


def test_the_same_with_writes_to_the_hour_long_cache(model, clients, captured):
    rng, compared = random.Random(3), 0
    (anthropic,) = [provider for provider in get_snapshot().providers if provider.id == "anthropic"]
    for info in anthropic.models * 4:
        if anthropic.find_model(info.id) is None:
            continue
        fresh, read, written, hour = random_counts(rng)
        usage = {"input_tokens": fresh, "output_tokens": 321, "cache_read_input_tokens": read}
        usage["cache_creation_input_tokens"] = written + hour
        usage["cache_creation"] = {"ephemeral_1h_input_tokens": hour}
        expected = listed_cost("anthropic", info.id, fresh, read, written, hour)
        assert claude_run(model, clients, usage, info.id).cost == pytest.approx(expected), info.id
        compared += 1
    assert compared > 40


@pytest.mark.parametrize(
    ("name", "dollars"), [("gemini-3-pro-preview", 2 * 0.014), ("gemini-2.5-flash", 0.035)]
)
def test_geminis_searches_are_billed(name, dollars, model, clients, captured):
    candidate = {"finishReason": "STOP", "groundingMetadata": {"webSearchQueries": ["a", "b"]}}
    usage = {"promptTokenCount": 0, "candidatesTokenCount": 0}
    model.plays(
        Turn(body=[{"candidates": [candidate], "usageMetadata": usage, "modelVersion": name}])
    )
    with roundtrace.run("grounded") as run:
        list(clients.get("google").models.generate_content_stream(model=name, contents="Hi"))
    assert run.cost == pytest.approx(dollars)


@pytest.mark.parametrize("details", [None, {"reasoning_tokens": 500}])
def test_reasoning_that_shows_only_in_the_total_is_output(details, model, clients, captured):
    usage = {
        "prompt_tokens": 10,
        "completion_tokens": 20,
        "total_tokens": 530,
        "completion_tokens_details": details,
    }
    model.plays(Turn(body={"choices": [{"finish_reason": "stop"}], "usage": usage}))
    with roundtrace.run("compatible") as run:
        clients.get("openai").chat.completions.create(model="m1", messages=[])
    assert run.usage == Usage(10, 520, reasoning_tokens=500)
