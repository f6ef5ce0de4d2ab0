"""Sends runs through the real OpenAI SDK: `send.py healthy=3 refusing=1`. Prints the totals."""

import asyncio
import json
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import openai

import roundtrace
from roundtrace._cli.demo import agent

totals = Counter()


def tally(round_):
    totals.update(
        rounds=1,
        refusals=round_.outcome == "refusal",
        input_tokens=round_.usage.input_tokens or 0,
        output_tokens=round_.usage.output_tokens or 0,
        cost=round_.cost or 0,
    )


@roundtrace.agent(
    name="support",
    max_tool_rounds=8,
    repeats=roundtrace.RepeatGuard(),
    stream_usage=True,
    on_round_ended=tally,
)
async def support(script, stream):
    await agent.tool_loop(lambda request: replace(script(request), seconds=0), stream=stream)


async def main():
    for argument in sys.argv[1:]:
        kind, _, number = argument.partition("=")
        for serial in range(int(number)):
            totals["runs"] += 1
            with suppress(openai.APIStatusError):
                await support(getattr(agent, kind), stream=serial % 2 == 1)


asyncio.run(main())
assert roundtrace.flush(30)
print(json.dumps(totals))
