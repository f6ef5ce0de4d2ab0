"""What a run records of an ordinary loop."""

import asyncio
import gc
import gzip
import json
import random
import threading
import time
from contextlib import suppress

import anthropic
import openai
import pydantic
import pytest
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from support import wire
from support.clients import httpx_of, settled
from support.loops import LOOPS, ONE_PER_API, make_loop
from support.model import Raw
from support.wire import Turn, calling

import roundtrace
from roundtrace._hooks.endpoints import endpoint_at

USER = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "gpt-4o", "messages": USER}
CLAUDE = {"model": "claude-sonnet-4-5", "max_tokens": 99, "messages": USER}


def outcome(span):
    return span.attributes["roundtrace.round.outcome"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_one_decorator_gives_one_trace(name, stream, is_async, model, clients, captured):
    model.plays(Turn(calls=[("search", {"query": "a"}), ("fetch", {})]), calling(query="b"), Turn())
    loop = make_loop(clients, name, stream=stream, is_async=is_async)
    clients.run(roundtrace.agent(loop.run, name="research")(lambda *_: "found"))

    (run,) = captured.runs
    assert {span.trace_id for span in captured.spans} == {run.trace_id}
    assert {span.parent_id for span in captured.rounds + captured.tools} == {run.span_id}
    assert [outcome(span) for span in captured.rounds] == ["tool_calls", "tool_calls", "answer"]
    assert [span.name for span in captured.tools] == [
        f"execute_tool {n}" for n in ("search", "fetch", "search")
    ]
    first, second = captured.rounds[:2]
    for tool in captured.tools[:2]:
        assert tool.attributes["roundtrace.tool.inferred"] is True
        assert tool.attributes["roundtrace.tool.outcome"] == (
            "ok" if loop.flags_errors else "unknown"
        )
        assert first.end_ns <= tool.start_ns <= tool.end_ns <= second.start_ns
    assert (
        sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in captured.spans) == 300
    )
    assert run.attributes["roundtrace.run.output_tokens"] == 60
    assert captured.total("gen_ai.client.inference.usage.output_tokens") == 60
    assert captured.total("roundtrace.tool_calls", {"gen_ai.tool.name": "search"}) == 2
    assert captured.total("gen_ai.invoke_agent.inference_calls") == 3
    assert captured.total("gen_ai.invoke_agent.tool_calls") == 3


