"""Many runs at once, and no memory left behind. `make endurance` does the same at full size."""

import asyncio
import gc
import itertools
import json
import queue
import threading
import tracemalloc
import weakref

import openai
import pytest
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from rich.console import Console
from support import wire
from support.clients import httpx_of
from support.loops import Chat, make_loop

import roundtrace
from roundtrace._export import exporters
from roundtrace._export.console import TreePrinter
from roundtrace._export.otlp import Answer
from roundtrace._telemetry.metrics import Instruments


def looping_client():
    async def answer(request):
        await asyncio.sleep(0)
        body = json.loads(request.content)
        calls = [("search", {})] if len(body["messages"]) == 1 else []
        reply = wire.chat(
            wire.Turn(calls=calls, ids=["call"] * len(calls)), body, body.get("stream")
        )
        if not body.get("stream"):
            return httpx.Response(200, json=reply)
        return httpx.Response(200, content=b"".join(wire.encode_stream("chat", reply)[1]))

    httpx = httpx_of(openai)
    return openai.AsyncOpenAI(
        api_key="fake", http_client=httpx.AsyncClient(transport=httpx.MockTransport(answer))
    )


async def runs_at_once(client, count):
    @roundtrace.tool
    async def search():
        await asyncio.sleep(0)
        return "found"

    async def one(serial):
        async with roundtrace.run("load", conversation_id=str(serial), max_tool_rounds=2):
            await Chat(client, "gpt-4o", stream=serial % 2).run(lambda *_: search())

    await asyncio.gather(*map(one, range(count)))


def test_a_thousand_runs_at_once_keep_their_own_spans(captured):
    asyncio.run(runs_at_once(looping_client(), 1000))
    spans, runs = captured.spans, {run.span_id: run for run in captured.runs}
    assert (len(spans), len(runs)) == (5000, 1000)  # The fifth is the last warning's marker.
    parents = runs | {span.span_id: span for span in captured.rounds}
    for span in (span for span in spans if span.span_id not in runs):
        assert (parents if "roundtrace.marker" in span.attributes else runs)[
            span.parent_id
        ].attributes["gen_ai.conversation.id"] == span.attributes["gen_ai.conversation.id"]
    assert captured.total("gen_ai.client.inference.usage.input_tokens") == 200_000


