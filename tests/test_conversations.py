"""Several conversations in one run: loops side by side, side calls, and replies thrown away."""

import asyncio
import copy
import json
import random

import pytest
from support.loops import Outcome, make_loop
from support.wire import Turn, calling

import roundtrace
from roundtrace import RepeatGuard

NOTICE = "with the same arguments"
# Ids that are unique, that repeat in every reply, and none at all.
BY_IDS = pytest.mark.parametrize(
    ("name", "reused"), [("chat", False), ("chat", True), ("gemini", False)]
)


def places_of(text, request):
    return [index for index, message in enumerate(request.history) if text in json.dumps(message)]


async def one_round(loop, history):
    said, calls = await loop.ask(history, tools=True)
    history += [
        *said,
        *loop.results([Outcome(call_id, name, "found") for call_id, name, _ in calls]),
    ]


@BY_IDS
@pytest.mark.parametrize("seed", range(8))
def test_a_notice_stays_at_its_place_in_its_own_conversation(
    name, reused, seed, model, clients, captured
):
    def play(request):
        circling = "Circle" in request.text
        return Turn(
            calls=[("search", {"query": "same" if circling else len(model.requests)})],
            reuses_ids=reused,
        )

    rng, loop = random.Random(seed), make_loop(clients, name)
    histories = {opening: [loop.user(opening)] for opening in ("Circle.", "Advance.")}
    model.plays(play)
    with roundtrace.run("two", repeats=RepeatGuard(escalate_after=None)):
        for opening in rng.sample(list(histories) * 6, 12):
            clients.run(one_round(loop, histories[opening]))
    circling = [places_of(NOTICE, r) for r in model.requests if "Circle" in r.text]
    assert circling == [[]] * 3 + [[6]] * 3
    assert not any(NOTICE in r.text for r in model.requests if "Advance" in r.text)
    assert len(captured.tools) == 12


@BY_IDS
def test_a_reply_that_is_thrown_away_does_not_move_a_notice(name, reused, model, clients, captured):
    model.plays(Turn(calls=[("search", {})], reuses_ids=reused))
    loop = make_loop(clients, name)
    history = [loop.user("Circle.")]
    with roundtrace.run("again", repeats=RepeatGuard(escalate_after=None)):
        for step in range(6):
            clients.run(one_round(loop, list(history) if step == 3 else history))
    assert [places_of(NOTICE, request) for request in model.requests] == [[]] * 3 + [[6]] * 3


@BY_IDS
def test_a_sliding_window_of_identical_rounds_is_told_once(name, reused, model, clients, captured):
    model.plays(lambda _: Turn(f"Step {len(model.requests)}.", [("search", {})], reuses_ids=reused))
    loop = make_loop(clients, name)
    history = [loop.user("Circle.")]
    with roundtrace.run("window", repeats=RepeatGuard(escalate_after=None)):
        for _ in range(6):
            clients.run(one_round(loop, history))
            del history[1:-4]
    assert [places_of(NOTICE, request) for request in model.requests] == [[], [], [], [4], [2], []]


def test_loops_that_were_in_flight_at_the_limit_have_not_defied_it(model, clients, captured):
    model.plays(lambda request: calling() if request.tools_allowed else Turn())
    loop, search = (
        make_loop(clients, "chat", is_async=True),
        roundtrace.tool(lambda: "found", name="search"),
    )

    @roundtrace.agent(max_tool_rounds=3)
    async def fan_out():
        await asyncio.gather(
            *(loop.run(lambda *_: search(), [loop.user(f"Task {n}.")]) for n in range(6))
        )

    clients.run(fan_out())
    assert captured.runs[0].attributes["roundtrace.run.tool_refusals"] == 0
    assert sum(not request.tools_allowed for request in model.requests) == 6


