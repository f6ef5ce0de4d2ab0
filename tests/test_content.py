"""Content: absent by default; valid, bounded and free of binary data when on."""

import base64
import json
import random
import textwrap
from contextlib import suppress

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support.loops import ONE_PER_API, PIXELS, make_loop
from support.shared import needs_schemas, validate_content
from support.wire import Turn, calling

import roundtrace
from roundtrace._telemetry import names

INPUT, OMITTED = "gen_ai.input.messages", "roundtrace.round.omitted_messages"


def exported(captured):
    encoded = encode_spans(captured._exporter.get_finished_spans()).SerializeToString()
    ExportTraceServiceRequest.FromString(encoded)  # fails if nested too deeply
    return encoded


def secret_run(name, stream, model, clients, **options):
    @roundtrace.tool
    def fetch(query):
        raise ValueError("SECRET-exception")

    def execute(tool, arguments):
        return fetch(**arguments) if tool == "fetch" else {"x": "SECRET-result"}

    calls = [("search", {"query": "SECRET-argument"}), ("fetch", {"query": "SECRET-argument"})]
    model.plays(Turn("SECRET-reply", calls), Turn(status=500, error={"message": "SECRET-error"}))
    loop = make_loop(clients, name, stream=stream)
    with suppress(Exception), roundtrace.run("private", **options):
        clients.run(loop.run(execute, [loop.user("SECRET-prompt")]))
    assert len(model.requests) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ONE_PER_API)
def test_by_default_no_exported_field_holds_content(name, stream, model, clients, captured):
    secret_run(name, stream, model, clients)
    assert len(captured.spans) == 5
    assert b"SECRET" not in exported(captured)
    assert "SECRET" not in str(captured.metrics)


@needs_schemas
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ONE_PER_API)
def test_captured_content(name, stream, model, clients, captured):
    secret_run(name, stream, model, clients, capture_content=True)
    first, second = captured.rounds
    for span in first, second:
        validate_content(span)
    assert first.attributes[INPUT] == [
        {"role": "user", "parts": [{"type": "text", "content": "SECRET-prompt"}]}
    ]
    text, call, _ = first.attributes["gen_ai.output.messages"][0]["parts"]
    assert (text["content"], call["arguments"]) == ("SECRET-reply", {"query": "SECRET-argument"})
    assert [tool["name"] for tool in first.attributes["gen_ai.tool.definitions"]] == [
        "search",
        "fetch",
        "poll",
    ]
    assert "gen_ai.output.messages" not in second.attributes
    tools = {tool.attributes["gen_ai.tool.name"]: tool for tool in captured.tools}
    assert "SECRET-result" in str(tools["search"].attributes["gen_ai.tool.call.result"])
    assert tools["fetch"].attributes["gen_ai.tool.call.arguments"] == {"query": "SECRET-argument"}
    assert tools["fetch"].events[0].attributes["exception.message"] == "SECRET-exception"
    assert PIXELS.encode() not in exported(captured)


@pytest.mark.parametrize("variable", ["CAPTURE_CONTENT", "CAPTURE_MESSAGE_CONTENT"])
@pytest.mark.parametrize(
    ("value", "option", "expected"),
    [
        ("SPAN_ONLY", None, True),
        (" span_and_event ", None, True),
        ("EVENT_ONLY", None, False),
        ("NO_CONTENT", None, False),
        ("true", None, False),
        ("SPAN_ONLY", False, False),
        ("NO_CONTENT", True, True),
    ],
)
def test_the_standard_variables(variable, value, option, expected, monkeypatch, captured, caplog):
    monkeypatch.setenv(f"OTEL_INSTRUMENTATION_GENAI_{variable}", value)
    with (
        roundtrace.run("env", capture_content=option) as run,
        run.round(provider="acme", input="Hi"),
    ):
        pass
    assert (INPUT in captured.rounds[0].attributes) == expected
    assert ("use SPAN_ONLY" in caplog.text) == (value == "true")


def long_run(name, rounds, model, clients, before_request=None, **options):
    model.reset()
    model.plays(*(calling(query=str(n)) for n in range(rounds)), Turn())
    with roundtrace.testing.capture() as captured, roundtrace.run("long", **options):
        clients.run(
            make_loop(clients, name).run(lambda *_: "word " * 400, before_request=before_request)
        )
    return captured


