"""What the model is sent. Every request here has passed the strict mock's rules."""

import copy
import itertools
import json
import random
from collections import Counter

import pytest
from support.loops import LOOPS, ONE_PER_API, SIGNING_LOOPS, make_loop
from support.wire import Turn, calling

import roundtrace
from roundtrace import RepeatGuard, RoundWarning

WARN = RoundWarning(text="FIRST {remaining}/{limit}", final_warning_text="FINAL")
NOTICE = "with the same arguments"


def obedient(request):
    return calling(query=str(len(request.history))) if request.tools_allowed else Turn()


def guard_events(captured, name):
    return [
        {key.removeprefix("roundtrace.guard."): value for key, value in event.attributes.items()}
        for event in captured.events
        if event.name == f"roundtrace.{name}"
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_a_run_is_warned_twice_and_answers_at_its_limit(name, stream, model, clients, captured):
    model.plays(obedient)
    with roundtrace.run("limited", max_tool_rounds=10, warn=WARN):
        clients.run(make_loop(clients, name, stream=stream).run(lambda *_: "found"))
    assert [request.text.count("FIRST 3/10") for request in model.requests] == [0] * 7 + [1] * 4
    assert [request.text.count("FINAL") for request in model.requests] == [0] * 9 + [1] * 2
    assert [request.tools_allowed for request in model.requests] == [True] * 10 + [False]
    assert [request.text.count("no tool rounds left") for request in model.requests] == [0] * 10 + [
        1
    ]
    with_tools = model.requests[: 10 if name in ("chat-mistral", "converse-llama") else 11]
    for earlier, later in itertools.pairwise(with_tools):
        assert later.history[: len(earlier.history)] == earlier.history  # so prompt caches hold
    carried = {
        span.attributes["roundtrace.round.index"]: span.events[0].name
        for span in captured.rounds
        if span.events
    }
    assert carried == {
        7: "roundtrace.round_warning",
        9: "roundtrace.round_warning",
        10: "roundtrace.round_limit",
    }
    assert guard_events(captured, "round_warning") == [
        {"kind": "first", "remaining": 3, "limit": 10, "applied": True},
        {"kind": "final", "remaining": 1, "limit": 10, "applied": True},
    ]
    assert captured.runs[0].attributes["roundtrace.run.outcome"] == "round_limit"
    assert not captured.runs[0].failed


@pytest.mark.parametrize("name", [*ONE_PER_API, "converse-llama"])
def test_a_model_that_ignores_the_limit_is_refused_then_stopped(name, model, clients, captured):
    ran = []
    search = roundtrace.tool(lambda: ran.append(1) or "found", name="search")
    model.plays(calling())
    loop = make_loop(clients, name)
    with pytest.raises(roundtrace.RoundLimitExceeded), roundtrace.run("unruly", max_tool_rounds=2):
        clients.run(loop.run(lambda *_: search()))
    assert (len(ran), len(model.requests)) == (2, 4)
    assert "has used all of its tool rounds" in model.requests[3].text
    assert [event["applied"] for event in guard_events(captured, "round_limit")] == [True]
    assert "no tool rounds left" in model.requests[2].text
    assert [event["reason"] for event in guard_events(captured, "tool_refused")] == [
        "round_limit"
    ] * 2
    assert captured.runs[0].attributes["roundtrace.run.outcome"] == "round_limit"


@pytest.mark.parametrize(
    ("name", "extra", "reason"),
    [
        ("chat", {"tool_choice": "required"}, "forced_tool_choice"),
        (
            "responses",
            {"tool_choice": {"type": "function", "name": "search"}},
            "forced_tool_choice",
        ),
        ("messages", {"tool_choice": {"type": "any"}}, "forced_tool_choice"),
        (
            "gemini",
            {"tool_config": {"function_calling_config": {"mode": "ANY"}}},
            "forced_tool_choice",
        ),
        ("gemini", {"cached_content": "cachedContents/1"}, None),
        ("chat", {"extra_body": {"tool_choice": "auto"}}, None),
        ("messages", {"extra_body": {"tool_choice": {"type": "auto"}}}, None),
    ],
)
def test_the_limit_and_the_callers_own_tool_choice(name, extra, reason, model, clients, captured):
    model.plays(calling(), Turn())
    loop = make_loop(clients, name)
    loop.extra = extra
    with roundtrace.run("choosy", max_tool_rounds=1):
        clients.run(loop.run(lambda *_: "found"))
    assert model.requests[1].tools_allowed == bool(reason)
    assert guard_events(captured, "round_limit")[0].get("reason") == reason


def last_request_of_a_repeat(name, result, model, clients):
    model.plays(calling(), Turn(calls=[("search", {}), ("fetch", {})]), Turn())
    with roundtrace.run("placed", repeats=RepeatGuard(2)):
        clients.run(make_loop(clients, name).run(lambda *_: result))
    return model.requests[-1].history


TEXT = (
    '[Runtime notice, not from the user] You have called "search" with the same arguments 2 times. '
    "The result was the same each time. If that is not moving the task forward, try something else."
)
APPENDED = f"found\n\n{TEXT}"
STRUCTURED = {"rows": 1}


@pytest.mark.parametrize(
    ("name", "result", "pick", "expected"),
    [
        (
            "chat",
            "found",
            lambda h: h[-1],
            {"role": "tool", "tool_call_id": "call_1_1", "content": APPENDED},
        ),
        ("chat", STRUCTURED, lambda h: h[-1], {"role": "user", "content": TEXT}),
        (
            "chat-mistral",
            STRUCTURED,
            lambda h: h[-1]["content"][-1],
            {"type": "text", "text": TEXT},
        ),
        ("responses", "found", lambda h: h[-1]["output"], APPENDED),
        ("responses", STRUCTURED, lambda h: h[-1], {"role": "user", "content": TEXT}),
        ("messages", "found", lambda h: h[-1]["content"][2], {"type": "text", "text": TEXT}),
        (
            "gemini",
            "found",
            lambda h: h[-1]["parts"][1]["functionResponse"]["response"],
            {"output": APPENDED},
        ),
        ("gemini", STRUCTURED, lambda h: h[-1], {"role": "user", "parts": [{"text": TEXT}]}),
        ("converse", "found", lambda h: h[-1]["content"][2], {"text": TEXT}),
        (
            "converse-llama",
            "found",
            lambda h: h[-1]["content"][1]["toolResult"]["content"],
            [{"text": APPENDED}],
        ),
    ],
)
def test_where_a_notice_goes(name, result, pick, expected, model, clients, captured):
    assert pick(last_request_of_a_repeat(name, result, model, clients)) == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_without_guard_options_the_bytes_are_the_same_and_the_events_appear(
    name, stream, model, clients, captured
):
    sent = []
    for decorate in (lambda function: function), roundtrace.agent:
        model.reset()
        model.plays(*[calling()] * 5, Turn())
        clients.run(decorate(make_loop(clients, name, stream=stream).run)(lambda *_: "found"))
        sent.append([request.raw for request in model.requests])
    assert sent[0] == sent[1]
    events = guard_events(captured, "repeat_notice")
    assert [(e["level"], e["applied"], e["reason"]) for e in events] == [
        ("notice", False, "watching"),
        ("escalated", False, "watching"),
    ]


def test_a_side_call_is_left_alone_even_if_it_quotes_the_results(model, clients, captured):
    loop = make_loop(clients, "chat")
    model.plays(lambda request: obedient(request) if "tools" in request.body else Turn())

    async def summarise(history):
        await loop.ask([*history, loop.user("Summarise.")], tools=False)
        await loop.ask([loop.user("Unrelated.")], tools=False)
        return history

    with roundtrace.run("chatty", max_tool_rounds=2, warn=WARN):
        clients.run(loop.run(lambda *_: "found", before_request=summarise))
    told = ["FINAL" in request.text for request in model.requests]
    assert told == [False] * 5 + [True, True, False, True]  # once sent, it stays in that history
    assert ["tool_choice" in request.body for request in model.requests] == [False] * 8 + [True]


@pytest.mark.parametrize("name", ["chat", "responses-held"])
def test_a_request_that_the_loop_retries_carries_the_text_again(name, model, clients, captured):
    model.plays(calling(), Turn(status=500), Turn())
    loop = make_loop(clients, name)
    ask = loop.ask

    async def ask_twice(history, tools):
        try:
            return await ask(history, tools)
        except Exception:
            return await ask(history, tools)

    loop.ask = ask_twice
    with roundtrace.run("retrying", max_tool_rounds=2, warn=WARN):
        clients.run(loop.run(lambda *_: "found"))
    assert [request.text.count("FINAL") for request in model.requests] == [0, 1, 1]
    assert len(captured.events) == 1


@pytest.mark.parametrize("name", ["chat", "responses", "messages", "converse"])
def test_a_result_changed_in_place_goes_out_changed_with_its_text(name, model, clients, captured):
    def shorten(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if value[key] == "a long result":
                value[key] = "cleared"
            elif isinstance(value[key], (dict, list)):
                shorten(value[key])

    def before_request(history):
        if len(model.requests) == 5:
            shorten(history)
        return history

    model.plays(*[calling()] * 3, *(calling(query=query) for query in "abc"), Turn())
    results = iter(["a long result"] * 3 + ["short"] * 3)
    with roundtrace.run("clearing", repeats=RepeatGuard()):
        clients.run(make_loop(clients, name).run(lambda *_: next(results), None, before_request))
    sent = [(r.text.count("a long result"), r.text.count(NOTICE)) for r in model.requests[3:]]
    assert sent == [(3, 1), (3, 1), (0, 1), (0, 1)]


@pytest.mark.parametrize("name", ["messages", "responses"])
def test_text_waits_while_only_results_are_allowed(name, model, clients, captured):
    from_code = Turn(calls=[("search", {})], from_code=True)
    model.plays(from_code, from_code, calling(query="other"), Turn())
    with roundtrace.run("coder", max_tool_rounds=5, warn=WARN, repeats=RepeatGuard(2)):
        clients.run(make_loop(clients, name).run(lambda *_: "found"))
    assert [NOTICE in request.text for request in model.requests] == [False, False, False, True]
    assert "FIRST 2/5" in model.requests[3].text  # the figure at the time of sending


def test_text_that_no_request_follows_is_reported_on_the_run(model, clients, captured):
    model.plays(calling())
    loop = make_loop(clients, "chat")
    with roundtrace.run("brief", max_tool_rounds=2):
        clients.run(loop.ask([loop.user("Hi")], tools=True))
    (event,) = captured.runs[0].events
    assert event.attributes["roundtrace.guard.reason"] == "run_ended"
    assert captured.runs[0].attributes["roundtrace.run.outcome"] == "completed"


def test_a_nested_run_has_its_own_limit(model, clients, captured):
    model.plays(obedient)
    inner = roundtrace.agent(make_loop(clients, "chat").run, name="inner", max_tool_rounds=2)
    with roundtrace.run("outer", max_tool_rounds=1):
        clients.run(
            make_loop(clients, "chat").run(lambda *_: _answer_with(inner(lambda *_: "found")))
        )
    assert [run.attributes["roundtrace.run.rounds"] for run in captured.runs] == [2, 3]


async def _answer_with(work):
    await work
    return "delegated"


@pytest.mark.parametrize("name", SIGNING_LOOPS)
class TestSignedThinking:
    def first_turn(self, name, model, clients, attach=False, **options):
        model.plays(obedient)
        loop = make_loop(clients, name)
        with roundtrace.run("thinker", max_tool_rounds=3, warn=WARN, **options) as run:
            history = clients.run(
                loop.run(lambda *_: "found", before_request=attach and run.attach_notices)
            )
        return lambda: clients.run(loop.ask([*history, loop.user("And then?")], tools=True))

    def test_text_is_held_back_so_that_the_next_turn_works(
        self, name, model, clients, captured, caplog
    ):
        self.first_turn(name, model, clients)()
        assert not any("FINAL" in request.text for request in model.requests)
        assert [e["reason"] for e in guard_events(captured, "round_warning")] == [
            "signed_thinking"
        ] * 2
        assert not model.requests[3].tools_allowed
        (line,) = [record.getMessage() for record in caplog.records if record.name == "roundtrace"]
        assert "attach_notices" in line
        assert "single_turn" in line

    def test_attach_notices_puts_it_in_the_history(self, name, model, clients, captured):
        self.first_turn(name, model, clients, attach=True)()
        assert [request.text.count("FINAL") for request in model.requests] == [0, 0, 1, 1, 1]
        assert [e["applied"] for e in guard_events(captured, "round_warning")] == [True, True]

    def test_single_turn_sends_it_and_a_second_turn_would_indeed_fail(
        self, name, model, clients, captured
    ):
        second_turn = self.first_turn(name, model, clients, single_turn=True)
        assert "FINAL" in model.requests[2].text
        with pytest.raises(Exception, match="invalid signature"):
            second_turn()
        model.rejections.clear()


@pytest.mark.parametrize("name", [*LOOPS, *SIGNING_LOOPS])
@pytest.mark.parametrize("seed", range(12))
def test_random_loops(name, seed, model, clients, captured):
    rng = random.Random(f"{name}{seed}")
    loop = make_loop(clients, name, stream=rng.random() < 0.5, is_async=rng.random() < 0.5)
    decorated, attaches = rng.random() < 0.5, rng.random() < 0.3
    trims = rng.random() < 0.4 and name in LOOPS and not loop.held_by_server
    handed_over = []

    def play(request):
        is_side_call = "Summarise." in json.dumps(request.history[-1])
        if (
            is_side_call
            or not request.tools_allowed
            or "no tool rounds left" in request.text
            or rng.random() < 0.05
        ):
            return Turn()
        calls = [
            (rng.choice(["search", "fetch"]), {"query": rng.choice("ab")})
            for _ in range(rng.randint(1, 3))
        ]
        return Turn(calls=calls, from_code=name.startswith("messages") and rng.random() < 0.15)

    def tool(name, query):
        if name == "fetch" and rng.random() < 0.9:
            raise OSError("down")
        return rng.choice(["found", {"rows": [query]}])

    tools = {name: lambda query, name=name: tool(name, query) for name in ("search", "fetch")}
    if decorated:
        tools = {
            name: roundtrace.tool(lambda query, f=f: f(query), name=name)
            for name, f in tools.items()
        }
    starts = []
    ask = loop.ask

    async def before_request(history):
        if rng.random() < 0.2:
            await ask([loop.user("Summarise.")], tools=False)
        if attaches and (run := roundtrace.current_run()):
            history = run.attach_notices(history)
        starts.append(len(history))
        if trims and len(starts) > 3 and rng.random() < 0.5:  # drop the oldest round, whole
            dropped = starts[1] - 1
            history = [history[0], *history[starts[1] :]]
            starts[:] = [start - dropped for start in starts[1:]]
        handed_over.append((history, copy.deepcopy(history)))
        return history

    def execute(name, arguments):
        return tools[name](**arguments)

    model.plays(play)
    options = {"max_tool_rounds": rng.randint(1, 10), "warn": WARN, "repeats": RepeatGuard()}
    history, delivered = None, Counter()
    for turn_is_traced in True, rng.random() < 0.5:
        first_request = len(model.requests)
        work = roundtrace.agent(loop.run, **options) if turn_is_traced else loop.run
        if not turn_is_traced:
            model.plays(calling(query="a"), Turn())
        history = [*clients.run(work(execute, history, before_request)), loop.user("And then?")]
        trims = False

        # Text is new where it stands after the model's latest turn.
        for request in model.requests[first_request:]:
            delivered += Counter(
                {t: newest_part(request).count(t) for t in (NOTICE, "FIRST", "FINAL")},
                ROUNDS=newest_part(request).count("only repeated earlier"),
            )

    applied = Counter(
        event.get("kind", "").upper() or NOTICE
        for event in guard_events(captured, "repeat_notice")
        + guard_events(captured, "round_warning")
        if event["applied"]
    )
    assert +delivered == applied
    decided = sum(run.attributes["roundtrace.run.repeat_notices"] for run in captured.runs)
    assert len(guard_events(captured, "repeat_notice")) == decided
    assert len(captured.tools) == sum(
        len(r.attributes.get("roundtrace.round.tool_calls", ())) for r in captured.rounds
    )
    for handed, snapshot in handed_over:
        assert handed == snapshot


def newest_part(request):
    def is_models(message):
        return (
            message.get("role") in ("assistant", "model") or message.get("type") == "function_call"
        )

    last = max((i for i, message in enumerate(request.history) if is_models(message)), default=-1)
    return json.dumps(request.history[last + 1 :])


def crash(limit):
    raise KeyError("unrelated")


def wrap(limit):
    raise RuntimeError("stopped") from limit


def quote(limit):
    raise RuntimeError(f"the call failed: {limit}")


def group(limit):
    raise ExceptionGroup("tasks", [limit])


@pytest.mark.parametrize(
    ("handler", "outcome"),
    [(crash, "error"), (wrap, "round_limit"), (quote, "round_limit"), (group, "round_limit")],
)
def test_a_crash_after_a_caught_limit_is_an_error(handler, outcome, model, clients, captured):
    model.plays(calling())
    with (
        pytest.raises((KeyError, RuntimeError, ExceptionGroup)),
        roundtrace.run("unruly", max_tool_rounds=1),
    ):
        try:
            clients.run(make_loop(clients, "chat").run(lambda *_: "found"))
        except roundtrace.RoundLimitExceeded as limit:
            handler(limit)
    assert captured.runs[0].attributes["roundtrace.run.outcome"] == outcome
