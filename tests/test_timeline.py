"""What a person sees without a click: markers, runs in progress, and the terminal."""

import io
import os
import threading
import time

import pytest
from rich.console import Console
from support.loops import make_loop
from support.wire import Turn, calling

import roundtrace
from roundtrace import Budget, RepeatGuard, ToolCall, Usage
from roundtrace._export import console
from roundtrace._export.console import TreePrinter


def markers(captured):
    found = [span for span in captured.spans if "roundtrace.marker" in span.attributes]
    assert all(span.start_ns == span.end_ns for span in found)
    return found


def test_each_decision_has_a_span_that_says_what_happened(model, clients, captured):
    @roundtrace.tool
    def search():
        raise OSError

    model.plays(lambda request: calling() if request.tools_allowed else Turn(refusal=True))
    with roundtrace.run("looping", max_tool_rounds=5, repeats=RepeatGuard(), labels={"a": "b"}):
        clients.run(make_loop(clients, "chat").run(lambda *_: search()))
    assert [span.name for span in markers(captured)] == [
        "warning: 3 of 5 tool rounds left",
        "repeat notice: search",
        "warning: 1 of 5 tool rounds left",
        "tool refused: search (repeated_failure)",
        "round limit of 5 reached",
        "repeat escalated: search",
        "model refusal (declined)",
    ]
    carriers = [span.span_id for span in captured.spans for _ in span.events]
    assert [span.parent_id for span in markers(captured)[:-1]] == carriers
    assert {span.attributes["a"] for span in markers(captured)} == {"b"}
    refused = captured.tools[-1]
    assert (refused.failed, refused.attributes["error.type"]) == (True, "tool_refused")


def test_budgets_watched_loops_and_declines(model, clients, captured):
    model.plays(lambda r: calling() if r.tools_allowed else Turn("I can't help with that."))
    with roundtrace.run("watched", budget=Budget(rounds=10)):
        clients.run(make_loop(clients, "chat").run(lambda *_: "-"))
    assert {
        "repeat notice: search [not applied]",
        "stuck in a loop [not applied]",
        "warning: budget for rounds is low",
        "budget for rounds ran out",
        "model declined in text",
    } <= {span.name for span in markers(captured)}


def test_gauges_show_a_run_that_has_exported_nothing(captured, monkeypatch):
    def gauges():
        return [captured.total(f"roundtrace.{name}") for name in ("open_runs", "oldest_run_age")]

    now = [time.time_ns()]
    monkeypatch.setattr(time, "time_ns", lambda: now[0])
    with roundtrace.run("hung"):
        now[0] += 90 * 10**9
        with roundtrace.run("hung"):
            assert gauges() == [2, 90]
            if (child := os.fork()) == 0:
                os._exit(int(gauges()[0]))
            assert os.waitpid(child, 0)[1] == 0
    assert [point.value for point in captured.metrics["roundtrace.open_runs"]] == [0]
    assert gauges() == [0, 0]


@pytest.fixture
def screen(captured):
    screen = io.StringIO()
    screen.printer = TreePrinter(Console(file=screen, width=90))
    captured.tracer_provider.add_span_processor(screen.printer)
    return screen


def one_round(run, *calls, **request):
    with run.round(provider="acme", model="m1", **request) as round_:
        round_.finish(usage=Usage(1, 1), output="Done.", tool_calls=calls)


def test_the_tree_shows_content_cut_to_fit_and_as_text(screen):
    @roundtrace.tool(failed=lambda result: result == "Nothing found.")
    def search(query):
        return {"a": "\x1b[2J[bold]\n" + "long " * 999, "b": "Nothing found."}[query]

    with roundtrace.run("debugging", capture_content=True) as run:
        one_round(run, *(ToolCall("search", {"query": query}) for query in "ab"), input="Where?")
        search("a"), search("b")
        one_round(run)
    shown = [line.lstrip("│├└─ ") for line in screen.getvalue().splitlines()]
    assert shown[3] == 'arguments: {"query":"a"}'
    assert shown[4].startswith(r"result: \x1b[2J[bold] long long") and shown[4].endswith("…")
    assert {"error: Nothing found.", "question: Where?", "answer: Done."} <= set(shown)
    assert shown[-1] == f"trace {run.trace_id}"


def test_a_run_that_hangs_prints_what_it_has(screen, monkeypatch):
    monkeypatch.setattr(console, "SLOW_SECONDS", 0.05)
    with roundtrace.run("slow") as run:
        with roundtrace.run("helper") as helper:
            one_round(helper)
            deadline = time.monotonic() + 30
            while "round 0" not in screen.getvalue() and time.monotonic() < deadline:
                threading.Event().wait(0.01)
            assert screen.getvalue().startswith(f"slow  running, in trace {run.trace_id}\n")
            assert "helper  round 0" in screen.getvalue()
        one_round(run)
        assert screen.getvalue().count("round 0") == 2
    assert screen.getvalue().count("round 0") == 2
    assert screen.getvalue().splitlines()[-1].startswith("└── slow  1 round")


def test_a_long_run_waits_in_bounded_memory(screen):
    with roundtrace.run("long") as run:
        for _ in range(console.MOST_WAITING + 50):
            one_round(run)
        assert [span.ended_below for span in screen.printer._open.values()] == [[]]
    assert screen.getvalue().count("m1") == console.MOST_WAITING + 50
    assert not (screen.printer._open or screen.printer._nearest_ours)


def test_a_misspelt_name_raises_where_it_would_give_zero(captured):
    with roundtrace.run("cheap") as run:
        one_round(run)
    assert captured.total("roundtrace.cost") == 0
    assert captured.total("roundtrace.rounds", {"roundtrace.round.refusal_reason": "declined"}) == 0
    with pytest.raises(ValueError, match=r"did you mean 'roundtrace\.cost'"):
        captured.total("roundtrace.costs")
    with pytest.raises(ValueError, match=r"did you mean 'gen_ai\.agent\.name'"):
        captured.total("roundtrace.rounds", {"gen_ai.agent": "cheap"})
