"""Our own logic on one workload, step by step: `steps.py WORKLOAD`.

A timer goes around each step's functions, and leaves out the steps that they call. There is no
OpenTelemetry SDK. Each figure is the step's fastest over the runs of five seconds.
"""

import asyncio
import json
import pkgutil
import sys
import time
from collections import Counter

from measure import Measurement, Patches
from workloads import COMPARED, Workload

STEPS = {
    "Hooking the call, and reading the request": [
        "_hooks.sdks.stainless:Sdk._intercept",
        "_hooks.sending:_followed",
    ],
    "Tying results to their calls": ["_hooks.exchange:steer"],
    "Judging results: failures and repeats": ["_loop.outcomes:Outcomes.take_in"],
    "Preparing the spans": [
        "_hooks.exchange:open_round",
        "_runtime.run:RunState.record_inferred_calls",
    ],
    "Reading the reply": ["_runtime.round:Round.peek", "_hooks.readers:Chunks.read"],
    "Cost, and cost by tool": ["_runtime.round:cost_of", "_loop.loop:Loop.after_round"],
    "Noting and digesting the new calls": ["_loop.loop:Loop.after_reply"],
    "Ending the round: totals, declining": ["_hooks.exchange:end_round"],
    "Counters": ["_telemetry.metrics:Instruments._catch_up"],
    "Starting and ending the run": ["_api.run:Run.__enter__", "_api.run:Run.__exit__"],
}
spent, in_inner_steps = Counter(), [0]


def put_a_timer_on(target, step):
    module, _, path = target.partition(":")
    holder, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"roundtrace.{module}:{holder}")
    function = getattr(owner, name)

    def timed(*args, **kwargs):
        in_inner_steps.append(0)
        started = time.perf_counter_ns()
        result = function(*args, **kwargs)
        elapsed = time.perf_counter_ns() - started
        spent[step] += elapsed - in_inner_steps.pop()
        in_inner_steps[-1] += elapsed
        return result

    setattr(owner, name, timed)


async def fastest_steps(workload):
    for step, targets in STEPS.items():
        for target in targets:
            put_a_timer_on(target, step)
    measurement, runs = Measurement("only logic", workload), []
    await measurement.one_run(False)
    Patches(measurement.side)
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        spent.clear()
        await measurement.one_run(True)
        runs.append(spent.copy())
    return {step: min(run[step] for run in runs) / workload.rounds / 1000 for step in STEPS}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(fastest_steps(Workload(**COMPARED[sys.argv[1]])))))
