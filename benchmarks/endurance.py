"""`make endurance`: our own providers under load, with a healthy and a troubled OTLP endpoint.

Each case runs the real async OpenAI SDK in a child process, with a loopback receiver. Linux only.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import openai
from run import header, row  # also puts the tests' support package on the path

# isort: split
from support import wire
from support.clients import httpx_of
from support.receiver import Receiver

RUNS_AT_ONCE, ROUNDS_A_RUN = 1000, 5


async def load(waves):
    """In the child. Prints the peak memory and the seconds of each wave."""
    import roundtrace

    async def answer(request):
        await asyncio.sleep(0)
        done = len(json.loads(request.content)["messages"]) // 2
        calls = [("search", {"page": done})] if done < ROUNDS_A_RUN - 1 else []
        turn = wire.Turn(calls=calls, ids=[f"call_{done}"] * len(calls))
        return httpx.Response(200, json=wire.chat(turn, {"model": "gpt-4o"}, False))

    httpx = httpx_of(openai)
    client = openai.AsyncOpenAI(
        api_key="fake", http_client=httpx.AsyncClient(transport=httpx.MockTransport(answer))
    )

    async def one_run(serial):
        messages = [{"role": "user", "content": "Find it."}]
        async with roundtrace.run("load", conversation_id=str(serial)):
            while True:
                reply = await client.chat.completions.create(model="gpt-4o", messages=messages)
                message = reply.choices[0].message
                if not message.tool_calls:
                    return message.content
                messages += [
                    message,
                    {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "x"},
                ]

    peaks, seconds = [], []
    for wave in range(waves):
        started = time.perf_counter()
        answers = await asyncio.gather(*(one_run((wave, n)) for n in range(RUNS_AT_ONCE)))
        assert set(answers) == {"Done."}
        seconds.append(time.perf_counter() - started)
        # Not getrusage, whose peak a child inherits from its parent.
        peaks.append(
            int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
        )
    print(json.dumps({"peaks": peaks, "seconds": seconds, "finished": time.time()}))


def check_delivery(receiver, waves):
    def run_of(span):
        return next(
            a.value.string_value for a in span.attributes if a.key == "gen_ai.conversation.id"
        )

    runs, spans = waves * RUNS_AT_ONCE, receiver.spans
    assert Counter(span.name.split()[0] for span in spans) == {
        "invoke_agent": runs,
        "chat": runs * ROUNDS_A_RUN,
        "execute_tool": runs * (ROUNDS_A_RUN - 1),
    }
    roots = {run_of(span): span.span_id for span in spans if not span.parent_span_id}
    assert all(span.parent_span_id in (b"", roots[run_of(span)]) for span in spans)
    assert len(roots) == receiver.total("roundtrace.runs") == runs
    assert receiver.total("gen_ai.client.inference.usage.input_tokens") == runs * ROUNDS_A_RUN * 100


def case(label, waves, status=200, delay=0, down=False):
    receiver = Receiver()
    receiver.status, receiver.delay = status, delay
    if down:
        receiver.stop()
    command = [sys.executable, __file__, str(waves)]
    done = subprocess.run(
        command,
        env=os.environ | receiver.env,
        capture_output=True,
        text=True,
        check=True,
        timeout=900,
    )
    result = json.loads(done.stdout)
    exit_seconds = time.time() - result["finished"]
    receiver.stop()
    lost = waves * RUNS_AT_ONCE * 2 * ROUNDS_A_RUN - len(receiver.spans)
    if label == "healthy":
        assert not lost, done.stderr
        check_delivery(receiver, waves)
    assert not lost or "roundtrace is losing" in done.stderr or "roundtrace lost" in done.stderr
    peaks, rounds = result["peaks"], RUNS_AT_ONCE * ROUNDS_A_RUN
    row(
        label,
        f"{waves * rounds:,}",
        f"{sorted(result['seconds'])[waves // 2] / rounds * 1000:.2f}",
        f"{peaks[waves // 2 - 1]:.0f}, {peaks[-1]:.0f}",
        f"{lost:,}",
        f"{exit_seconds:.1f}",
    )


if __name__ == "__main__" and sys.argv[1:]:
    asyncio.run(load(int(sys.argv[1])))
elif __name__ == "__main__":
    header(
        "Endpoint",
        "Rounds",
        "ms a round, SDK included",
        "Peak MB: half-way, end",
        "Spans lost",
        "Exit, s",
    )
    case("healthy", 20)
    case("down", 10, down=True)
    case("hanging", 10, delay=3600)
    case("2 s a request", 10, delay=2)
    case("429", 10, status=429)
    case("500", 10, status=500)
