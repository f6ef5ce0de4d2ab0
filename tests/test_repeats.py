"""The repeat guard tells progress from repetition, with or without decorated tools."""

import asyncio
import base64
import functools
import itertools

import openai
import pydantic
import pytest
from support.clients import httpx_of
from support.loops import LOOPS, ONE_PER_API, Chat, make_loop
from support.receiver import run_python
from support.shared import SHARED
from support.wire import Turn, calling

import roundtrace
from roundtrace import RepeatGuard, ToolCall, ToolResult

SAME = "The result was the same each time."


def notices(captured):
    found = (e.attributes for e in captured.events if e.name == "roundtrace.repeat_notice")
    return [(a.get("roundtrace.guard.kind", "calls"), a["roundtrace.guard.count"]) for a in found]


def outcomes(captured):
    return [span.attributes["roundtrace.tool.outcome"] for span in captured.tools]


def ending(captured):
    return captured.runs[0].attributes["roundtrace.run.outcome"]


@pytest.fixture(params=["inferred", "decorated"])
def play(request, model, clients):
    """Runs a loop of (tool, arguments, result) steps, and then the model answers."""

    def run(steps, name="chat", guard=None):
        def turn(received):
            tool, arguments, _ = next(asked, (None,) * 3)
            return calling(tool, **arguments) if tool and received.tools_allowed else Turn()

        def execute(tool, arguments):
            def give(**_):
                if isinstance(result, Exception):
                    raise result
                return result

            result = next(results)
            return decorate(give, name=tool)(**arguments)

        decorate = roundtrace.tool if request.param == "decorated" else lambda give, name: give
        asked, results = iter(steps), (result for *_, result in steps)
        model.plays(turn)
        with roundtrace.run("guarded", repeats=guard or RepeatGuard()):
            clients.run(make_loop(clients, name).run(execute))

    return run


PROGRESS = {
    "a poll that shows progress": [("poll", {}, f"{n * 5}%") for n in range(20)],
    "a poll that fails until it is ready": [("poll", {}, OSError(f"{n}%")) for n in range(12)],
    "the next page": [("search", {"page": n}, "No match.") for n in range(20)],
    "tests after each edit": [
        step
        for n in range(10)
        for step in (("fetch", {"line": n}, "Edited."), ("search", {}, ValueError("1 test fails")))
    ],
    "waiting between polls": [
        step for n in range(10) for step in (("fetch", {}, "Waited."), ("poll", {}, f"{n}%"))
    ],
}


@pytest.mark.parametrize("name", ONE_PER_API)
@pytest.mark.parametrize("kind", PROGRESS)
def test_work_that_gets_somewhere_is_left_alone(kind, name, play, model, captured):
    play(PROGRESS[kind], name)
    assert (captured.events, ending(captured)) == ([], "completed")
    assert len(model.requests) == len(PROGRESS[kind]) + 1
    assert "refused" not in outcomes(captured)


@pytest.mark.parametrize("name", LOOPS)
def test_a_plain_loop_is_told_twice_and_then_answers(name, play, model, captured):
    play([("search", {}, "Nothing.")] * 30, name)
    assert notices(captured) == [("calls", 3), ("calls", 5)]
    assert [request.tools_allowed for request in model.requests] == [True] * 8 + [False]
    assert (SAME in model.requests[3].text, "You keep repeating" in model.requests[8].text) == (
        1,
        1,
    )
    assert captured.rounds[8].events[0].attributes == {
        "roundtrace.guard.count": 8,
        "roundtrace.guard.applied": True,
    }
    assert (captured.rounds[8].events[0].name, ending(captured)) == ("roundtrace.stuck", "stuck")