def test_the_whole_of_each_span(model, clients, captured):
    model.plays(calling(query="a"))
    with roundtrace.run("research", conversation_id="c1"):
        clients.get("openai").chat.completions.create(
            **CHAT, temperature=1, top_p=0.5, max_completion_tokens=9, stop="END", seed=4, n=1,
            reasoning_effort="low", response_format={"type": "json_object"},
        )  # fmt: skip
    common = {"gen_ai.agent.name": "research", "gen_ai.conversation.id": "c1"}
    cost = pytest.approx(100 * 2.5e-6 + 20 * 10e-6)
    assert [span.name for span in captured.spans] == [
        "invoke_agent research",
        "chat gpt-4o",
        "execute_tool search",
    ]
    assert [span.attributes for span in captured.spans] == [
        common | {
            "gen_ai.operation.name": "invoke_agent",
            "roundtrace.run.outcome": "completed",
            "roundtrace.run.rounds": 1,
            "roundtrace.run.input_tokens": 100,
            "roundtrace.run.output_tokens": 20,
            "roundtrace.run.cost_usd": cost,
            "roundtrace.run.total_input_tokens": 100,
            "roundtrace.run.total_output_tokens": 20,
            "roundtrace.run.total_cost_usd": cost,
            "roundtrace.run.cost_is_complete": True,
            "roundtrace.run.model_refusals": 0,
            "roundtrace.run.tool_refusals": 0,
            "roundtrace.run.repeat_notices": 0,
        },
        common | {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "openai",
            "server.address": "127.0.0.1",
            "server.port": model.port,
            "gen_ai.request.model": "gpt-4o",
            "gen_ai.request.temperature": 1.0,
            "gen_ai.request.top_p": 0.5,
            "gen_ai.request.max_tokens": 9,
            "gen_ai.request.stop_sequences": ["END"],
            "gen_ai.request.seed": 4,
            "gen_ai.request.reasoning.level": "low",
            "gen_ai.output.type": "json",
            "gen_ai.response.id": "reply_0",
            "gen_ai.response.model": "gpt-4o",
            "gen_ai.response.finish_reasons": ["tool_calls"],
            "gen_ai.usage.input_tokens": 100,
            "gen_ai.usage.output_tokens": 20,
            "roundtrace.round.index": 0,
            "roundtrace.round.outcome": "tool_calls",
            "roundtrace.round.tool_calls": ["search"],
            "roundtrace.round.cost_usd": cost,
        },
        common | {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "search",
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": "call_0_0",
            "roundtrace.tool.inferred": True,
            "roundtrace.tool.outcome": "unknown",
            "roundtrace.tool.repeat_count": 1,
        },
    ]  # fmt: skip
    (duration,) = captured.metrics["gen_ai.client.inference.duration"]
    assert duration.value == pytest.approx(
        (captured.rounds[0].end_ns - captured.rounds[0].start_ns) / 1e9
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ONE_PER_API)
@pytest.mark.parametrize("ending", ["refusal", "truncated"])
def test_refusal_and_truncation(name, stream, ending, model, clients, captured):
    model.plays(Turn(**{ending: True}))
    clients.run(roundtrace.agent(make_loop(clients, name, stream=stream).run)(None))
    (round_,), refused = captured.rounds, ending == "refusal"
    assert (outcome(round_), round_.failed) == (ending, False)
    assert ("roundtrace.round.refusal_reason" in round_.attributes) == refused
    assert captured.runs[0].attributes["roundtrace.run.model_refusals"] == refused
    assert captured.total("roundtrace.rounds", {"roundtrace.round.outcome": ending}) == 1


def response(**fields):
    return {"id": "r", "model": "gpt-4o", "output": [], **fields}


FALLBACK = {
    "type": "fallback",
    "from": {"model": "claude-opus-4-5"},
    "to": {"model": "claude-haiku-4-5"},
}


