"""Seeded trees of nested, parallel and streamed runs, whose prompts grow."""

import asyncio
import json
import random
import threading
from collections import Counter
from contextlib import suppress

import pytest
from support.loops import make_loop
from support.wire import Turn

import roundtrace
from roundtrace import Budget, LimitExceeded

PRICE = {"input": 2.5e-6, "output": 1e-5}  # gpt-4o's


class Tree:
    """Each agent asks for its helpers once, and then searches until it is stopped or done."""

    def __init__(self, seed, model, clients, *, steady, most_rounds=None):
        self.random, self.clients = random.Random(seed), clients
        self.steady, self.most_rounds = steady, most_rounds
        self.base, self.page = self.random.randint(300, 2000), self.random.randint(20, 150)
        self.helpers, self.asked, self.runs, self.used = {}, Counter(), {}, []
        self.defiant = set()
        self.lock = threading.Lock()
        self.grow("0", 0)
        model.plays(self.play)

    def grow(self, name, depth):
        count = self.random.randint(0, 2) if depth < 2 else 0
        self.helpers[name] = [f"{name}.{index}" for index in range(count)]
        for helper in self.helpers[name]:
            self.grow(helper, depth + 1)

    def play(self, request):
        name = request.history[0]["content"].partition("\n")[0]
        with self.lock:
            self.asked[name] += 1
            output = 30 if self.steady else self.random.randint(5, 900)
            usage = {"input_tokens": self.base + len(request.text) // 4, "output_tokens": output}
            self.used.append((name, *usage.values()))
        is_done = self.asked[name] == self.most_rounds
        if is_done or not (request.tools_allowed or name in self.defiant):
            return Turn(**usage)
        helpers = self.helpers[name] if self.asked[name] == 1 else []
        calls = [("fetch", {"query": helper}) for helper in helpers]
        return Turn(calls=calls or [("search", {"query": self.asked[name]})], **usage)

    async def agent(self, name, **options):
        stream, at_once = (self.random.random() < 0.5 for _ in range(2))
        loop = make_loop(self.clients, "chat", stream=stream, is_async=True)
        history = [loop.user(name)]
        async with roundtrace.run(name, **options) as self.runs[name]:
            while True:
                said, calls = await loop.ask(history, tools=True)
                if not calls:
                    return "Found it."
                work = [self.execute(tool, given["query"]) for _, tool, given in calls]
                results = await asyncio.gather(*work) if at_once else [await w for w in work]
                history += said + [
                    {"role": "tool", "tool_call_id": call[0], "content": result}
                    for call, result in zip(calls, results, strict=True)
                ]

    async def execute(self, tool, query):
        if tool == "fetch":
            with suppress(LimitExceeded):
                return await self.agent(query)
        return f"{query} " + "word " * (self.page if self.steady else self.random.randint(1, 3000))

    def amounts(self, kind, below="0"):
        weights = {"cost": PRICE.values(), "tokens": (1, 1)}.get(kind)
        return [
            sum(map(lambda a, b: a * b, used, weights)) if weights else 1
            for name, *used in self.used
            if name.startswith(below)
        ]

    def budget(self, kind):
        """Room for some ten to twenty rounds of each agent."""
        rounds = self.random.randint(10, 20) * len(self.helpers)
        tokens = rounds * (self.base + 5 * self.page)
        return {"rounds": rounds, "tokens": tokens, "cost": tokens * PRICE["input"]}[kind]


@pytest.mark.parametrize("seed", range(12))
def test_totals_are_the_sum_of_the_rounds(seed, model, clients, captured):
    tree = Tree(seed, model, clients, steady=False, most_rounds=3)
    clients.run(tree.agent("0"))
    spans = {span.attributes["gen_ai.agent.name"]: span.attributes for span in captured.runs}
    for name, run in tree.runs.items():
        total, span = run.total_usage, spans[name]
        assert total.input_tokens + total.output_tokens == sum(tree.amounts("tokens", name))
        assert run.total_cost == pytest.approx(sum(tree.amounts("cost", name)))
        assert run.usage.input_tokens == sum(used[1] for used in tree.used if used[0] == name)
        assert span["roundtrace.run.total_input_tokens"] == total.input_tokens
        assert span["roundtrace.run.total_output_tokens"] == total.output_tokens
        assert span["roundtrace.run.total_cost_usd"] == pytest.approx(run.total_cost)
        assert run.cost_is_complete and span["roundtrace.run.cost_is_complete"]
        by_tool = json.loads(span["roundtrace.run.estimated_cost_by_tool"])
        assert 0 < sum(tool["input_tokens"] for tool in by_tool.values()) < total.input_tokens
    whole = tree.runs["0"].total_usage.input_tokens
    assert sum(s.attributes.get("gen_ai.usage.input_tokens", 0) for s in captured.spans) == whole
    assert captured.total("gen_ai.client.inference.usage.input_tokens") == whole
    assert captured.total("roundtrace.cost") == pytest.approx(tree.runs["0"].total_cost)


@pytest.mark.parametrize("kind", ["cost", "tokens", "rounds"])
@pytest.mark.parametrize("seed", range(12))
def test_a_steady_tree_uses_most_of_its_budget_and_no_more(seed, kind, model, clients, captured):
    tree = Tree(seed, model, clients, steady=True)
    limit = tree.budget(kind)
    assert clients.run(tree.agent("0", budget=Budget(**{kind: limit}))) == "Found it."
    assert 0.7 * limit <= sum(tree.amounts(kind)) <= limit
    assert all(not span.failed for span in captured.runs)


@pytest.mark.parametrize("kind", ["cost", "tokens", "rounds"])
@pytest.mark.parametrize("seed", range(12))
def test_the_stated_worst_overshoot_holds(seed, kind, model, clients, captured):
    """Sizes jump at random, and half of the agents ignore the wrap-up."""
    tree = Tree(seed, model, clients, steady=False)
    tree.defiant = {name for name in tree.helpers if tree.random.random() < 0.5}
    limit = tree.budget(kind) // (3 if kind == "rounds" else 1) or tree.budget(kind)
    with suppress(LimitExceeded):
        clients.run(tree.agent("0", budget=Budget(**{kind: limit})))
    spent, past_the_limit = 0, Counter()
    for (name, *_), amount in zip(tree.used, tree.amounts(kind), strict=True):
        spent += amount
        past_the_limit[name] += spent > limit
    for name, rounds in past_the_limit.items():
        assert rounds <= 2 + (name in tree.defiant)
