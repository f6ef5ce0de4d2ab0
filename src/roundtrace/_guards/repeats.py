"""Repeated tool calls: their identity, whether they bring anything new, and their failures."""

import json
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from roundtrace._base.options import RepeatGuard
from roundtrace._base.recent import Recent
from roundtrace._base.values import digest

Step = Literal["notice", "escalated", "stop"]

NOT_FROM_THE_USER = "[Runtime notice, not from the user]"


def _whole_if_possible(literal: str) -> float:
    number = float(literal)
    return int(number) if number.is_integer() else number


_decode = json.JSONDecoder(parse_float=_whole_if_possible).raw_decode


def parse_arguments(arguments: Any) -> Any:
    """Arguments as data. Text that is not JSON stays text, and no arguments are `{}`."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    stripped = arguments.strip() or "{}"
    try:
        parsed, end = _decode(stripped)
    except (ValueError, RecursionError):
        return arguments
    return parsed if end == len(stripped) else arguments


def identity(name: str, arguments: Any) -> int | None:
    """A digest of a call's name and parsed arguments; None if they are not JSON data."""
    of_arguments = digest(arguments)
    return of_arguments and (hash((name, of_arguments)) or 1)


class Brought(NamedTuple):
    """What one call brought."""

    name: str
    key: int
    """The call's identity."""
    digest: int | None
    """Of the result. Results that are unknown count as equal."""
    failed: bool
    refused: bool
    """The result is our own text, which is never news."""
    ordinal: int | None
    """Which identical call of the whole run it is; None for a tool that is ignored."""


class Finding(NamedTuple):
    """A repeat that has reached one of the guard's thresholds."""

    step: Step
    times: int
    position: int
    """Which result of the round it is about."""
    kind: Literal["calls", "rounds"] = "calls"
    """Whether `times` counts identical calls, or rounds in a row that brought nothing new."""
    same_result: bool = False


class Progress:
    """Tells whether one conversation is getting anywhere. It keeps digests only.

    A call brings nothing new if it gave that result before, or its tool gave that error twice.
    """

    def __init__(self, guard: RepeatGuard) -> None:
        self._guard = guard
        self._seen: Recent[int, int] = Recent()
        self._streaks: dict[int, tuple[int, int | None]] = {}
        """For each call since the last news: how often it came, and its result if always one."""
        self._stale_rounds = 0
        self._steps_taken: set[Step] = set()

    def judge(self, results: Sequence[Brought]) -> tuple[list[bool], list[Finding]]:
        """Take in one round's results. Gives whether each is new, and the thresholds reached."""
        news = [self._is_new(result) for result in results]
        findings, last_counted = [], None
        for position, result in enumerate(results):
            if news[position]:
                self.start_afresh()
            if result.ordinal is not None:
                last_counted, (times, same) = position, self._count(result, is_new=news[position])
                step = self._step_at(times)
                if step and not (step == "stop" and self._guard.compare_results and any(news)):
                    self._steps_taken.add(step)
                    findings.append(Finding(step, times, position, same_result=same))
        if any(news):  # The round's earlier calls are each the first since the news.
            self._streaks = {r.key: (1, r.digest) for r in results} | self._streaks
        elif last_counted is not None and self._guard.compare_results:
            self._stale_rounds += 1
            step = self._step_at(self._stale_rounds)
            # One call made again and again has had its own notice, and needs no second one.
            if step and step not in self._steps_taken:
                findings.append(Finding(step, self._stale_rounds, last_counted, "rounds"))
        return news, findings

    def hear(self, question: int | None) -> None:
        """A new question is news too, where the same "Go on" again is not."""
        if self._times_seen(hash(question)) == 1:
            self.start_afresh()

    def history_was_cut(self) -> None:
        """The model may need to read things once more, but not those that it was repeating."""
        for mark in [mark for mark, times in self._seen.items() if times == 1]:
            del self._seen[mark]

    def start_afresh(self) -> None:
        self._streaks, self._stale_rounds, self._steps_taken = {}, 0, set()

    def _is_new(self, result: Brought) -> bool:
        if result.refused or not self._guard.compare_results:
            return result.ordinal == 1 and not result.refused
        is_new = self._times_seen(hash((result.key, result.digest))) == 1
        if result.failed and result.digest is not None:
            # Two arguments that draw one error, such as two missing files, are still a search.
            is_new &= self._times_seen(hash((result.name, result.digest))) <= 2
        return is_new

    def _times_seen(self, mark: int) -> int:
        self._seen.put(mark, times := self._seen.get(mark, 0) + 1)
        return times

    def _count(self, result: Brought, *, is_new: bool) -> tuple[int, bool]:
        if not self._guard.compare_results:
            return result.ordinal or 0, False
        earlier = None if is_new else self._streaks.get(result.key)
        times, only_result = earlier or (0, result.digest)
        only_result = only_result if only_result == result.digest else None
        self._streaks[result.key] = times + 1, only_result
        return times + 1, only_result is not None

    def _step_at(self, times: int) -> Step | None:
        notify, escalate = self._guard.notify_after, self._guard.escalate_after
        if self._guard.stop_after is not None and times >= self._guard.stop_after:
            return "stop"
        if times == notify:
            return "notice"
        # These two can be out of order if they came from different `defaults()` blocks.
        return "escalated" if escalate and times == max(escalate, (notify or 0) + 1) else None


class Failures:
    """The calls that have failed every time since the run last got somewhere."""

    def __init__(self, refuse_after: int | None) -> None:
        self._refuse_after = refuse_after or math.inf
        self._counts: Recent[int, tuple[int, int]] = Recent()
        """How many failures in a row, and how many of those said something new."""

    def keeps_failing(self, key: int | None) -> bool:
        """Failures that all differ may be a poll's way to show progress."""
        failures, with_news = self._counts.get(key or 0, (0, 0))
        return failures >= self._refuse_after and with_news < max(failures, 2)

    def record(self, key: int, *, failed: bool) -> None:
        failures, with_news = self._counts.pop(key, (0, 0))
        if failed:
            self._counts.put(key, (failures + 1, with_news))

    def had_news(self, key: int) -> None:
        if key in self._counts:
            failures, with_news = self._counts[key]
            self._counts[key] = failures, with_news + 1

    def forget(self) -> None:
        self._counts.clear()


def notice_text(finding: Finding, name: str) -> str:
    # The name is the model's own text. It is quoted so that it cannot pose as part of the notice.
    quoted, times = json.dumps(name[:80]), finding.times
    if finding.kind == "rounds":
        fact, stop = f"Your last {times} tool rounds only repeated earlier calls or errors.", "them"
    else:
        fact, stop = f"You have called {quoted} with the same arguments {times} times.", "this call"
        fact += " The result was the same each time." * finding.same_result
    if finding.step == "notice":
        advice = "If that is not moving the task forward, try something else."
    else:
        advice = f"Stop repeating {stop}: change your approach, or answer with what you have."
    return f"{NOT_FROM_THE_USER} {fact} {advice}"


def refusal_text(name: str) -> str:
    return (
        f"Not run: {json.dumps(name[:80])} keeps failing with these arguments. "
        "Change the arguments, use another tool, or answer with what you have."
    )
