"""`roundtrace demo --traffic`: a mix of runs, to fill the dashboards and fire an alert."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import openai

import roundtrace

from . import agent
from .scripted import Script, Turn

RUNS_PER_SECOND = 5
_PROGRESS_SECONDS = 5
_AGENTS = (("support", "gpt-4o"), ("research", "gpt-4o-mini"))
_TENANTS = ("acme", "acme", "globex", "initech")
# Each kind of trouble is rare enough that its own alert stays quiet.
_MIX = {
    agent.healthy: 90,
    agent.declining: 2,
    agent.endless: 3,
    agent.delegating: 2,
    agent.looping: 1,
    agent.overloaded: 1,
}


class Traffic:
    def __init__(self, refusal_rate: float, seed: int | None = None) -> None:
        self.outcomes: Counter[str | None] = Counter()
        self.runs = 0
        self._refusal_rate = refusal_rate
        self._random = random.Random(seed)

    def _with_chance(self, script: Script) -> Script:
        def turn(request: dict[str, Any]) -> Turn:
            refuses = self._random.random() < self._refusal_rate
            chosen = agent.refusing(request) if refuses else script(request)
            return replace(chosen, seconds=self._random.lognormvariate(-1.5, 0.6))

        return turn

    async def one_run(self) -> None:
        name, model = self._random.choice(_AGENTS)
        (script,) = self._random.choices(list(_MIX), list(_MIX.values()))
        stream = self._random.random() < 0.4
        with suppress(openai.APIStatusError):
            async with roundtrace.run(
                name,
                max_tool_rounds=8,
                budget=roundtrace.Budget(rounds=12),
                labels={"tenant": self._random.choice(_TENANTS)},
                repeats=roundtrace.RepeatGuard() if name == "support" else None,
                stream_usage=self._random.random() < 0.9,
                on_round_ended=lambda round_: self.outcomes.update([round_.outcome]),
            ):
                await agent.tool_loop(self._with_chance(script), model, stream=stream)
        self.runs += 1

    def summary(self) -> str:
        rounds, refusals = self.outcomes.total(), self.outcomes["refusal"]
        return f"{self.runs} runs, {rounds} rounds, {refusals} model refusals"

    async def send(self, seconds: float) -> None:
        started = reported = time.monotonic()
        async with asyncio.TaskGroup() as runs:
            while (now := time.monotonic()) - started < seconds:
                runs.create_task(self.one_run())
                if now - reported >= _PROGRESS_SECONDS:
                    reported = now
                    print(f"{now - started:.0f} of {seconds:g} s: {self.summary()}", flush=True)
                await asyncio.sleep(1 / RUNS_PER_SECOND)