def test_counters_are_exact_across_threads():
    def work():
        with roundtrace.run("threaded") as run:
            for _ in range(500):
                with run.round(provider="acme") as round_:
                    round_.finish(usage=roundtrace.Usage(1, 1))

    with roundtrace.testing.capture(sampler=ALWAYS_OFF) as captured:
        threads = [threading.Thread(target=work) for _ in range(8)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            assert captured.total("roundtrace.rounds") <= 4000  # collecting meanwhile
    assert captured.total("roundtrace.rounds") == 4000
    assert captured.metrics["gen_ai.client.inference.duration"][0].count == 4000


def test_finished_runs_leave_no_objects_behind():
    def objects_after(count):
        asyncio.run(runs_at_once(client, count))
        gc.collect()
        return len(gc.get_objects())

    client = looping_client()
    with roundtrace.testing.capture(sampler=ALWAYS_OFF):
        warm = objects_after(50)
        assert objects_after(300) - warm < 150


class Message(dict):
    """A dict that can be referred to weakly."""


@pytest.mark.parametrize("content", [False, True])
def test_a_run_that_is_kept_does_not_keep_the_conversation(content, model, clients, captured):
    def note(history):
        history = [Message(message) if type(message) is dict else message for message in history]
        alive.extend(weakref.ref(message) for message in history if type(message) is Message)
        return history

    alive = []
    model.plays(*[wire.calling()] * 4, wire.Turn())
    guards = {"repeats": roundtrace.RepeatGuard(), "max_tool_rounds": 6}
    with roundtrace.run("kept", capture_content=content, **guards) as run:
        loop = make_loop(clients, "chat")
        clients.run(loop.run(lambda *_: "found", before_request=note))
    assert "same arguments" in model.requests[-1].text
    gc.collect()
    assert len(alive) > 5
    assert not any(message() for message in alive)
    assert run.usage.input_tokens == 500


LARGE = 50_000
TOOLS = [{"type": "function", "function": {"name": "search"}}]


def large(serial):
    return f"{serial} " + "word " * (LARGE // 5)


def extraction(ask, serial, history):
    """A forced call, which is never answered."""
    ask([{"role": "user", "content": large(serial)}], {"text": large(serial)}, "required")


def ending_in_an_answer_tool(ask, serial, history):
    messages = [{"role": "user", "content": f"Task {serial}"}]
    messages += answered(ask(messages, {"page": serial}), large(serial))
    ask(messages, {"answer": serial})


def trimmed_history_with_notices(ask, serial, history):
    message = ask([{"role": "user", "content": "Go."}, *history], {"page": serial // 4})
    history[:] = [*history[-2:], *answered(message, large(serial))]


def finished_loops_with_notices(ask, serial, history):
    messages = [{"role": "user", "content": f"Task {serial}"}]
    for step in range(3):
        messages += answered(ask(messages, {"page": serial}), large(serial) if step == 2 else "")
    ask(messages, None)


def failing_tool(ask, serial, history):
    def search(page):
        error = LookupError()
        error.body = large(page)
        raise error

    with pytest.raises(LookupError):
        roundtrace.tool(search)(serial)


def answered(message, result):
    reply = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}
    return [message.to_dict(), reply]


@pytest.mark.parametrize(
    "step",
    [
        extraction,
        ending_in_an_answer_tool,
        trimmed_history_with_notices,
        finished_loops_with_notices,
        failing_tool,
    ],
)
def test_a_long_run_keeps_no_old_prompts_arguments_or_results(step):
    def ask(messages, arguments, choice="auto"):
        calls = [("search", arguments)] if arguments else []
        turn = wire.Turn(calls=calls, ids=[f"call_{next(ids)}"] * len(calls))
        replies.append(wire.chat(turn, {"model": "gpt-4o"}, False))
        reply = client.chat.completions.create(
            model="gpt-4o", messages=messages, tools=TOOLS, tool_choice=choice
        )
        return reply.choices[0].message

    def kept_after(serials):
        for serial in serials:
            step(ask, serial, history)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    ids, replies, history, httpx = itertools.count(), [], [], httpx_of(openai)
    transport = httpx.MockTransport(lambda _: httpx.Response(200, json=replies.pop()))
    client = openai.OpenAI(api_key="fake", http_client=httpx.Client(transport=transport))
    with (
        roundtrace.testing.capture(sampler=ALWAYS_OFF),
        roundtrace.run("long", repeats=roundtrace.RepeatGuard()),
    ):
        kept_after([0])
        tracemalloc.start()
        try:
            before, after = kept_after(range(1, 40)), kept_after(range(40, 80))
        finally:
            tracemalloc.stop()
    assert after - before < 4 * LARGE


def test_calls_that_are_never_answered_end_when_there_are_too_many(captured):
    with roundtrace.run("extracting") as run:
        with run.round(provider="acme") as round_:
            round_.finish(tool_calls=[roundtrace.ToolCall("fill", {"n": n}) for n in range(4100)])
        assert len(captured.tools) == 4
    assert len(captured.tools) == 4100


def test_the_span_queue_is_bounded_and_says_what_it_drops(captured, monkeypatch, caplog):
    def stuck(batch):
        released.wait(30)
        return Answer()

    released = threading.Event()
    monkeypatch.setattr(exporters, "MAX_QUEUE_BYTES", 600 * 2048)
    spans = exporters.SpanQueue(stuck)
    captured.tracer_provider.add_span_processor(spans)
    for _ in range(1000):
        with roundtrace.run("brief"):
            pass
    assert (spans.waiting, spans.lost) == (600, 400)
    assert caplog.text.count("roundtrace is losing spans") == 1
    released.set()
    spans.shutdown()
    assert spans.waiting == 0


@pytest.mark.parametrize("place", ["the terminal tree", "the span queue", "the metrics"])
def test_a_stream_collected_while_we_hold_a_lock_ends_on_another_thread(
    place, model, clients, captured, monkeypatch
):
    """Ending it on the spot would take the run's lock second; all other code takes it first."""

    def collect(*_, **__):
        streams.clear()
        return gc.collect()

    class Collecting(str):
        def __hash__(self):
            collect()
            return 0

    def end_a_span():
        with roundtrace.run("brief"):
            pass
        return captured._exporter.get_finished_spans()[-1]

    enders = queue.SimpleQueue()
    with roundtrace.run("dropped", on_round_ended=lambda _: enders.put(threading.get_ident())):
        create = clients.get("openai").chat.completions.create
        streams = [create(model="gpt-4o", messages=[], stream=True)]
    if place == "the terminal tree":
        printer, span = TreePrinter(Console()), end_a_span()
        monkeypatch.setattr(printer.console, "print", collect)
        printer.on_start(span), printer.on_end(span)
    elif place == "the span queue":
        spans, span = exporters.SpanQueue(lambda _: Answer()), end_a_span()
        monkeypatch.setattr(exporters, "_span_bytes", collect)
        spans.on_end(span), spans.shutdown()
    else:
        instruments = Instruments(captured.meter_provider.get_meter("test"))
        instruments.tool_ended(("agent", ()), "tool", Collecting(), False, None, 0, None)
    assert enders.get(timeout=30) != threading.get_ident()
