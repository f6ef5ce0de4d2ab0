"""Totals over nested runs, and the attributes and labels that say whose they are."""

import asyncio
import enum
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest
from support.loops import ONE_PER_API, make_loop
from support.wire import Turn, calling

import roundtrace
from roundtrace import ToolCall, Usage

ASK = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
ROUND = 100 * 2.5e-6 + 20 * 1e-5


@pytest.fixture
def ask(model, clients):
    return lambda **more: clients.get("openai").chat.completions.create(**ASK | more)


def test_own_figures_stay_the_runs_own(ask, captured):
    with roundtrace.run("supervisor") as run:
        ask()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(roundtrace.agent(lambda _: ask(), name="helper"), range(3)))
    assert (run.usage, run.total_usage) == (Usage(100, 20), Usage(400, 80))
    assert (run.cost, run.total_cost) == pytest.approx((ROUND, 4 * ROUND))
    assert run.trace_id == f"{captured.runs[0].trace_id:032x}"


@pytest.mark.parametrize("hole", ["price", "usage", "left early"])
def test_a_hole_in_a_nested_run_shows_in_every_total(hole, ask, captured):
    with roundtrace.run("supervisor") as run:
        ask()
        assert run.cost_is_complete
        with roundtrace.run("helper", stream_usage=False):
            if hole == "price":
                ask(model="home-made")
            elif hole == "usage":
                list(ask(stream=True))
            else:
                ask(stream=True).close()
    assert (run.total_cost, run.cost_is_complete) == (pytest.approx(ROUND), False)
    assert captured.runs[0].attributes["roundtrace.run.cost_is_complete"] is False


def test_a_run_waits_for_the_stream_that_a_nested_run_returned(ask, captured):
    helper = roundtrace.agent(lambda: ask(stream=True), name="helper", stream_usage=True)
    stream = roundtrace.agent(helper, name="supervisor")()
    assert captured.runs == []
    list(stream)
    supervisor, inner = captured.runs
    assert supervisor.attributes["roundtrace.run.total_cost_usd"] == pytest.approx(ROUND)
    assert supervisor.attributes["roundtrace.run.cost_is_complete"]
    assert supervisor.end_ns >= inner.end_ns


def test_but_not_for_a_nested_run_that_goes_on(ask, captured):
    started, go_on = threading.Event(), threading.Event()

    @roundtrace.agent
    def background():
        started.set(), go_on.wait(30), ask()

    with ThreadPoolExecutor(1) as pool:
        with roundtrace.run("request") as run:
            pool.submit(background), started.wait(30)
        assert captured.runs[0].attributes["roundtrace.run.cost_is_complete"] is False
        go_on.set()
    assert run.total_usage == Usage(100, 20)


def test_no_trace_id_where_nothing_is_traced():
    with roundtrace.run("untraced") as run:
        assert run.trace_id is None


def test_attributes_and_labels_merge_by_key_and_are_inherited(model, ask, captured):
    model.plays(calling(), Turn())
    with (
        roundtrace.defaults(labels={"tenant": "other", "plan": "free"}, attributes={"a": 1}),
        roundtrace.run("outer", labels={"tenant": "acme"}, attributes={"user.id": "u-7"}),
        roundtrace.run("inner", labels={"plan": "pro"}, attributes={"a": 2}),
    ):
        ask()
    keys = "tenant", "plan", "user.id", "a"
    assert [[span.attributes[key] for key in keys] for span in captured.spans] == [
        ["acme", "free", "u-7", 1],
        *[["acme", "pro", "u-7", 2]] * 3,
    ]
    for name, points in captured.metrics.items():
        for point in points:
            assert "user.id" not in point.attributes
            assert ("tenant" in point.attributes) == (point.count is None and "_run" not in name), (
                name
            )
    assert captured.total("roundtrace.cost", {"tenant": "acme", "plan": "pro"}) == ROUND