def test_a_tools_own_model_calls_neither_spend_the_limit_nor_suffer_it(model, clients, captured):
    grader = {"type": "function", "function": {"name": "grade"}}
    ask = {
        "model": "gpt-4o",
        "messages": [{"role": "user", "content": "Grade it."}],
        "tools": [grader],
    }

    def search(*_):
        create = clients.get("openai").chat.completions.create
        for _ in range(4):
            create(**ask, tool_choice=grader)
        create(**ask)
        return "found"

    def play(request):
        if "Grade it." in request.text:
            return calling("grade") if request.body.get("tool_choice") == grader else Turn()
        return calling(query=str(len(request.history))) if request.tools_allowed else Turn()

    model.plays(play)
    with roundtrace.run("grading", max_tool_rounds=2, repeats=RepeatGuard()):
        clients.run(make_loop(clients, "chat").run(search))
    assert [request.tools_allowed for request in model.requests] == [True] * 12 + [False]
    assert [event.name for event in captured.events] == [
        "roundtrace.round_warning",
        "roundtrace.round_limit",
    ]


def test_a_move_to_a_signing_model_leaves_the_next_turn_working(model, clients, captured):
    loop = make_loop(clients, "messages")

    def move_up(history):
        loop.model = "claude-sonnet-5-5" if len(history) > 5 else loop.model
        return history

    model.plays(*[calling()] * 3, Turn())
    with roundtrace.run("escalating", repeats=RepeatGuard(2)):
        history = clients.run(loop.run(lambda *_: "found", before_request=move_up))
    clients.run(loop.ask([*history, loop.user("And then?")], tools=True))
    assert [NOTICE in request.text for request in model.requests] == [
        False,
        False,
        True,
        False,
        False,
    ]


def test_a_nested_run_that_goes_on_with_the_history_repeats_its_text(model, clients, captured):
    loop = make_loop(clients, "messages-signed")
    model.plays(calling(), calling(), Turn())
    with roundtrace.run("outer", repeats=RepeatGuard(2), single_turn=True):
        history = clients.run(loop.run(lambda *_: "found"))
        clients.run(roundtrace.agent(loop.ask)([*history, loop.user("Check it.")], tools=True))
    assert NOTICE in model.requests[-1].text


def test_attach_notices_after_a_side_call_on_another_api(model, clients, captured):
    def search(*_):
        clients.get("openai").responses.create(
            model="gpt-4o", input="Look.", tools=[{"type": "web_search"}]
        )
        return "found"

    def play(request):
        return (
            Turn()
            if request.api == "responses" or "no tool rounds left" in request.text
            else calling()
        )

    loop = make_loop(clients, "messages-signed")
    loop.extra = {"tool_choice": {"type": "any"}}
    model.plays(play)
    with roundtrace.run("mixed", max_tool_rounds=2, repeats=RepeatGuard(2)) as run:
        history = str(clients.run(loop.run(search, before_request=run.attach_notices)))
    assert (history.count(NOTICE), history.count("no tool rounds left")) == (1, 1)


def test_a_thread_that_is_sent_again_at_the_limit_still_forbids_tools(model, clients, captured):
    loop = make_loop(clients, "messages-held")
    model.plays(calling(), Turn(status=500), Turn())
    with roundtrace.run("retrying", max_tool_rounds=1):
        _, ((call_id, name, _),) = clients.run(loop.ask([loop.user("Hi")], tools=True))
        results = loop.results([Outcome(call_id, name, "found")])
        with pytest.raises(Exception, match="scripted failure"):
            clients.run(loop.ask(results, tools=True))
        clients.run(loop.ask(results, tools=True))
    assert [request.tools_allowed for request in model.requests] == [True, False, False]


def test_tools_given_as_a_dicts_values(model, clients, captured):
    tools = {"search": {"name": "search", "input_schema": {"type": "object"}}}
    model.plays(calling())
    with roundtrace.run("view"):
        clients.get("anthropic").messages.create(
            model="claude-haiku-4-5", max_tokens=9, messages=[], tools=tools.values()
        )
    assert captured.total("roundtrace.tool_calls", {"gen_ai.tool.name": "search"}) == 1


def test_a_gemini_result_that_is_data_stays_as_it_is(model, clients, captured):
    result = {
        "role": "user",
        "parts": [{"functionResponse": {"name": "search", "response": {"url": "http://a"}}}],
    }
    loop = make_loop(clients, "gemini")
    loop.results = lambda _: [copy.deepcopy(result)]
    model.plays(calling(), calling(), Turn())
    with roundtrace.run("data", repeats=RepeatGuard(2)):
        clients.run(loop.run(lambda *_: None))
    assert model.requests[-1].history[4] == result
    assert places_of(NOTICE, model.requests[-1]) == [5]
