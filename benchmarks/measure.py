"""One side on one workload, in this process: `measure.py SIDE WORKLOAD`.

Each line of input is a number of seconds to measure for, and is answered with the result so far.
"""

import asyncio
import json
import logging
import sys
import time
from abc import ABCMeta
from contextlib import nullcontext
from itertools import pairwise

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor
from sides import SIDES
from workloads import COMPARED, WIDE, Replay, Workload


class Collect(SpanProcessor):
    def __init__(self):
        self.spans = []

    def on_end(self, span):
        self.spans.append(span)


def sdk_attributes():
    sdks = ("openai", "anthropic", "google.genai", "botocore")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(sdks)]
    classes = {
        v for module in modules for v in list(vars(module).values()) if type(v) in (type, ABCMeta)
    }
    return {(kind, name): value for kind in classes for name, value in vars(kind).items()}


class Patches:
    """Turns a side's patches on and off; not every peer's own `uninstrument` is complete."""

    def __init__(self, side):
        self._bare = sdk_attributes()
        side.patch_the_sdk()
        known = {kind for kind, _ in self._bare}
        self._changed = {
            key: new
            for key, new in sdk_attributes().items()
            if key[0] in known and callable(new) and self._bare.get(key) is not new
        }

    def switch(self, on):
        for key, patched in self._changed.items():
            if on or key in self._bare:
                setattr(*key, patched if on else self._bare[key])
            else:
                delattr(*key)


class Measurement:
    def __init__(self, side_name, workload):
        self.workload, self.replay, self.collected = workload, Replay(workload), Collect()
        self.side = SIDES[side_name](workload, self.collected, InMemoryMetricReader())
        self.search = lambda query: workload.result
        self.ask = self.replay.loop.ask
        self.spans = self.bytes = 0
        self.fastest = {}

    async def one_run(self, traced):
        """CPU seconds for each step: the start, each round with its tools, then OTLP encoding."""
        side, loop = self.side, self.replay.loop
        search = side.tool(self.search) if traced else self.search
        loop.ask = side.ask(self.ask) if traced else self.ask
        self.replay.rewind()

        def mark(history):
            marks.append(time.thread_time())
            return history

        marks = [time.thread_time()]
        with side.run() if traced else nullcontext():
            await loop.run(lambda _, arguments: search(**arguments), before_request=mark, most=9999)
        mark(None)
        encoded = encode_spans(self.collected.spans).SerializeToString()
        mark(None)
        if traced:
            self.spans, self.bytes = len(self.collected.spans), len(encoded)
        else:
            assert not self.collected.spans, "the bare run was traced"
        self.collected.spans.clear()
        return [after - before for before, after in pairwise(marks)]

    async def serve(self, lines):
        await self.one_run(False)  # the SDK imports its resources on first use
        self.patches = Patches(self.side)
        for line in lines:
            deadline = time.monotonic() + float(line)
            await self.one_pair()
            while time.monotonic() < deadline:
                await self.one_pair()
            print(json.dumps(self.added()), flush=True)

    async def one_pair(self):
        """A traced and a bare run. Keeps each step's fastest time."""
        for traced in True, False:
            self.patches.switch(traced)
            steps = await self.one_run(traced)
            self.fastest[traced] = list(map(min, self.fastest.get(traced, steps), steps))

    def added(self):
        added = [
            (with_ - without) * 1e6
            for with_, without in zip(self.fastest[True], self.fastest[False], strict=True)
        ]
        rounds = added[1:-1]
        return {
            "us": sum(added) / self.workload.rounds,
            "early_us": sum(rounds[4:24]) / 20,
            "late_us": sum(rounds[-21:-1]) / 20,
            "spans": self.spans,
            "bytes": self.bytes,
        }


if __name__ == "__main__":
    side_name, workload_name = sys.argv[1:]
    logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # printing is not the work
    measurement = Measurement(side_name, Workload(**(COMPARED | WIDE)[workload_name]))
    asyncio.run(measurement.serve(sys.stdin))
