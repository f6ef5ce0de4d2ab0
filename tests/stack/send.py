"""Sends runs through the real OpenAI SDK: `send.py healthy=3 refusing=1`. Prints the totals."""

import asyncio
import json
import os
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import openai

import roundtrace
from roundtrace._cli.demo import agent
from roundtrace._cli.demo.scripted import Turn

# The SDK has not been imported yet, so its timestamps follow this clock.
_now, _AGO = time.time_ns, int(os.environ.get("MINUTES_AGO", "0")) * 60 * 10**9
time.time_ns = lambda: _now() - _AGO

totals = Counter()


def tally(round_):
    totals.update(
        rounds=1,
        refusals=round_.outcome == "refusal",
        input_tokens=round_.usage.input_tokens or 0,
        output_tokens=round_.usage.output_tokens or 0,
        cost=round_.cost or 0,
    )


GUARDS = {"max_tool_rounds": 8, "repeats": roundtrace.RepeatGuard()}
# A limit of 8 would end these runs before they could be found stuck.
ROOMY = GUARDS | {"max_tool_rounds": 20}
GUARDS_OF = {"circling": ROOMY, "stubborn": ROOMY, "watched": {}}
GUARDS_OF["delegating"] = {"budget": roundtrace.Budget(rounds=6)}


def script_for(kind):
    if kind not in ("stubborn", "watched"):
        return getattr(agent, kind)
    # This model makes one call more than `stop_after` allows, whatever it is told.
    turns = iter([Turn(calls=(("search", {"query": "carriers"}),))] * 9)
    return lambda request: next(turns, Turn("I found nothing more."))


async def support(kind, stream):
    script = script_for(kind)
    loop = roundtrace.agent(
        agent.tool_loop,
        name="support",
        stream_usage=True,
        **GUARDS_OF.get(kind, GUARDS),
    )
    await loop(lambda request: replace(script(request), seconds=0), stream=stream)


async def dear():
    async with roundtrace.run("support") as run:
        with run.round(provider="openai", model="gpt-4o") as round_:
            round_.finish(usage=roundtrace.Usage(4_000_000, 0))  # $10


def hang():
    """A run that began an hour ago, in a process that is then killed."""
    global _AGO  # noqa: PLW0603
    _AGO = 3600 * 10**9
    with roundtrace.run("support"):
        _AGO = 0
        assert roundtrace.flush(30)
        print("{}", flush=True)
        os._exit(0)


async def main():
    for argument in sys.argv[1:]:
        kind, _, number = argument.partition("=")
        if kind == "hanging":
            hang()
        for serial in range(int(number)):
            totals["runs"] += 1 + (kind == "delegating")
            with suppress(openai.APIStatusError):
                await (dear() if kind == "dear" else support(kind, stream=serial % 2 == 1))


with roundtrace.defaults(on_round_ended=tally, labels={"tenant": "acme"}):
    asyncio.run(main())
assert roundtrace.flush(30)
print(json.dumps(totals))
