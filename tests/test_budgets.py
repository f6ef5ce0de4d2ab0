"""Budgets, through the real SDKs, with models that obey and models that do not."""

import asyncio
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from support.loops import LOOPS, ONE_PER_API, make_loop
from support.wire import Turn, calling

import roundtrace
from roundtrace import Budget, LimitExceeded, ToolCall, ToolRefused, Usage

LOW, USED_UP = "budget for this task is running low", "budget for this task is used up"
ASK = [{"role": "user", "content": "Find it."}]
SEARCH = [{"type": "function", "function": {"name": "search"}}]


def runaway(obeys=True, **usage):
    """A model that never stops by itself, and whose input grows with its history."""
    serial = itertools.count()

    def play(request):
        tokens = {"input_tokens": 1000 + len(request.text) // 4, **usage}
        if obeys and not request.tools_allowed:
            return Turn(**tokens)
        return Turn(calls=[("search", {"query": next(serial)})], **tokens)

    return play


def pages(name, arguments):
    return f"Page {arguments}. " + "Lorem ipsum. " * 20


def outcomes(captured):
    return [run.attributes["roundtrace.run.outcome"] for run in captured.runs]


def decisions(captured):
    keys = "roundtrace.guard.kind", "roundtrace.guard.applied"
    events = (e for e in captured.events if e.name.startswith("roundtrace.budget"))
    return [(e.name.partition("_")[2], *map(e.attributes.get, keys)) for e in events]


def tokens(usage):
    return usage.input_tokens + usage.output_tokens


def run_loop(clients, name="chat", execute=pages, stream=False, **options):
    with roundtrace.run("agent", **options) as run:
        clients.run(make_loop(clients, name, stream=stream).run(execute, most=200))
    return run


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_a_runaway_is_warned_once_and_answers_within_its_tokens(
    name, stream, model, clients, captured
):
    model.plays(runaway())
    run = run_loop(clients, name, stream=stream, budget=Budget(tokens=25_000))
    assert 0.7 * 25_000 <= tokens(run.usage) <= 25_000
    assert decisions(captured) == [("warning", "tokens", True), ("limit", "tokens", True)]
    assert model.requests[-2].text.count(LOW) == 1
    assert USED_UP in model.requests[-1].text
    assert outcomes(captured) == ["budget"]


@pytest.mark.parametrize("name", ONE_PER_API)
def test_cost(name, model, clients, captured):
    model.plays(runaway())
    limit = 0.01 if name == "gemini" else 0.08
    assert 0.7 * limit <= run_loop(clients, name, budget=Budget(cost=limit)).cost <= limit
    assert decisions(captured)[-1] == ("limit", "cost", True)


@pytest.mark.parametrize("rounds", [1, 2, 7])
def test_rounds_include_the_answer(rounds, model, clients, captured):
    model.plays(runaway())
    run_loop(clients, budget=Budget(rounds=rounds))
    assert [r.tools_allowed for r in model.requests] == [True] * (rounds - 1) + [False]


def test_seconds(model, clients, captured, monkeypatch):
    now, play = [time.time_ns()], runaway()

    def taking(seconds, work):
        return lambda *given: now.__setitem__(0, now[0] + seconds * 10**9) or work(*given)

    monkeypatch.setattr(time, "time_ns", lambda: now[0])
    model.plays(taking(2, play))
    run_loop(clients, execute=taking(3, pages), budget=Budget(seconds=60))
    (run,) = captured.runs
    assert 42 <= (run.end_ns - run.start_ns) / 1e9 <= 60
    assert decisions(captured) == [("warning", "seconds", True), ("limit", "seconds", True)]


def test_a_run_that_fits_is_left_alone(model, clients, captured):
    model.plays(calling(query="a"), Turn())
    run_loop(clients)
    unguarded = model.requests[0].raw
    model.reset(), model.plays(calling(query="a"), Turn())
    run_loop(clients, budget=Budget(cost=5, tokens=10**6, seconds=600, rounds=20))
    assert model.requests[0].raw == unguarded
    assert "Runtime notice" not in model.requests[1].text
    assert (captured.events, outcomes(captured)) == ([], ["completed"] * 2)


def test_a_large_result_is_foreseen(model, clients, captured):
    model.plays(runaway())
    sizes = iter([10, 10, 10, 6000])
    run = run_loop(clients, execute=lambda *_: "word " * next(sizes), budget=Budget(tokens=20_000))
    assert (len(model.requests), tokens(run.usage) <= 20_000) == (5, True)


def test_an_answer_that_loses_the_cache_is_foreseen(model, clients, captured):
    """On Anthropic, forbidding tools costs the request its cached messages."""
    serial = itertools.count()

    def play(request):
        index, uses_tools = next(serial), request.tools_allowed
        cached = 20_000 * bool(index and uses_tools)
        use = {"type": "tool_use", "id": f"c{index}", "name": "search", "input": {"query": index}}
        used = {"input_tokens": 20_500 - cached, "cache_read_input_tokens": cached}
        return Turn(
            body={
                "id": "m",
                "model": "claude-sonnet-4-5",
                "content": [use if uses_tools else {"type": "text", "text": "Done."}],
                "stop_reason": "tool_use" if uses_tools else "end_turn",
                "usage": used | {"output_tokens": 20},
            }
        )

    model.plays(play)
    assert 0.21 <= run_loop(clients, "messages", budget=Budget(cost=0.3)).cost <= 0.3


def test_a_model_with_no_price_is_bounded(model, clients, captured, caplog):
    model.plays(runaway())
    loop = make_loop(clients, "chat")
    loop.model = "home-made"
    with roundtrace.run("agent", budget=Budget(cost=0.25)) as run:
        clients.run(loop.run(pages))
    assert 0.175 <= (run.usage.input_tokens * 15 + run.usage.output_tokens * 75) / 1e6 <= 0.25
    assert (run.total_cost, run.cost_is_complete) == (None, False)
    assert caplog.text.count("no price for a model") == 1


@pytest.mark.parametrize("budget", [Budget(tokens=10_000), Budget(cost=0.025)])
def test_a_stream_with_no_usage_is_bounded(budget, model, clients, captured, caplog):
    model.plays(runaway())
    create, messages = clients.get("openai").chat.completions.create, list(ASK)
    with roundtrace.run("agent", budget=budget, stream_usage=False) as run:
        for _ in range(100):
            chunks = create(model="gpt-4o", messages=messages, tools=SEARCH, stream=True)
            ids = [
                c.id for chunk in chunks for c in chunk.choices[0].delta.tool_calls or () if c.id
            ]
            if not ids:
                break
            call = {
                "id": ids[0],
                "type": "function",
                "function": {"name": "search", "arguments": "{}"},
            }
            messages.append({"role": "assistant", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": ids[0], "content": pages("", ids)})
    assert 5000 <= sum(len(request.text) / 4 for request in model.requests) <= 13_000
    assert (run.usage, run.cost_is_complete, outcomes(captured)) == (Usage(), False, ["budget"])
    assert caplog.text.count("got no usage") == 1


@pytest.mark.parametrize("name", ONE_PER_API)
def test_a_model_that_ignores_the_wrap_up_gets_one_more_request(name, model, clients, captured):
    model.plays(runaway(obeys=False))
    ran = []

    @roundtrace.tool
    def search(query) -> str:
        ran.append(query)
        return str(query)

    with pytest.raises(LimitExceeded, match="budget for rounds") as raised:
        run_loop(clients, name, lambda _, given: search(**given), budget=Budget(rounds=5))
    assert (raised.value.reason, len(model.requests), len(ran)) == ("budget", 6, 4)
    assert not isinstance(raised.value, roundtrace.RoundLimitExceeded)
    assert captured.tools[-1].events[0].attributes["roundtrace.guard.reason"] == "budget"
    assert outcomes(captured) == ["budget"]


def in_prose(clients, shape):
    messages = list(ASK)
    for _ in range(50):
        reply = clients.get("openai").chat.completions.create(model="gpt-4o", messages=messages)
        if not (said := reply.choices[0].message.content).startswith("Action"):
            return said
        if shape == "turns":
            messages += [
                {"role": "assistant", "content": said},
                {"role": "user", "content": "Seen."},
            ]
        else:
            messages = [{"role": "user", "content": f"{messages[0]['content']}{said} Seen."}]
    return None


def test_an_agent_that_calls_tools_in_prose_is_told_to_answer(model, clients, captured):
    model.plays(lambda request: Turn("Final." if USED_UP in request.text else "Action: search"))
    assert roundtrace.agent(in_prose, budget=Budget(rounds=8))(clients, "turns") == "Final."
    assert len(model.requests) == 8
    assert decisions(captured) == [("warning", "rounds", True), ("limit", "rounds", True)]


@pytest.mark.parametrize("shape", ["turns", "one growing message"])
def test_and_is_stopped_if_it_will_not(shape, model, clients, captured):
    model.plays(Turn("Action: search"))
    with pytest.raises(LimitExceeded):
        roundtrace.agent(in_prose, budget=Budget(rounds=8))(clients, shape)
    assert (len(model.requests), outcomes(captured)) == (9, ["budget"])


def test_single_questions_are_not_changed_and_may_use_all_of_it(model, clients, captured):
    with roundtrace.run("pipeline", budget=Budget(rounds=3)):
        for _ in range(3):
            clients.get("openai").chat.completions.create(model="gpt-4o", messages=ASK)
    assert [request.history for request in model.requests] == [ASK] * 3
    assert (captured.events, outcomes(captured)) == ([], ["completed"])


def test_requests_that_fail_use_up_rounds_but_no_tokens(model, clients, captured):
    model.plays(Turn(status=500))
    with pytest.raises(LimitExceeded), roundtrace.run("retries", budget=Budget(rounds=4)) as run:
        for _ in range(50):
            with pytest.raises(Exception, match=r"scripted failure|budget") as raised:
                run_once = make_loop(clients, "chat").ask(ASK, tools=True)
                clients.run(run_once)
            if raised.type is LimitExceeded:
                raise raised.value
    assert (len(model.requests), run.cost_is_complete) == (5, True)


def supervised(model, helpers=1):
    """The supervisor asks for `fetch`, whose tool is a sub-agent that searches for ever."""
    play = runaway()

    def turn(request):
        if "Supervise" in request.text and request.tools_allowed:
            return Turn(calls=[("fetch", {"query": n}) for n in range(helpers)], input_tokens=1000)
        return play(request)

    model.plays(turn)
    return [{"role": "user", "content": "Supervise."}]


@pytest.mark.parametrize("helpers", [1, 3])
@pytest.mark.parametrize("nested", [True, False], ids=["a run of its own", "in the same run"])
def test_a_supervisor_has_room_for_its_answer(nested, helpers, model, clients, captured):
    loop, history = make_loop(clients, "chat"), supervised(model, helpers)

    async def helper(*_):
        await loop.run(pages)
        return "Found."

    with roundtrace.run("supervisor", budget=Budget(rounds=12)):
        clients.run(loop.run(roundtrace.agent(helper) if nested else helper, history))
    assert len(model.requests) == 12
    assert "Supervise" in model.requests[-1].text
    assert set(outcomes(captured)) == {"budget"}


def test_a_helpers_own_budget_does_not_end_its_supervisor(model, clients, captured):
    loop, play = make_loop(clients, "chat"), runaway()
    script = iter([calling("fetch"), calling("fetch"), Turn()])
    model.plays(lambda request: next(script) if "Supervise" in request.text else play(request))

    @roundtrace.agent(budget=Budget(rounds=3))
    async def helper(*_):
        return str(len(await loop.run(pages)))

    with roundtrace.run("supervisor", budget=Budget(rounds=40)):
        clients.run(loop.run(helper, [{"role": "user", "content": "Supervise."}]))
    assert (len(model.requests), outcomes(captured)) == (9, ["completed", "budget", "budget"])


def test_code_that_starts_agents_without_end_is_stopped(model, clients, captured):
    model.plays(runaway())
    with pytest.raises(LimitExceeded), roundtrace.run("batch", budget=Budget(rounds=10)):
        for _ in range(50):
            run_loop(clients)
    # One round was kept for the batch's own answer, and four agents had a spare request.
    assert (len(model.requests), set(outcomes(captured))) == (9 + 4, {"budget"})


def test_threads_share_one_budget(model, clients, captured):
    model.plays(runaway())
    loop = make_loop(clients, "chat")
    helper = roundtrace.agent(lambda _: asyncio.run(loop.run(pages)), name="helper")
    with roundtrace.run("batch", budget=Budget(rounds=40)), ThreadPoolExecutor(3) as pool:
        list(pool.map(helper, range(3)))
    assert 36 <= len(model.requests) <= 40


def test_defaults_give_a_budget_and_the_tightest_binds(model, clients, captured):
    model.plays(runaway())
    with roundtrace.defaults(budget=Budget(rounds=3, tokens=10**6)):
        run_loop(clients)
        run_loop(clients, budget=Budget(rounds=9, cost=9))
        run_loop(clients, budget=Budget(rounds=2))
    assert [run.attributes["roundtrace.run.rounds"] for run in captured.runs] == [3, 3, 2]


def test_signed_thinking_gets_the_text_through_attach_notices(model, clients, captured):
    model.plays(runaway())
    with roundtrace.run("agent", budget=Budget(rounds=7)) as run:
        loop = make_loop(clients, "messages-signed")
        history = clients.run(loop.run(pages, before_request=run.attach_notices))
    kept = json.dumps(history, default=str)
    assert (len(model.requests), kept.count(LOW), kept.count(USED_UP)) == (7, 1, 1)


@pytest.mark.parametrize("reads", ["before", "inside"])
def test_a_manual_loop(reads, captured):
    texts = []
    with roundtrace.run("agent", budget=Budget(tokens=20_000)) as run:
        for index in itertools.count():
            texts.append(run.take_notices() or "")
            is_allowed = reads == "before" and run.tools_allowed
            with run.round(provider="acme") as round_:
                is_allowed = is_allowed or run.tools_allowed
                calls = [ToolCall("search", {"page": index})] * is_allowed
                round_.finish(usage=Usage(1000 + 100 * index, 20), tool_calls=calls)
            if not calls:
                break
    assert 14_000 <= tokens(run.usage) <= 20_000
    assert ("".join(texts).count(LOW), USED_UP in texts[-1]) == (1, True)
    assert decisions(captured) == [("warning", "tokens", True), ("limit", "tokens", True)]


def test_a_manual_loop_that_never_asks_is_stopped(captured):
    with pytest.raises(LimitExceeded), roundtrace.run("agent", budget=Budget(tokens=900)) as run:
        for _ in range(50):
            with run.round(provider="acme") as round_:
                round_.finish(tool_calls=[ToolCall("search")])
    assert len(captured.rounds) <= 9


def test_asking_after_the_answer_changes_no_outcome(captured):
    with roundtrace.run("agent", budget=Budget(rounds=2)) as run:
        with run.round(provider="acme") as round_:
            round_.finish()
        assert not run.tools_allowed
    assert outcomes(captured) == ["completed"]


CAP = Budget(tool_calls={"search": 3})


def tool_outcomes(captured):
    return [span.attributes["roundtrace.tool.outcome"] for span in captured.tools]


@pytest.mark.parametrize("name", ONE_PER_API)
def test_a_cap_holds_within_a_round_and_spares_the_other_tools(name, model, clients, captured):
    searches = [("search", {"query": n}) for n in range(5)]
    model.plays(Turn(calls=searches), calling(query=9), calling("fetch", query=0), Turn())
    tools = {n: roundtrace.tool(lambda query: f"Got {query}.", name=n) for n in ("search", "fetch")}
    run_loop(clients, name, lambda n, given: tools[n](**given), budget=CAP)
    assert tool_outcomes(captured) == ["ok"] * 3 + ["refused"] * 3 + ["ok"]
    assert {event.attributes["roundtrace.guard.reason"] for event in captured.events} == {"budget"}
    assert "Do not call it again" in model.requests[1].text
    assert outcomes(captured) == ["completed"]


@pytest.mark.parametrize(
    ("result", "refusal"), [({"a": 1}, dict), ([1], list), (None, type(None)), (7, ToolRefused)]
)
def test_a_capped_tool_never_runs_and_keeps_its_type_if_it_can(result, refusal, captured):
    ran = []
    search = roundtrace.tool(lambda: ran.append(1) or result, name="search")
    with roundtrace.run("outer", budget=CAP):
        for _ in range(4):
            try:
                given = roundtrace.agent(search, name="inner")()
            except ToolRefused as error:
                given = error
    assert (len(ran), type(given)) == (3, refusal)


@pytest.mark.parametrize("name", ONE_PER_API)
def test_an_undecorated_tool_is_taken_off_the_list(name, model, clients, captured):
    def play(request):
        if '"search"' in json.dumps(request.body.get("tools") or request.body["toolConfig"]):
            return calling(query=len(model.requests))
        return calling("fetch", query=0) if len(model.requests) == 4 else Turn()

    model.plays(play)
    run_loop(clients, name, budget=CAP)
    called = [span.attributes["gen_ai.tool.name"] for span in captured.tools]
    assert (called, outcomes(captured)) == (["search"] * 3 + ["fetch"], ["completed"])


def test_and_the_run_is_wrapped_up_if_the_model_calls_it_anyway(model, clients, captured):
    model.plays(runaway())
    run_loop(clients, budget=CAP)
    assert (len(captured.tools), decisions(captured)) == (4, [("limit", "tool_calls", True)])


@pytest.mark.parametrize(
    "given",
    [
        {"cost": 0},
        {"cost": "0.5"},
        {"cost": float("nan")},
        {"seconds": -1},
        {"seconds": True},
        {"tokens": 1.5},
        {"rounds": 0},
        {"tool_calls": 3},
        {"tool_calls": {"search": -1}},
        {"tool_calls": {len: 1}},
    ],
    ids=str,
)
def test_a_bad_value_raises_and_names_its_field(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        Budget(**given)


def test_ordinary_spellings():
    assert Budget(cost=Decimal("0.5"), tokens=2e5) == Budget(cost=0.5, tokens=200_000)
    with pytest.raises(ValueError, match=r"budget must be a roundtrace\.Budget"):
        roundtrace.agent(budget=0.5)