@pytest.mark.parametrize(
    ("steps", "first_notice", "rounds"),
    [
        ([("search", {}, "A"), ("fetch", {}, "B")] * 15, 5, 10),
        ([("fetch", {"attempt": n}, OSError("no such page")) for n in range(30)], 5, 10),
    ],
    ids=["A, B, A, B", "one error with varied arguments"],
)
def test_other_shapes_of_loop(steps, first_notice, rounds, play, model, captured):
    play(steps)
    told = ["Your last 3 tool rounds" in request.text for request in model.requests]
    assert (told.index(True), len(model.requests), ending(captured)) == (
        first_notice,
        rounds + 1,
        "stuck",
    )


def test_results_are_called_the_same_only_if_they_were(play, model, captured):
    play([("poll", {}, state) for state in ("up", "down") * 3])
    assert "same arguments 3 times" in model.requests[-1].text
    assert SAME not in model.requests[-1].text


def test_without_comparing_results_every_identical_call_counts(play, model, captured):
    play([("search", {}, f"at {n} s") for n in range(30)], guard=RepeatGuard(compare_results=False))
    assert (notices(captured), ending(captured)) == ([("calls", 3), ("calls", 5)], "stuck")
    assert SAME not in model.requests[-1].text


def test_stop_after_can_be_turned_off(play, model, captured):
    play([("search", {}, "Nothing.")] * 20, guard=RepeatGuard(stop_after=None))
    assert (len(model.requests), ending(captured)) == (21, "completed")


def test_an_ignored_poller_still_shows_progress(play, captured):
    play(PROGRESS["waiting between polls"], guard=RepeatGuard(ignore=["poll"]))
    assert not captured.events


def test_a_refusal_lasts_only_until_something_changes(play, request, captured):
    check = ("search", {}, ValueError("1 test fails"))
    play([*[check] * 5, ("fetch", {}, "Edited."), check])
    refused = "refused" if "decorated" in request.node.name else "error"
    assert outcomes(captured)[3:5] + outcomes(captured)[6:] == ["error", refused, "error"]
    assert [event.name for event in captured.events].count("roundtrace.tool_refused") == 1


@pytest.mark.parametrize("name", ONE_PER_API)
@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        ("Error: no such page", "error"),
        ("exit code: 2\nNo rule.", "error"),
        ({"error": "x"}, "error"),
    ],
    ids=str,
)
def test_an_undecorated_failure_is_read_on_every_format(
    result, outcome, name, model, clients, captured
):
    model.plays(calling(), Turn())
    with roundtrace.run("reading"):
        clients.run(make_loop(clients, name).run(lambda *_: result))
    assert outcomes(captured) == [outcome]


def test_screenshots_that_differ_are_news(model, clients, captured):
    def screenshot(outcomes):
        data = base64.b64encode(bytes([next(frames)])).decode()
        image = {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data},
        }
        block = {"type": "tool_result", "tool_use_id": outcomes[0].id, "content": [image]}
        return [{"role": "user", "content": [block]}]

    loop, frames = make_loop(clients, "messages"), iter([*range(10), 9, 9])
    loop.results = screenshot
    model.plays(*[calling()] * 12, Turn())
    with roundtrace.run("looking", repeats=RepeatGuard()):
        clients.run(loop.run(lambda *_: None))
    assert [len(span.events) for span in captured.rounds] == [0] * 12 + [1]


def test_watching_reports_a_stuck_run_and_changes_nothing(model, clients, captured):
    model.plays(*[calling()] * 12, Turn())
    with roundtrace.run("watched"):
        clients.run(make_loop(clients, "chat").run(lambda *_: "Nothing."))
    (event,) = [event for event in captured.events if event.name == "roundtrace.stuck"]
    assert (event.attributes["roundtrace.guard.reason"], ending(captured)) == (
        "watching",
        "completed",
    )


def test_loops_side_by_side_with_one_first_call_are_no_loop(model, clients, captured):
    model.plays(lambda request: calling() if len(request.history) == 1 else Turn())
    loop = make_loop(clients, "chat")
    with roundtrace.run("many", repeats=RepeatGuard()):
        for task in range(12):
            clients.run(loop.run(lambda *_: "Files.", [loop.user(f"Task {task}")]))
    assert not captured.events


