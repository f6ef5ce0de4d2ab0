"""Gauges of the runs in progress. A span leaves only when it ends, so nothing else shows a hang."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from roundtrace._base.recent import Recent

from . import names

_AGENTS_KEPT = 1000


def _oldest_age(starts: Sequence[int]) -> float:
    return max(time.time_ns() - min(starts), 0) / 1e9 if starts else 0


class OpenRuns:
    """Needs no lock, as each change is one step on a dict."""

    def __init__(self, meter: Meter) -> None:
        self._runs: dict[object, tuple[str, int, int]] = {}
        """For each: its agent, when it started, and in which process."""
        self._agents: Recent[str, None] = Recent(_AGENTS_KEPT)
        """An agent with no run must report 0, or a back end goes on showing its last value."""
        for gauge, measure in (names.OPEN_RUNS, len), (names.OLDEST_RUN_AGE, _oldest_age):
            meter.create_observable_gauge(
                gauge.name, [partial(self._observe, measure)], gauge.unit, gauge.description
            )

    def add(self, run: object, agent: str, started_at: int) -> None:
        self._runs[run] = agent, started_at, os.getpid()
        if agent not in self._agents:
            self._agents.put(agent, None)

    def remove(self, run: object) -> None:
        self._runs.pop(run, None)

    def _observe(
        self, measure: Callable[[Sequence[int]], float], _: CallbackOptions
    ) -> Iterable[Observation]:
        starts: dict[str, list[int]] = {agent: [] for agent in list(self._agents)}
        for agent, started_at, process in self._runs.copy().values():
            if process == os.getpid():  # A forked child never sees its parent's runs end.
                starts.setdefault(agent, []).append(started_at)
        return [Observation(measure(each), {names.AGENT: agent}) for agent, each in starts.items()]
