"""Many runs at once, and no memory left behind. `make endurance` does the same at full size."""

import asyncio
import gc
import json
import threading
import weakref

import openai
import pytest
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from support import wire
from support.clients import httpx_of
from support.loops import Chat

import roundtrace
from roundtrace._telemetry import exporters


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
    assert (len(spans), len(runs)) == (4000, 1000)
    for span in (span for span in spans if span.span_id not in runs):
        assert (
            runs[span.parent_id].attributes["gen_ai.conversation.id"]
            == span.attributes["gen_ai.conversation.id"]
        )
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


@pytest.mark.parametrize("content", [False, True])
def test_a_run_that_is_kept_does_not_keep_the_conversation(content, model, clients, captured):
    class Message(dict):
        pass

    message = Message(role="user", content="Hi")
    alive = weakref.ref(message)
    with roundtrace.run("kept", capture_content=content) as run:
        clients.get("anthropic").messages.create(
            model="claude-haiku-4-5", max_tokens=9, messages=[message]
        )
    del message
    gc.collect()
    assert alive() is None
    assert run.usage.input_tokens == 100


def test_the_span_queue_is_bounded_and_says_what_it_drops(captured, monkeypatch, caplog):
    class Stuck(exporters.SpanExporter):
        def export(self, spans):
            released.wait(30)
            return exporters.SpanExportResult.SUCCESS

    released = threading.Event()
    monkeypatch.setattr(exporters, "MAX_QUEUE_BYTES", 600 * 2048)
    queue = exporters.SpanQueue(Stuck())
    captured.tracer_provider.add_span_processor(queue)
    for _ in range(1000):
        with roundtrace.run("brief"):
            pass
    assert (queue.waiting, queue.lost) == (600, 400)
    assert caplog.text.count("roundtrace is losing spans") == 1
    released.set()
    queue.shutdown()
    assert queue.waiting == 0