def test_they_do_not_reach_work_that_outlives_the_run(ask, clients, captured):
    async def request():
        async def worker():
            await asyncio.sleep(0)
            ask(), roundtrace.agent(ask, name="later")()

        async with roundtrace.run("first", labels={"tenant": "acme"}, attributes={"user.id": "7"}):
            task = asyncio.create_task(worker())
        await task

    clients.run(request())
    assert [{"tenant", "user.id"} <= s.attributes.keys() for s in captured.spans] == [
        True,
        *[False] * 3,
    ]


@pytest.mark.parametrize("floods", ["values", "keys"])
def test_a_flood_of_labels_leaves_the_alerts_their_series(floods, captured, caplog):
    def one(name, labels, **reply):
        with roundtrace.run(name, labels=labels) as run, run.round(provider="acme") as round_:
            round_.finish(usage=Usage(1, 1), **reply)

    for n in range(2500):
        one("support", {"tenant": n} if floods == "values" else {f"key{n}": "x"})
    one("newcomer", {"tenant": "late"}, refusal=True)
    one("unlabelled", None, tool_calls=[ToolCall("search")])
    points = captured.metrics["roundtrace.rounds"]
    assert len(points) == 1003
    assert not any("otel.metric.overflow" in point.attributes for point in points)
    assert captured.total("roundtrace.rounds", {"gen_ai.agent.name": "support"}) == 2500
    assert captured.total("roundtrace.rounds", {"roundtrace.labels_dropped": True}) == 1501
    assert captured.total("roundtrace.rounds", {"roundtrace.round.outcome": "refusal"}) == 1
    assert caplog.text.count("go without their labels") == 1


def test_ordinary_values(captured):
    plan, user = enum.Enum("Plan", {"PRO": "pro"}).PRO, uuid.uuid4()
    given = {"user": user, "plan": plan, "none": None, "tags": ["a"], "long": "é" * 999, "ok": True}
    with roundtrace.run("run", attributes=given | {"gen_ai.agent.name": "x"}, labels={"org": 7}):
        pass
    found = captured.runs[0].attributes
    assert [found.get(key) for key in given] == [str(user), "pro", None, ["a"], "é" * 256, True]
    assert (found["org"], found["gen_ai.agent.name"]) == ("7", "run")


@pytest.mark.parametrize(
    "options",
    [
        {"attributes": ["user"]},
        {"attributes": {"user": {"id": 7}}},
        {"attributes": {"user": [1, "a"]}},
        {"attributes": {7: "a"}},
        {"attributes": {None: "a"}},
        {"attributes": {"roundtrace.run.outcome": "fine"}},
        {"attributes": {"gen_ai.usage.input_tokens": 7}},
        {"attributes": dict.fromkeys(map(str, range(33)), 1)},
        {"labels": {"gen_ai_agent_name": "a"}},
        {"labels": {"instance": "a"}},
        {"labels": {"my tenant": "a"}},
        {"labels": {"tenant": 0.5}},
    ],
    ids=lambda options: str(options)[:50],
)
def test_a_bad_one_raises_where_it_is_given(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        roundtrace.defaults(**options)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ONE_PER_API)
@pytest.mark.parametrize(
    ("turn", "is_complete"), [(Turn("word" * 20, cut=True), False), (Turn(status=400), True)]
)
def test_a_reply_that_was_lost_may_be_billed_and_a_rejection_is_not(
    turn, is_complete, name, stream, is_async, model, clients, captured
):
    model.plays(turn)
    loop = make_loop(clients, name, stream=stream, is_async=is_async)
    with roundtrace.run("failing") as run, suppress(Exception):
        clients.run(loop.run(lambda *_: "found"))
    assert [span.failed for span in captured.rounds] == [True]
    assert run.cost_is_complete is is_complete


def test_a_request_that_reached_no_server_costs_nothing(captured):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        client = openai.OpenAI(api_key="fake", base_url=url, max_retries=0)
        with pytest.raises(openai.APIConnectionError), roundtrace.run("failing") as run:
            client.responses.create(model="gpt-4o", input="Hi")
    assert run.cost_is_complete