@pytest.mark.parametrize(
    ("name", "turn", "expected", "reason"),
    [
        ("chat", Turn(status=400, error={"code": "content_filter"}), "refusal", "content_filter"),
        (
            "chat",
            Turn(status=400, error={"innererror": {"code": "ResponsibleAIPolicyViolation"}}),
            "refusal",
            "content_filter",
        ),
        (
            "chat",
            Turn(
                status=400, error={"code": "invalid_prompt", "message": "against our usage policy"}
            ),
            "refusal",
            "prompt_blocked",
        ),
        ("chat", Turn(status=400, error={"code": "invalid_prompt"}), "error", None),
        ("chat", Turn(status=503), "error", None),
        (
            "chat",
            Turn(body={"choices": None, "usage": None, "error": {"code": 502}}),
            "error",
            None,
        ),
        (
            "responses",
            Turn(status=400, error={"code": "cyber_policy"}),
            "refusal",
            "content_filter",
        ),
        (
            "responses",
            Turn(
                body=response(status="incomplete", incomplete_details={"reason": "content_filter"})
            ),
            "refusal",
            "content_filter",
        ),
        (
            "responses",
            Turn(body=response(status="incomplete", incomplete_details={"reason": "steered"})),
            "answer",
            None,
        ),
        (
            "responses",
            Turn(body=response(status="failed", error={"code": "bio_policy"})),
            "refusal",
            "content_filter",
        ),
        (
            "responses",
            Turn(body=response(status="failed", error={"code": "server_error"})),
            "error",
            None,
        ),
        (
            "messages",
            Turn(status=400, error={"message": "Output blocked by content filtering policy"}),
            "refusal",
            "content_filter",
        ),
        ("messages", Turn(status=529), "error", None),
        (
            "messages",
            Turn(body={"content": [FALLBACK], "stop_reason": "end_turn"}),
            "refusal",
            "fallback",
        ),
        ("messages", Turn(body={"content": [], "stop_reason": "server_timeout"}), "error", None),
        (
            "gemini",
            Turn(body={"promptFeedback": {"blockReason": "JAILBREAK"}}),
            "refusal",
            "prompt_blocked",
        ),
        (
            "gemini",
            Turn(body={"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}),
            "error",
            None,
        ),
    ],
)
def test_other_structured_signals(name, turn, expected, reason, model, clients, captured):
    model.plays(turn)
    # The loop itself may trip over an empty reply.
    with suppress(openai.APIError, anthropic.APIError, TypeError), roundtrace.run("signals"):
        clients.run(make_loop(clients, name).run(None))
    (round_,) = captured.rounds
    assert (outcome(round_), round_.attributes.get("roundtrace.round.refusal_reason")) == (
        expected,
        reason,
    )


class Answer(pydantic.BaseModel):
    value: int


@pytest.mark.parametrize(
    ("client", "parse"),
    [
        ("openai", lambda c: c.chat.completions.parse(**CHAT, response_format=Answer)),
        ("openai", lambda c: c.responses.parse(model="gpt-4o", input="Hi", text_format=Answer)),
        ("anthropic", lambda c: c.messages.parse(**CLAUDE, output_format=Answer)),
    ],
)
def test_usage_survives_a_parser_that_raises(client, parse, model, clients, captured):
    model.plays(Turn('{"value": ', truncated=True), Turn("not JSON"))
    with roundtrace.run("parser") as run:
        for _ in range(2):
            with suppress(Exception):
                parse(clients.get(client))
    assert run.usage.input_tokens == 200
    assert [outcome(span) for span in captured.rounds] == ["truncated", "error"]


def test_retries_are_one_round(model, clients, captured):
    model.plays(Turn(status=500), Turn())
    with roundtrace.run("retry"):
        clients.get("openai").with_options(max_retries=1).chat.completions.create(**CHAT)
    assert len(model.requests) == 2
    assert [(outcome(span), span.failed) for span in captured.rounds] == [("answer", False)]


def test_other_endpoints_and_calls_outside_a_run_are_not_rounds(model, clients, captured):
    with roundtrace.run("counting"):
        assert (
            clients.get("anthropic")
            .messages.count_tokens(model="claude-sonnet-4-5", messages=USER)
            .input_tokens
            == 5
        )
    clients.get("openai").chat.completions.create(**CHAT)
    assert [span.name for span in captured.spans] == ["invoke_agent counting"]


@pytest.mark.parametrize(
    ("client", "create"),
    [
        ("openai", lambda c, given: c.chat.completions.create(model="gpt-4o", messages=given)),
        ("anthropic", lambda c, given: c.messages.create(**CLAUDE | {"messages": given})),
    ],
)
def test_messages_given_as_a_generator_still_reach_the_provider(
    client, create, model, clients, captured
):
    def failing():
        yield USER[0]
        raise KeyError("the caller's own")

    with roundtrace.run("lazy", capture_content=True):
        create(clients.get(client), (message for message in USER))
        with pytest.raises(KeyError, match="own"):
            create(clients.get(client), failing())
    assert model.requests[0].body["messages"] == USER
    assert (
        captured.rounds[0].attributes["gen_ai.input.messages"][0]["parts"][0]["content"] == "Hello"
    )


def test_tool_call_deltas_without_an_index(model, clients, captured):
    def chunk(finish=None, **call):
        delta = {"tool_calls": [{"index": None, **call}]} if call else {}
        return {
            "id": "c",
            "choices": [{"index": 0, "delta": delta, "finish_reason": finish}],
            "usage": None,
        }

    chunks = [
        {"id": "", "choices": None},
        chunk(id="a", function={"name": "search", "arguments": '{"query"'}),
        chunk(function={"arguments": ': "x"}'}),
        chunk(id="b", function={"name": "fetch", "arguments": "{}"}),
        chunk("tool_calls"),
    ]
    model.plays(Turn(body=chunks))
    with roundtrace.run("odd") as run:
        seen = list(clients.get("openai").chat.completions.create(**CHAT, stream=True))
    assert [item.to_dict() for item in seen] == chunks
    assert (run.count_of("search", {"query": "x"}), run.count_of("fetch")) == (1, 1)


def test_a_stream_that_ends_without_a_finish_reason_is_an_error(model, clients, captured):
    model.plays(Turn(body=wire.messages(Turn(), CLAUDE, True)[:3]))
    with roundtrace.run("cut"):
        list(clients.get("anthropic").messages.create(**CLAUDE, stream=True))
    attributes = captured.rounds[0].attributes
    assert (attributes["error.type"], attributes["gen_ai.response.finish_reasons"]) == (
        "incomplete_reply",
        ["error"],
    )


def test_time_to_first_chunk_needs_real_output(model, clients, captured):
    model.plays(Turn(""))
    with roundtrace.run("silent"):
        list(clients.get("openai").chat.completions.create(**CHAT, stream=True))
    assert "gen_ai.response.time_to_first_chunk" not in captured.rounds[0].attributes


@pytest.mark.parametrize("name", ["chat", "gemini"])
def test_a_returned_stream_keeps_its_round_and_its_run_open(name, model, clients, captured):
    @roundtrace.agent(stream_usage=True)
    def reply():
        if name == "gemini":
            return clients.get("google").models.generate_content_stream(
                model="gemini-2.5-flash", contents="Hi"
            )
        return clients.get("openai").chat.completions.create(**CHAT, stream=True)

    stream = reply()
    next(stream)
    assert not captured.spans
    list(stream)
    assert captured.runs[0].attributes["roundtrace.run.output_tokens"] == 20
    assert captured.runs[0].end_ns >= captured.rounds[0].end_ns


def test_reading_on_after_a_break(model, clients, captured):
    with roundtrace.run("resumed") as run:
        stream = clients.get("anthropic").messages.create(**CLAUDE, stream=True)
        for _ in stream:
            break
        assert run.usage.output_tokens == run.last_round_usage.output_tokens == 3
        list(stream)
    assert run.usage.output_tokens == 20
    assert outcome(captured.rounds[0]) == "answer"


def test_a_loop_that_leaves_each_stream_at_its_finish_reason(model, clients, captured):
    model.plays(calling(query="a"), Turn())
    streams, messages = [], list(USER)
    with roundtrace.run("hasty"):
        for _ in range(2):
            streams.append(
                clients.get("openai").chat.completions.create(
                    model="gpt-4o", messages=messages, stream=True
                )
            )
            for chunk in streams[-1]:
                if chunk.choices[0].finish_reason:
                    break
            call = {
                "id": "call_0_0",
                "type": "function",
                "function": {"name": "search", "arguments": "{}"},
            }
            messages += [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "call_0_0", "content": "x"},
            ]
    assert [outcome(span) for span in captured.rounds] == ["tool_calls", "answer"]
    assert captured.tools[0].end_ns <= captured.rounds[1].start_ns


def test_a_cancelled_run_keeps_its_usage_and_cost(model, clients, captured):
    client, runs = clients.get("anthropic", True), []

    @roundtrace.agent
    async def work():
        runs.append(roundtrace.current_run())
        await client.messages.create(**CLAUDE)
        stream = await client.messages.create(**CLAUDE, stream=True)
        async for _ in stream:
            asyncio.current_task().cancel()
            await asyncio.sleep(1)

    with pytest.raises(asyncio.CancelledError):
        clients.run(work())
    assert runs[0].usage == roundtrace.Usage(200, 23)
    assert runs[0].cost == pytest.approx(200 * 3e-6 + 23 * 15e-6)
    assert captured.runs[0].attributes["roundtrace.run.outcome"] == "cancelled"
    assert not any(span.failed for span in captured.spans)


def test_a_stream_collected_inside_the_sdks_lock_does_not_deadlock(model, clients, captured):
    exporter = InMemorySpanExporter()
    captured.tracer_provider.add_span_processor(SimpleSpanProcessor(exporter))
    with roundtrace.run("collected"):
        cycle = [clients.get("openai").chat.completions.create(**CHAT, stream=True)]
    cycle.append(cycle)
    gc.disable()
    try:
        del cycle
        # The exporter reads this under its lock, as if an allocation had set off the collector.
        collecting = (span for _ in [0] for span in (gc.collect(), ())[1])
        collect = threading.Thread(target=exporter.export, args=(collecting,), daemon=True)
        collect.start()
        collect.join(5)
    finally:
        gc.enable()
    assert not collect.is_alive()
    for _ in range(500):
        if captured.runs:
            break
        threading.Event().wait(0.01)
    assert outcome(captured.rounds[0]) == "cancelled"


class TestStreamUsage:
    def read(self, client, style):
        completions = client.chat.completions
        if style == "stream":
            return [chunk.to_dict() for chunk in completions.create(**CHAT, stream=True)]
        if style == "raw":
            return [
                c.to_dict()
                for c in completions.with_raw_response.create(**CHAT, stream=True).parse()
            ]
        with completions.with_streaming_response.create(**CHAT, stream=True) as raw:
            return list(raw.iter_lines())

    @pytest.mark.parametrize("style", ["stream", "raw", "lines"])
    def test_the_extra_chunk_is_hidden(self, style, model, clients, captured):
        untraced = self.read(clients.get("openai"), style)
        model.reset()
        with roundtrace.run("asks", stream_usage=True) as run:
            assert self.read(clients.get("openai"), style) == untraced
        assert run.usage.output_tokens == 20

    def test_a_caller_who_asked_still_gets_it(self, model, clients, captured):
        with roundtrace.run("asks", stream_usage=True):
            create = clients.get("openai").chat.completions.create
            assert list(create(**CHAT, stream=True, stream_options={"include_usage": True}))[
                -1
            ].usage

    def test_without_it_usage_is_unknown_and_counted(self, model, clients, captured):
        with roundtrace.run("silent") as run:
            self.read(clients.get("openai"), "stream")
        assert (run.usage, run.cost, run.has_recorded_round) == (roundtrace.Usage(), None, True)
        assert captured.total("roundtrace.unknown_usage_rounds") == 1
        assert captured.runs[0].attributes["roundtrace.run.unpriced_rounds"] == 1


def test_a_background_response_is_one_round_however_often_it_is_polled(model, clients, captured):
    done = wire.responses(Turn(reply_id="r"), CHAT, False)
    model.plays(
        Turn(body=response(status="queued")),
        Turn(status=500),
        Turn(body=response(status="in_progress")),
        Turn(body=done),
    )
    responses = clients.get("openai").responses
    with roundtrace.run("patient") as run:
        responses.create(model="gpt-4o", input="Hi", background=True)
        with pytest.raises(openai.InternalServerError):
            responses.retrieve("r")
        assert [responses.retrieve("r").status for _ in range(3)] == [
            "in_progress",
            "completed",
            "completed",
        ]
    assert [outcome(span) for span in captured.rounds] == ["answer"]
    assert run.usage.input_tokens == 100


def test_a_background_response_that_nobody_waits_for(model, clients, captured):
    model.plays(Turn(body=response(status="queued")))
    with roundtrace.run("impatient"):
        clients.get("openai").responses.create(model="gpt-4o", input="Hi", background=True)
    assert [outcome(span) for span in captured.rounds] == ["cancelled"]
    assert captured.runs


def test_a_reply_that_is_not_json(model, clients, captured):
    model.plays(Raw(200, "text/html", b"<h1>Gateway</h1>"))
    with roundtrace.run("proxy"):
        assert clients.get("openai").chat.completions.create(**CHAT) == "<h1>Gateway</h1>"
    assert outcome(captured.rounds[0]) == "error"


@pytest.mark.parametrize("encoding", [None, "gzip"])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_passed_on_undecoded(stream, is_async, encoding, model, clients, captured):
    reply = wire.chat(Turn(), {**CHAT, "stream_options": {"include_usage": True}}, stream)
    kind, frames = (
        wire.encode_stream("chat", reply)
        if stream
        else ("application/json", [json.dumps(reply).encode()])
    )
    sent = gzip.compress(b"".join(frames)) if encoding else b"".join(frames)
    model.plays(Raw(200, kind, sent, encoding))
    create = clients.get("openai", is_async).chat.completions.with_streaming_response.create

    async def read_async():
        async with create(**CHAT, stream=stream) as response:
            return [piece async for piece in response.http_response.aiter_raw(7)]

    def read():
        with create(**CHAT, stream=stream) as response:
            return list(response.http_response.iter_raw(7))

    pieces = clients.run(
        settled(roundtrace.agent(read_async if is_async else read, stream_usage=True)())
    )
    assert b"".join(pieces) == sent
    (round_,) = captured.rounds
    assert (outcome(round_), round_.attributes["gen_ai.usage.input_tokens"]) == ("answer", 100)


def test_a_long_run_is_counted_exactly_while_it_is_open(captured):
    rng, inputs = random.Random(1), 0
    with roundtrace.run("long") as run:
        for done in range(1, 201):
            usage = roundtrace.Usage(rng.choice([None, 0, 7]), None, rng.choice([None, 0]))
            with run.round(provider="acme") as round_:
                round_.finish(usage=usage)
            inputs += usage.input_tokens or 0
            if done > 20 and rng.random() < 0.1:
                assert run.usage == roundtrace.Usage(inputs, None, 0)
                assert captured.total("roundtrace.rounds") == done
                assert captured.total("gen_ai.client.inference.usage.input_tokens") == inputs
    assert captured.runs[0].attributes["roundtrace.run.input_tokens"] == inputs


def test_listeners_hear_of_every_round_and_cannot_break_it(model, clients, captured, faults):
    heard = []

    def listen(info):
        heard.append(
            (info.index, info.outcome, info.usage.input_tokens, info.tool_calls, type(info.error))
        )
        clients.get("anthropic").messages.create(**CLAUDE)  # not a round, or this would never end
        raise RuntimeError("the listener's own fault")

    turns = iter([calling(), Turn(status=500)])
    model.plays(lambda request: next(turns) if request.api == "chat" else Turn())
    with (
        pytest.raises(openai.InternalServerError),
        roundtrace.run("heard", on_round_started=listen, on_round_ended=listen),
    ):
        clients.run(make_loop(clients, "chat").run(lambda *_: "x"))
    assert heard == [
        (0, None, None, (), type(None)),
        (0, "tool_calls", 100, ("search",), type(None)),
        (1, None, None, (), type(None)),
        (1, "error", None, (), openai.InternalServerError),
    ]
    assert len(faults.take()) == 4


def test_an_unsampled_trace_is_still_counted_and_guarded(model, clients):
    model.plays(lambda request: calling() if request.tools_allowed else Turn())
    with (
        roundtrace.testing.capture(sampler=ALWAYS_OFF) as captured,
        roundtrace.run("quiet", max_tool_rounds=3),
    ):
        clients.run(make_loop(clients, "chat").run(lambda *_: "x"))
    assert not captured.spans
    assert captured.total("roundtrace.rounds") == 4
    assert captured.total("roundtrace.guard.events") == 4
    assert captured.total("roundtrace.runs", {"roundtrace.run.outcome": "round_limit"}) == 1


def test_series_stay_bounded_whatever_the_model_invents(captured):
    def answer(request):
        serial = next(serials)
        body = wire.chat(
            Turn(calls=[(f"made_up_{serial}", {})] * 3, ids=["a", "b", "c"]), CHAT, False
        )
        return httpx.Response(200, json=body | ({"model": None} if serial % 2 else {}))

    serials, httpx = iter(range(1000)), httpx_of(openai)
    client = openai.OpenAI(
        api_key="fake", http_client=httpx.Client(transport=httpx.MockTransport(answer))
    )
    for _ in range(1000):
        with roundtrace.run("inventive"):
            client.chat.completions.create(**CHAT)
    metrics = captured.metrics
    assert max(len(points) for points in metrics.values()) == 2
    assert "made_up" not in str(metrics)
    assert captured.total("roundtrace.tool_calls", {"gen_ai.tool.name": "_OTHER"}) == 3000


def test_a_counter_has_a_largest_number_of_series_and_loses_nothing(captured):
    with roundtrace.run("many") as run:
        for serial in range(2100):
            with run.round(provider="acme", model=f"m{serial}"):
                pass
    assert len(captured.metrics["roundtrace.rounds"]) == 2000
    assert captured.total("roundtrace.rounds") == 2100


@pytest.mark.parametrize(
    ("url", "provider"),
    [
        ("https://api.openai.com/v1/", "openai"),
        ("https://team.openai.azure.com/openai/v1/", "azure.ai.openai"),
        ("https://api.groq.com/openai/v1/", "groq"),
        ("https://api.mistral.ai/v1/", "mistral"),
        ("https://api.x.ai/v1/", "x_ai"),
        ("https://generativelanguage.googleapis.com/v1beta/openai/", "gcp.gemini"),
        ("https://us-east5-aiplatform.googleapis.com/v1/", "gcp.vertex_ai"),
        ("https://bedrock-mantle.us-east-1.api.aws/v1/", "aws.bedrock"),
        ("http://localhost:11434/v1/", "ollama"),
        ("https://notx.ai/v1/", "openai"),
    ],
)
def test_provider_by_host(url, provider):
    assert endpoint_at(url, "openai").provider == provider


def test_provider_by_client_behind_a_proxy(model, clients, captured):
    with roundtrace.run("clouds"):
        clients.get("azure").chat.completions.create(**CHAT)
        for name in ("anthropic", "anthropic_bedrock", "anthropic_vertex"):
            clients.get(name).messages.create(**CLAUDE)
        clients.get("vertex").models.generate_content(model="gemini-2.5-flash", contents="Hi")
    providers = [span.attributes["gen_ai.provider.name"] for span in captured.rounds]
    assert providers == [
        "azure.ai.openai",
        "anthropic",
        "aws.bedrock",
        "gcp.vertex_ai",
        "gcp.vertex_ai",
    ]
    assert captured.rounds[-1].name == "generate_content gemini-2.5-flash"


def test_a_stream_with_running_usage_is_not_finished_by_it(model, clients, captured):
    chunks = wire.chat(Turn("A reply in pieces."), CHAT, True)
    model.plays(
        Turn(
            body=[
                c | {"usage": {"prompt_tokens": 9, "completion_tokens": n}}
                for n, c in enumerate(chunks)
            ]
        )
    )
    with roundtrace.run("peeking") as run:
        read_on, closed = (
            clients.get("openai").chat.completions.create(**CHAT, stream=True) for _ in range(2)
        )
        next(read_on), next(closed), closed.close()
    list(read_on)
    assert [outcome(span) for span in captured.rounds] == ["answer", "cancelled"]
    assert run.usage.output_tokens == len(chunks) - 1


def test_a_tool_that_runs_before_its_stream_is_drained_is_not_model_time(model, clients, captured):
    ran = []

    def search(query: str) -> str:
        """Looks things up."""
        ran.append(time.time_ns())
        return "found"

    model.plays(calling(query="a"), Turn())
    with roundtrace.run("automatic"):
        chat = clients.get("google").chats.create(
            model="gemini-2.5-flash", config={"tools": [search]}
        )
        list(chat.send_message_stream("Hi"))
    assert (
        captured.rounds[0].end_ns
        <= captured.tools[0].start_ns
        <= ran[0]
        <= captured.tools[0].end_ns
    )
    assert len(captured.rounds) == 2
