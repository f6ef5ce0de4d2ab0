"""`roundtrace demo`: seven runs, each printed as a tree."""

import sys
from contextlib import suppress

from rich.console import Console

import roundtrace
from roundtrace._export.console import printer

from . import agent


async def tour() -> None:
    console = printer.console = Console(file=sys.stdout, highlight=False, markup=False)
    console.print("The model is scripted. The OpenAI SDK, the spans and the guards are real.")

    def heading(text: str) -> None:
        console.print(f"\n{text}", style="bold underline")

    heading("A healthy run")
    await roundtrace.agent(agent.tool_loop, name="healthy")(agent.healthy)

    heading("A loop: noticed, then refused (repeats=RepeatGuard())")
    guarded = roundtrace.agent(agent.tool_loop, name="looping", repeats=roundtrace.RepeatGuard())
    await guarded(agent.looping)

    heading("A stuck run is made to answer (repeats=RepeatGuard(stop_after=5))")
    stopping = roundtrace.RepeatGuard(stop_after=5)
    await roundtrace.agent(agent.tool_loop, name="circling", repeats=stopping)(agent.circling)

    heading("A run that is warned, and answers at its limit (max_tool_rounds=4)")
    await roundtrace.agent(agent.tool_loop, name="limited", max_tool_rounds=4)(agent.endless)

    heading("A sub-agent meets the budget, and both agents answer (budget=Budget(cost=0.02))")
    budget = roundtrace.Budget(cost=0.02)
    await roundtrace.agent(agent.tool_loop, name="supervisor", budget=budget)(agent.delegating)

    heading("A model refusal")
    await roundtrace.agent(agent.tool_loop, name="refused")(agent.refusing)

    heading("A cancelled run keeps its cost")
    with suppress(TimeoutError):
        await agent.cancelled_loop()
