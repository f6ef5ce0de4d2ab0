"""Cost by tool, against a model that counts words and so knows the truth."""

import json
import random
import re
from collections import Counter

import pytest
from support.loops import LOOPS, make_loop
from support.wire import Turn

import roundtrace
from roundtrace import ToolCall, ToolResult, Usage

# A word is one token, however long, so no fixed rate of characters would get both tools right.
WORDS = {"search": "ab ", "fetch": "abcdefgh "}
TOOLS = [{"type": "function", "function": {"name": name}} for name in WORDS]


class Counting:
    def __init__(self, script):
        self.script, self.truth = iter(script), Counter()

    def __call__(self, request):
        seen = {tool: len(re.findall(word, request.text)) for tool, word in WORDS.items()}
        self.truth.update(seen)
        calls = [(name, {"query": size}) for name, size in next(self.script, ())]
        turns = len(re.findall("query", request.text))
        return Turn(calls=calls, input_tokens=500 + sum(seen.values()) + 20 * turns)


def execute(name, arguments):
    return WORDS[name] * arguments["query"]


def script(seed, rounds=12):
    sizes = random.Random(seed)
    tools = [*WORDS, *sizes.choices(list(WORDS), k=rounds - 2)]
    return [[(tool, sizes.randint(300, 3000))] for tool in tools]


def tokens(run):
    return {tool: share.input_tokens for tool, share in run.cost_by_tool.items()}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_each_tool_accounts_for_its_results_in_all_later_rounds(
    name, stream, model, clients, captured
):
    model.plays(counting := Counting(script(name)))
    with roundtrace.run("supervisor") as run, roundtrace.run("helper"):
        clients.run(make_loop(clients, name, stream=stream).run(execute))
    assert tokens(run) == pytest.approx(counting.truth, rel=0.01)
    for tool, share in run.cost_by_tool.items():
        of_tool = {"gen_ai.tool.name": tool, "gen_ai.agent.name": "helper"}
        counted = captured.total("roundtrace.tool.estimated_input_tokens", of_tool)
        assert counted == pytest.approx(share.input_tokens, abs=1)
        cost = captured.total("roundtrace.tool.estimated_cost", of_tool)
        assert cost == pytest.approx(share.cost or 0)
        assert name != "chat" or share.cost == pytest.approx(
            counting.truth[tool] * 2.5e-6, rel=0.01
        )
    assert captured.total("roundtrace.cost") == pytest.approx(run.total_cost or 0)


def test_results_of_one_round_are_split_by_size(model, clients, captured, monkeypatch):
    monkeypatch.setitem(WORDS, "fetch", "xy ")
    model.plays(counting := Counting([[("search", 300), ("fetch", 2700)]] * 3))
    with roundtrace.run("agent") as run:
        clients.run(make_loop(clients, "messages").run(execute))
    assert tokens(run) == pytest.approx(counting.truth, rel=0.05)


def in_a_window(history):
    return [history[0], *history[1:][-6:]]


def with_old_results_cleared(history):
    old = (
        m | {"content": "gone"} if isinstance(m, dict) and m["role"] == "tool" else m
        for m in history[:-5]
    )
    return [*old, *history[-5:]]


@pytest.mark.parametrize("cut", [in_a_window, with_old_results_cleared])
@pytest.mark.parametrize("seed", range(5))
def test_results_that_leave_the_history_stop_counting(seed, cut, model, clients, captured):
    model.plays(counting := Counting(script(seed, 20)))
    with roundtrace.run("agent") as run:
        clients.run(make_loop(clients, "chat").run(execute, before_request=cut))
    assert tokens(run) == pytest.approx(counting.truth, rel=0.1)


def test_results_from_an_earlier_run_count_by_their_size(model, clients, captured, monkeypatch):
    monkeypatch.setitem(WORDS, "fetch", "xyz ")
    model.plays(counting := Counting([[("fetch", 2000)]]))
    loop = make_loop(clients, "responses")
    history = clients.run(loop.run(execute))
    counting.truth.clear()
    with roundtrace.run("second turn") as run:
        clients.run(loop.run(execute, [*history, loop.user("And?")]))
    assert tokens(run) == {"fetch": pytest.approx(counting.truth["fetch"], rel=0.01)}


@pytest.mark.parametrize("reasoning_is_sent_back", [False, True])
def test_caching_and_reasoning(reasoning_is_sent_back, captured):
    roundtrace.set_prices({"m1": roundtrace.Price(10, 50, cache_read=1, cache_write=12.5)})
    turn, results, last = 520 if reasoning_is_sent_back else 20, [], 0
    try:
        with roundtrace.run("agent") as run:
            for index in range(4):
                whole = 5000 + index * (1000 + turn)
                with run.round(provider="acme", model="m1", tools=TOOLS, tool_results=results) as r:
                    usage = Usage(whole, 520, last, whole - last, reasoning_tokens=500)
                    r.finish(usage=usage, tool_calls=[ToolCall("search", {"n": index}, str(index))])
                results, last = [ToolResult(str(index), output="word " * 900)], whole
    finally:
        roundtrace.set_prices({})
    # Three results are written to the cache once each, and read three times in all.
    assert run.cost_by_tool == {"search": (6000, pytest.approx(3000 * 12.5e-6 + 3000 * 1e-6))}
    shown = json.loads(captured.runs[0].attributes["roundtrace.run.estimated_cost_by_tool"])
    assert shown == {"search": {"input_tokens": 6000, "cost_usd": 0.0405}}