@pytest.mark.parametrize("name", ONE_PER_API)
def test_a_long_run_records_each_message_about_once_and_loses_none(name, model, clients):
    brief = long_run(name, 20, model, clients, capture_content=True)
    full = long_run(name, 20, model, clients, capture_content="full")
    conversation = []
    for short, whole in zip(brief.rounds, full.rounds, strict=True):
        omitted, messages = short.attributes.get(OMITTED, 0), short.attributes[INPUT]
        if omitted:
            assert (
                f"left out: {omitted} in earlier rounds" in messages.pop(0)["parts"][0]["content"]
            )
        conversation = conversation[:omitted] + messages
        assert conversation == whole.attributes[INPUT]
        assert OMITTED not in whole.attributes
    assert OMITTED not in brief.rounds[2].attributes
    assert len(brief.rounds[-1].attributes[INPUT][1:]) <= 3


def test_a_message_edited_in_place_is_recorded_again(model, clients):
    def clear_an_old_result(history):
        if len(history) == 21:
            history[4]["content"][0]["content"] = "[cleared]"
        return history

    last = long_run(
        "messages", 10, model, clients, clear_an_old_result, capture_content=True
    ).rounds[-1]
    assert last.attributes[OMITTED] == 4
    assert last.attributes[INPUT][1]["parts"][0]["response"] == "[cleared]"


def test_side_calls_do_not_make_the_main_conversation_repeat(model, clients):
    def summarise(history):
        with roundtrace.current_run().round(
            provider="acme", input=[history[0], f"Summary {len(history)}"]
        ):
            return history

    captured = long_run("chat", 12, model, clients, summarise, capture_content=True)
    assert len(captured.rounds[-1].attributes[INPUT][1:]) == 2


@needs_schemas
def test_200_messages_and_50_tools_drop_no_attribute(model, clients, captured):
    messages = [{"role": "user", "content": f"message {n} " * 200} for n in range(200)]
    tools = [{"type": "function", "function": {"name": f"tool_{n}"}} for n in range(50)]
    with roundtrace.run("big", capture_content=True):
        clients.get("openai").chat.completions.create(
            model="gpt-4o", messages=messages, tools=tools
        )
    attributes = captured.rounds[0].attributes
    validate_content(captured.rounds[0])
    assert not any(span.dropped_attributes for span in captured._exporter.get_finished_spans())
    assert (attributes["gen_ai.request.model"], attributes["gen_ai.usage.input_tokens"]) == (
        "gpt-4o",
        100,
    )
    assert len(attributes[INPUT][1:]) + attributes["roundtrace.round.dropped_messages"] == 200
    assert "too large" in attributes[INPUT][0]["parts"][0]["content"]
    assert attributes[INPUT][-1]["parts"][0]["content"].startswith("message 199")
    assert len(exported(captured)) < 300 * 1024


def nested(depth):
    value = "core"
    for _ in range(depth):
        value = {"inner": value}
    return value


def cyclic():
    value = []
    value += [value] * 5
    return value


NOISE = base64.b64encode(random.Random(4).randbytes(3000)).decode()


@pytest.mark.parametrize(
    "make",
    [
        lambda: "é" * 10_000_000,
        lambda: list(range(1_000_000)),
        lambda: {str(n): "x" * 50_000 for n in range(500)},
        lambda: nested(5000),
        lambda: json.dumps(nested(200)),
        cyclic,
        lambda: {"": 10**5000, 3: float("nan"), "half": "\ud83d", "object": object()},
        lambda: [b"\0" * 99, NOISE, f"see data:image/png;base64,{NOISE}"],
        lambda: [f"A picture: {json.dumps({'png': NOISE})}", "\n".join(textwrap.wrap(NOISE, 76))],
    ],
)
def test_awkward_values_export_within_the_limits(make, captured):
    value = make()
    with roundtrace.run("awkward", capture_content=True):
        assert roundtrace.tool(lambda given: given)(value) is value
    encoded = exported(captured)
    assert len(encoded) < 2 * 300 * 1024
    assert NOISE[:50].encode() not in encoded
    assert encoded.count(b"gen_ai.tool.call.") == 2


def test_content_is_json_text_and_its_escapes_count_against_the_limit(captured):
    with roundtrace.run("escaped", capture_content=True):
        roundtrace.tool(lambda: {"nan": float("nan"), "texts": ["\0" * 30_000] * 20})()
    text = captured._exporter.get_finished_spans()[0].attributes["gen_ai.tool.call.result"]
    assert json.loads(text, parse_constant=pytest.fail)["nan"] == "nan"
    assert len(text) < 2 * 256 * 1024


