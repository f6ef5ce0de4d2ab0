"""What the first use costs, in a new process whose SDK is warm. Prints JSON, in milliseconds."""

import asyncio
import gc
import json
import os
import time

from workloads import Replay, Workload


async def main():
    replay = Replay(Workload(rounds=1, is_async=True))
    await replay.loop.run(None)
    replay.rewind()

    if not os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.trace import TracerProvider

        trace.set_tracer_provider(TracerProvider())
        metrics.set_meter_provider(MeterProvider())

    gc.collect()  # or the one that the SDK's import has made due may fall on us, at 140 ms
    started = time.perf_counter()
    import roundtrace

    imported = ticked = time.perf_counter()
    first_run = asyncio.create_task(roundtrace.agent(replay.loop.run)(None))
    longest_stall = 0
    while not first_run.done():
        await asyncio.sleep(0.001)
        longest_stall = max(longest_stall, time.perf_counter() - ticked)
        ticked = time.perf_counter()
    await first_run
    return {
        "import": imported - started,
        "first run": ticked - imported,
        "longest stall": longest_stall,
    }


print(json.dumps({name: seconds * 1000 for name, seconds in asyncio.run(main()).items()}))