def test_after_its_answer_a_stuck_conversation_may_use_tools_again(model, clients, captured):
    model.plays(lambda request: calling() if request.tools_allowed else Turn())
    loop = make_loop(clients, "chat")
    with roundtrace.run("two turns", repeats=RepeatGuard(stop_after=3)):
        history = clients.run(loop.run(lambda *_: "Nothing."))
        clients.run(loop.run(lambda *_: "Nothing.", [*history, loop.user("Try again.")]))
    assert [request.tools_allowed for request in model.requests] == [True, True, True, False] * 2


def test_agents_with_one_question_are_judged_apart(model, clients, captured):
    model.plays(lambda r: calling(page=len(r.history)) if len(r.history) < 22 else Turn())
    loop = make_loop(clients, "chat")
    with roundtrace.run("experts", repeats=RepeatGuard()):
        for expert in "ABC":
            opening = [{"role": "system", "content": expert}, loop.user("Review it.")]
            clients.run(loop.run(lambda *_: "A page.", opening))
    assert (len(model.requests), captured.events) == (33, [])


@pytest.mark.parametrize("same_question", [False, True])
def test_a_new_question_is_news(same_question, model, clients, captured):
    model.plays(lambda r: calling() if r.history[-1]["role"] == "user" else Turn())
    loop, history = make_loop(clients, "chat"), []
    with roundtrace.run("chatting", repeats=RepeatGuard()):
        for turn in range(5):
            question = loop.user("Go on." if same_question else f"Question {turn}")
            history = clients.run(loop.run(lambda *_: "The same profile.", [*history, question]))
    assert bool(captured.events) == same_question


@pytest.mark.parametrize("name", ["chat", "messages"])
def test_content_that_follows_a_result_is_part_of_it(name, model, clients, captured):
    def with_a_page(outcomes):
        (message,), page = results(outcomes), {"type": "text", "text": f"Page {next(pages)}"}
        if name == "chat":
            return [message, loop.user([page])]
        return [loop.user([*message["content"], page])]

    loop, pages = make_loop(clients, name), itertools.count()
    results, loop.results = loop.results, with_a_page
    model.plays(*[calling()] * 12, Turn())
    with roundtrace.run("reading", repeats=RepeatGuard()):
        clients.run(loop.run(lambda *_: "Page turned."))
    assert not captured.events


def test_reading_again_after_the_history_was_cut_is_no_loop(model, clients, captured):
    def summarise(history):
        return [history[0], *history[-2:]] if len(model.requests) == 10 else history

    model.plays(*[calling(file=n) for n in [*range(10), *range(9)]], Turn())
    with roundtrace.run("compacting", repeats=RepeatGuard()):
        clients.run(make_loop(clients, "chat").run(lambda _, asked: str(asked), None, summarise))
    assert not captured.events


def test_a_loop_that_sends_no_result_back_is_reported(model, clients, captured):
    model.plays(calling())
    loop = make_loop(clients, "chat")
    with roundtrace.run("scratchpad", repeats=RepeatGuard()):
        for step in range(12):
            clients.run(loop.ask([loop.user(f"Notes, step {step}")], tools=True))
    assert [e.attributes["roundtrace.guard.reason"] for e in captured.events] == ["no_results"]


class NewIds(Chat):
    async def ask(self, history, tools):
        _, calls = await super().ask(history, tools)
        calls = [(f"own_{call_id}", name, arguments) for call_id, name, arguments in calls]
        function = {"name": "search", "arguments": "{}"}
        said = [{"id": call_id, "type": "function", "function": function} for call_id, *_ in calls]
        return [{"role": "assistant", "content": "", "tool_calls": said or None}], calls


class InProse(Chat):
    async def ask(self, history, tools):
        _, calls = await super().ask(history, tools)
        return [{"role": "assistant", "content": "Calling a tool."}], calls

    def results(self, outcomes):
        return [self.user(f"Observation: {outcome.value}") for outcome in outcomes]