@pytest.mark.parametrize(
    "beside", [{"content": "b"}, {"tool_calls": [{"index": 0, "function": {"arguments": "{}"}}]}]
)
def test_reasoning_in_a_chunk_with_other_output_is_kept(beside, model, clients, captured):
    call = {"index": 0, "id": "call", "function": {"name": "search", "arguments": ""}}
    deltas = [
        {"content": "a", "reasoning_content": "1", "tool_calls": [call]},
        {"reasoning_content": "2", **beside},
    ]
    model.plays(Turn(body=[{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]))
    with roundtrace.run("thinking", capture_content=True):
        list(clients.get("openai").chat.completions.create(model="m", messages=[], stream=True))
    (message,) = captured.rounds[0].attributes["gen_ai.output.messages"]
    assert message["parts"][0] == {"type": "reasoning", "content": "12"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ONE_PER_API)
def test_redact_sees_every_text(name, stream, model, clients, captured):
    secret_run(name, stream, model, clients, capture_content=True, redact=scrub)
    assert b"SECRET" not in exported(captured)
    for kind in "prompt", "reply", "argument", "result", "exception":
        assert f"#-{kind}".encode() in exported(captured)
    assert "SECRET-prompt" in model.requests[1].text


def scrub(text):
    return text.replace("SECRET", "#").replace("4111111111111111", "#")


def captured_result(result, **options):
    with roundtrace.testing.capture() as captured, roundtrace.run("outer", **options):
        search = roundtrace.tool(lambda: result, name="search")
        roundtrace.agent(search, name="nested", capture_content=True)()
    return captured.tools[0].attributes["gen_ai.tool.call.result"]


def test_redact_is_inherited_and_comes_before_any_cut():
    result = {"SECRET": [4111111111111111, 7], "long": "x " * 16382 + "SECRET" + "y" * 99}
    kept = captured_result(result, redact=scrub)
    assert (kept["#"], "SE" in kept["long"]) == (["#", 7], False)


@pytest.mark.parametrize("redact", [lambda text: text.missing, lambda text: None])
def test_if_redact_fails_the_content_is_left_out(redact, faults):
    assert captured_result("SECRET", redact=redact) == {"value": "[left out: redact failed]"}
    assert "SECRET" not in str(faults.take())


def test_redact_covers_made_up_names_and_may_call_a_model(model, clients, captured):
    def with_a_model(text):
        clients.get("openai").embeddings.with_raw_response.create(model="m", input="a")
        return scrub(text)

    model.plays(calling("search(query='SECRET')"))
    with roundtrace.run("private", capture_content=True, redact=with_a_model):
        clients.run(make_loop(clients, "chat").ask([{"role": "user", "content": "Hi"}], True))
    assert (b"SECRET" in exported(captured), len(captured.spans)) == (False, 3)


@pytest.mark.parametrize("limit", [30, 100, 700, 4096])
def test_content_stays_json_under_the_sdks_own_length_limit(limit, model, clients, monkeypatch):
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", str(limit))
    model.plays(Turn('"é\n' * 999, [("search", {"query": "q" * 9999})]), Turn("word " * 9999))
    with roundtrace.testing.capture() as captured, roundtrace.run("cut", capture_content=True):
        clients.run(make_loop(clients, "chat").run(lambda *_: "\x01" * 9999))
    spans = captured._exporter.get_finished_spans()
    texts = [span.attributes[n] for span in spans for n in names.CONTENT if n in span.attributes]
    parsed = list(map(json.loads, texts))
    assert len(parsed) >= 6
    assert limit < 700 or all(parsed)


def test_the_run_has_the_question_and_the_final_answer(model, clients, captured):
    loop = make_loop(clients, "messages")
    earlier = [loop.user("Hello."), {"role": "assistant", "content": "Hi."}, loop.user("Find it.")]
    model.plays(calling(), Turn("Found."))
    with (
        roundtrace.run("private"),
        roundtrace.defaults(capture_content=True),
        roundtrace.run("outer"),
    ):
        clients.run(roundtrace.agent(loop.run)(lambda *_: "-", earlier))
    private, *others = (span.attributes for span in captured.runs)
    assert not {"input.value", "output.value", INPUT} & private.keys()
    for run in others:
        assert (run["input.value"], run["output.value"]) == ("Find it.", "Found.")
        assert run["gen_ai.output.messages"][0]["finish_reason"] == "end_turn"