@pytest.mark.parametrize("kind", [NewIds, InProse])
@pytest.mark.parametrize("progress", [False, True])
def test_results_without_our_ids_are_tied_by_position(progress, kind, model, clients, captured):
    model.plays(lambda r: calling() if r.tools_allowed and len(r.history) < 24 else Turn())
    steps = itertools.count(step=progress)
    with roundtrace.run("foreign", repeats=RepeatGuard()):
        clients.run(kind(clients.get("openai"), "gpt-4o").run(lambda *_: f"{next(steps)}%"))
    told = [request.text.count("same arguments") for request in model.requests]
    assert told == ([0] * 13 if progress else [0, 0, 0, 1, 1, 2, 2, 2, 2])
    assert "same arguments" in str(model.requests[-1].history[6]) or progress


@pytest.mark.parametrize("gives", ["outputs", "a decorated tool"])
@pytest.mark.parametrize("progress", [False, True])
def test_a_manual_loop(progress, gives, captured):
    steps, results, rounds = itertools.count(step=progress), [], 0
    poll = roundtrace.tool(lambda: next(steps), name="poll")
    with roundtrace.run("manual", repeats=RepeatGuard()) as run:
        for rounds in range(1, 16):  # noqa: B007
            text, allowed = run.take_notices(), run.tools_allowed
            with run.round(provider="acme", tool_results=results) as round_:
                round_.finish(tool_calls=[ToolCall("poll")] * allowed)
            if not allowed:
                assert "You keep repeating" in text
                break
            results = [ToolResult(output=next(steps))] if gives == "outputs" else [poll()] * 0
    assert (rounds == 15, ending(captured)) == (progress, "completed" if progress else "stuck")
    assert all(event.attributes["roundtrace.guard.applied"] for event in captured.events)


@pytest.mark.parametrize("fails_by", ["returning", "raising"])
def test_a_refusal_of_an_async_tool_under_a_plain_decorator_is_awaited(fails_by, captured):
    def logged(function):
        return functools.wraps(function)(lambda: function())  # noqa: PLW0108

    @roundtrace.tool(failed=bool)
    @logged
    async def fetch():
        if fails_by == "raising":
            raise OSError("down")
        return "down"

    @roundtrace.agent(repeats=RepeatGuard())
    async def work():
        return [(await asyncio.gather(fetch(), return_exceptions=True))[0] for _ in range(5)]

    *_, failure, refusal = asyncio.run(work())
    assert isinstance(refusal, type(failure))
    assert str(refusal).startswith("Not run")


@pytest.mark.parametrize("failure", [{"isError": True}, pydantic.ValidationError], ids=str)
def test_a_failure_that_cannot_carry_our_text_is_given_again_with_a_notice(
    failure, model, clients, captured
):
    def execute(*_):
        try:
            return str(search()["isError"])
        except pydantic.ValidationError:
            return "Invalid."

    @roundtrace.tool(failed=bool)
    def search():
        return (
            failure if isinstance(failure, dict) else pydantic.TypeAdapter(int).validate_python("x")
        )

    model.plays(*[calling()] * 5, Turn())
    with roundtrace.run("typed", repeats=RepeatGuard()):
        clients.run(make_loop(clients, "chat").run(execute))
    assert outcomes(captured) == ["error"] * 4 + ["refused"]
    assert ["keeps failing" in request.text for request in model.requests] == [False] * 5 + [True]
    assert "Error:" not in model.requests[-1].text


@pytest.mark.skipif(
    not (SHARED / "trajectories").is_dir(), reason="../shared/trajectories is absent"
)
def test_the_recorded_runs_of_real_agents_meet_every_target():
    if httpx_of(openai).__name__ != "httpx2":
        pytest.skip("the scorer needs a newer OpenAI SDK")
    done = run_python("-B", SHARED / "trajectories" / "score.py", timeout=600)
    assert done.stdout.count("ok  ") == 6
