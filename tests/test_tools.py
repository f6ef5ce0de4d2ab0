"""`@roundtrace.tool`, and the repeat guard."""

import asyncio
import dataclasses
import datetime
import pickle
import random
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pydantic
import pytest
from support.loops import ONE_PER_API, make_loop
from support.wire import Turn, calling

import roundtrace
from roundtrace import RepeatGuard, ToolCall, ToolRefused
from roundtrace._loop import matching


def outcomes(captured):
    return [span.attributes["roundtrace.tool.outcome"] for span in captured.tools]


def ask_for(run, *calls):
    with run.round(provider="acme") as round_:
        round_.finish(
            tool_calls=[ToolCall(n, arguments, f"id{i}") for i, (n, arguments) in enumerate(calls)]
        )


def test_outside_a_run_the_function_just_runs(captured):
    @roundtrace.tool
    def pages(count):
        yield from range(count)

    assert roundtrace.tool(lambda x: x + 1)(1) == 2
    assert list(pages(2)) == [0, 1]
    assert not captured.spans


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ONE_PER_API)
def test_a_decorated_call_has_one_exact_span(name, stream, model, clients, captured):
    @roundtrace.tool
    async def search(query, limit=5):
        return "found"

    model.plays(Turn(calls=[("search", {"query": "a"}), ("fetch", {})]), Turn())
    with roundtrace.run("exact") as run:
        loop = make_loop(clients, name, stream=stream)
        clients.run(
            loop.run(lambda tool, arguments: search(**arguments) if tool == "search" else "x")
        )
    spans = {span.attributes["gen_ai.tool.name"]: span.attributes for span in captured.tools}
    assert len(captured.tools) == captured.total("roundtrace.tool_calls") == 2
    assert (
        spans["search"]["roundtrace.tool.inferred"],
        spans["fetch"]["roundtrace.tool.inferred"],
    ) == (False, True)
    assert spans["search"].get("gen_ai.tool.call.id") == (None if name == "gemini" else "call_0_0")
    assert run.count_of("search", '{ "query":"a" }') == 1


def test_parallel_calls_in_a_pool_each_find_their_own_id(captured):
    class Library:
        @roundtrace.tool(name="search")
        def find(self, query):
            return query

    with roundtrace.run("pool") as run, ThreadPoolExecutor(4) as pool:
        ask_for(run, *(("search", {"query": f"q{n}"}) for n in range(8)))
        for n in reversed(range(8)):
            pool.submit(Library().find, f"q{n}").result()
    assert [span.attributes["gen_ai.tool.call.id"] for span in captured.tools] == [
        f"id{n}" for n in reversed(range(8))
    ]
    assert {span.parent_id for span in captured.tools} == {captured.runs[0].span_id}
    assert run.count_of("search", {"query": "q3"}) == 1


def test_arguments_that_a_framework_converted_still_match(captured):
    class Query(pydantic.BaseModel):
        text: str
        limit: int = 5

    @roundtrace.tool
    def search(context, query):
        return query

    with roundtrace.run("typed") as run:
        ask_for(
            run,
            ("search", {"query": {"text": "a"}}),
            ("search", {"query": {"text": "b"}}),
            ("search", {"text": "c"}),
        )
        for text in "cba":
            search(object(), Query(text=text))
    assert [span.attributes["gen_ai.tool.call.id"] for span in captured.tools] == [
        "id2",
        "id1",
        "id0",
    ]


def test_a_raising_tool_is_refused_by_an_exception_that_the_same_handler_catches(captured):
    class ServiceDownError(OSError):
        def __init__(self, status):
            super().__init__("down")
            self.status = status

    ran, caught = [], []

    @roundtrace.tool
    def fetch(url):
        ran.append(url)
        raise ServiceDownError(503)

    with roundtrace.run("stubborn", repeats=RepeatGuard()):
        for url in ["a"] * 6 + ["b"]:
            try:
                fetch(url)
            except ServiceDownError as error:
                caught.append(error)
    assert ran == ["a"] * 4 + ["b"]
    assert [(isinstance(e, ToolRefused), e.status) for e in caught] == [(False, 503)] * 4 + [
        (True, 503)
    ] * 2 + [(False, 503)]
    assert str(pickle.loads(pickle.dumps(caught[4]))).startswith('Not run: "fetch" keeps failing')
    assert caught[4].strerror == str(caught[4])
    assert outcomes(captured) == ["error"] * 4 + ["refused"] * 2 + ["error"]
    assert captured.tools[4].events[0].attributes == {
        "roundtrace.guard.reason": "repeated_failure",
        "roundtrace.guard.applied": True,
        "gen_ai.tool.name": "fetch",
    }
    assert captured.runs[0].attributes["roundtrace.run.tool_refusals"] == 2
    assert captured.total("roundtrace.tool_calls", {"roundtrace.tool.outcome": "refused"}) == 2


@pytest.mark.parametrize(
    "failure",
    [
        lambda: pydantic.TypeAdapter(int).validate_python("x"),
        b"\xff".decode,
        lambda: (_ for _ in ()).throw(ExceptionGroup("g", [KeyError()])),
    ],
    ids=["final class", "fixed arguments", "group"],
)
def test_a_refusal_after_an_unusual_exception(failure, captured):
    fetch = roundtrace.tool(failure)
    with roundtrace.run("odd", repeats=RepeatGuard(refuse_failed_after=1)) as run:
        with pytest.raises((ValueError, ExceptionGroup)) as failed:
            fetch()
        with pytest.raises(failed.type) as refusal:
            fetch()
        notice = run.take_notices()
    assert outcomes(captured) == ["error", "refused"]
    if failed.type is pydantic.ValidationError:
        assert (refusal.value is failed.value, "Not run" in notice) == (True, True)
    else:
        assert (isinstance(refusal.value, ToolRefused), notice) == (True, None)
        assert "Not run" in str(refusal.value)


@pytest.mark.parametrize("last", ["error: no", {"error": "no"}])
def test_the_refusal_leaves_the_way_the_last_failure_did(last, captured):
    answers = iter([KeyError(), KeyError(), KeyError(), last])

    @roundtrace.tool(failed=lambda result: "error" in result)
    async def fetch():
        answer = next(answers)
        if isinstance(answer, Exception):
            raise answer
        return answer

    @roundtrace.agent(repeats=RepeatGuard())
    async def work():
        return [(await asyncio.gather(fetch(), return_exceptions=True))[0] for _ in range(5)]

    *_, failure, refusal = asyncio.run(work())
    assert failure is last
    assert refusal.startswith("Not run") if isinstance(last, str) else refusal is last
    assert outcomes(captured) == ["error"] * 4 + ["refused"]


def test_success_resets_the_failures_and_an_unknown_outcome_leaves_them(captured):
    plan = ["fail"] * 3 + ["ok"] + ["fail"] * 3 + ["cancel", "fail", "ok"]
    steps = iter(plan)

    @roundtrace.tool(failed=lambda result: result == "fail")
    def fetch():
        if (step := next(steps)) == "cancel":
            raise asyncio.CancelledError
        return step

    with roundtrace.run("mixed", repeats=RepeatGuard()):
        for _ in plan:
            try:
                fetch()
            except asyncio.CancelledError:
                continue
    assert outcomes(captured) == ["error"] * 3 + ["ok"] + ["error"] * 3 + [
        "unknown",
        "error",
        "refused",
    ]


def test_a_call_that_succeeds_is_never_refused(captured):
    search = roundtrace.tool(lambda: "same", name="search")
    with roundtrace.run("steady", repeats=RepeatGuard()):
        assert {search() for _ in range(20)} == {"same"}


def test_watching_refuses_nothing_but_shows_what_it_would(captured):
    fetch = roundtrace.tool(lambda: None, name="fetch", failed=lambda _: True)
    with roundtrace.run("watcher"):
        assert [fetch() for _ in range(5)] == [None] * 5
    assert outcomes(captured) == ["error"] * 5
    assert sorted(event.name for event in captured.events) == ["roundtrace.repeat_notice"] * 2 + [
        "roundtrace.tool_refused"
    ]
    assert not any(event.attributes["roundtrace.guard.applied"] for event in captured.events)
    assert captured.runs[0].attributes["roundtrace.run.tool_refusals"] == 0


def test_a_broken_failed_function_leaves_the_outcome_unknown(captured, faults):
    with roundtrace.run("sturdy"):
        assert roundtrace.tool(lambda: 5, failed=lambda result: result["error"])() == 5
    assert outcomes(captured) == ["unknown"]
    assert len(faults.take()) == 1


@pytest.mark.parametrize("name", ["messages", "gemini", "converse"])
def test_an_undecorated_tool_takes_the_providers_error_flag(name, model, clients, captured):
    model.plays(*[calling()] * 5, Turn())
    with roundtrace.run("flagged", repeats=RepeatGuard()):
        clients.run(make_loop(clients, name).run(lambda *_: 1 / 0))
    assert outcomes(captured) == ["error"] * 5
    (event,) = captured.tools[4].events
    assert (event.name, event.attributes["roundtrace.guard.applied"]) == (
        "roundtrace.tool_refused",
        False,
    )


def test_an_ignored_poller_never_counts(model, clients, captured):
    poll = roundtrace.tool(lambda: "pending", name="poll", failed=lambda _: True)
    model.plays(*[calling("poll")] * 10, Turn())
    with roundtrace.run("patient", repeats=RepeatGuard(ignore=["poll"])) as run:
        clients.run(make_loop(clients, "chat").run(lambda *_: poll()))
    assert (captured.events, run.count_of("poll")) == ([], 0)


def test_a_loop_is_noticed_with_other_calls_between_and_its_keys_reordered(
    model, clients, captured
):
    model.plays(
        calling(a=1, b=2), calling(c=3), calling(b=2, a=1), calling(c=4), calling(a=1, b=2), Turn()
    )
    with roundtrace.run("circling", repeats=RepeatGuard(compare_results=False)):
        clients.run(make_loop(clients, "chat").run(lambda *_: "found"))
    assert [len(span.events) for span in captured.rounds] == [0, 0, 0, 0, 0, 1]
    assert captured.events[0].attributes == {
        "roundtrace.guard.level": "notice",
        "roundtrace.guard.count": 3,
        "roundtrace.guard.applied": True,
        "gen_ai.tool.name": "search",
    }
    assert captured.runs[0].attributes["roundtrace.run.repeat_notices"] == 1


def test_guard_state_ends_with_the_run(captured):
    fetch = roundtrace.tool(lambda: None, name="fetch", failed=lambda _: True)
    for _ in range(3):
        with roundtrace.run("fresh", repeats=RepeatGuard()):
            assert (fetch(), fetch()) == (None, None)
    assert not captured.events


def ids_and_outcomes(captured):
    return [
        (s.attributes.get("gen_ai.tool.call.id"), s.attributes["roundtrace.tool.outcome"])
        for s in captured.tools
    ]


@pytest.mark.parametrize(
    ("first", "second", "convert"),
    [
        ("2027-01-01", "2027-01-02", datetime.date.fromisoformat),
        (str(uuid.UUID(int=1)), str(uuid.UUID(int=2)), uuid.UUID),
        ("a.txt", "b.txt", lambda name: Path("/srv", name)),
        (" Cats", " Dogs", lambda text: text.strip().lower()),
        ("1", "2", int),
    ],
)
def test_converted_arguments_find_their_own_call_in_any_order(first, second, convert, captured):
    look = roundtrace.tool(lambda value: value, name="look")
    with roundtrace.run("typed") as run:
        ask_for(run, ("look", {"value": first}), ("look", {"value": second}))
        look(convert(second)), look(convert(first))
    assert ids_and_outcomes(captured) == [("id1", "ok"), ("id0", "ok")]


def test_no_refusal_rests_on_a_guess_between_two_calls(captured):
    look = roundtrace.tool(lambda value: value, name="look", failed=lambda _: True)
    with roundtrace.run("opaque", repeats=RepeatGuard(refuse_failed_after=1)) as run:
        for _ in range(2):
            ask_for(run, ("look", {"value": "a"}), ("look", {"value": "b"}))
            look(object()), look(object())
    assert outcomes(captured) == ["error"] * 4


def test_the_loops_own_retries_are_one_call(captured):
    search = roundtrace.tool(
        lambda query: query, name="search", failed=lambda result: result == "a"
    )
    with roundtrace.run("retrying", repeats=RepeatGuard(refuse_failed_after=2)) as run:
        ask_for(run, ("search", {"query": "a"}), ("search", {"query": "b"}))
        assert [search(query) for query in "aaab"] == list("aaab")
        ask_for(run, ("search", {"query": "a"}))
        assert search("a") == "a"
    assert [call_id for call_id, _ in ids_and_outcomes(captured)] == ["id0"] * 3 + ["id1", "id0"]
    assert (run.count_of("search", {"query": "a"}), captured.events) == (2, [])


def test_the_applications_own_calls_take_no_id_and_bring_no_notice(captured):
    search = roundtrace.tool(lambda query: query, name="search")
    outer = roundtrace.tool(lambda: search("wanted"), name="outer")
    with roundtrace.run("helpers", repeats=RepeatGuard()) as run:
        ask_for(run, ("outer", {}), ("search", {"query": "wanted"}))
        outer(), search("other"), search("other"), search("other"), search("wanted")
    assert [call_id for call_id, _ in ids_and_outcomes(captured)] == [
        "id0",
        None,
        None,
        None,
        None,
        "id1",
    ]
    assert not captured.events


def test_a_reply_that_was_thrown_away_lends_no_id(model, clients, captured):
    model.plays(calling(query="a"))
    loop = make_loop(clients, "chat")
    with roundtrace.run("regenerated"):
        for _ in range(2):
            clients.run(loop.ask([loop.user("Hi")], tools=True))
        roundtrace.tool(lambda query: query, name="search")("a")
    assert ids_and_outcomes(captured) == [("call_0_0", "unknown"), ("call_1_0", "ok")]


@pytest.mark.parametrize("content", [False, True])
@pytest.mark.parametrize("asked", [False, True])
def test_no_code_of_an_argument_or_a_result_is_run(asked, content, captured):
    touched = []

    def spy(name):
        return lambda *_, **__: touched.append(name)

    methods = ("__eq__", "__str__", "__repr__", "__iter__", "__bool__", "__len__", "__getattr__")
    spies = {name: spy(name) for name in (*methods, "items", "model_dump", "isoformat")}
    lazy = type("Lazy", (), {**spies, "__class__": property(spy("__class__"))})

    class Order(pydantic.BaseModel):
        lines: Iterable[int]

        @pydantic.computed_field
        def total(self) -> int:
            return touched.append("computed field")

    values = [lazy(), type("Rows", (list,), spies)([1]), type("Row", (dict,), spies)(a=lazy())]
    order = Order(lines=iter([1, 2]))
    look = roundtrace.tool(lambda value: value, name="look")
    with roundtrace.run("careful", capture_content=content, repeats=RepeatGuard()) as run:
        for value in (*values, [values], order):
            if asked:
                ask_for(run, ("look", {"value": {"lines": [1, 2]}}), ("look", {"value": "a"}))
            assert look(value) is value
    assert (touched, list(order.lines)) == ([], [1, 2])


def test_a_call_whose_large_arguments_were_let_go_is_still_matched(model, clients, captured):
    write = roundtrace.tool(lambda query: None, name="search")
    texts = [letter * 600_000 for letter in "abc"]
    model.plays(*(calling(query=text) for text in texts))
    loop = make_loop(clients, "chat")
    with roundtrace.run("writers"):
        for text in texts:
            clients.run(loop.ask([loop.user(text[0])], tools=True))
        for index in 1, 0, 2:
            write(texts[index])
    assert ids_and_outcomes(captured) == [(f"call_{index}_0", "ok") for index in (1, 0, 2)]


def test_a_helper_between_two_tools_does_not_free_a_siblings_id(captured):
    search = roundtrace.tool(lambda: "found", name="search")
    outer = roundtrace.tool(roundtrace.tool(lambda: search(), name="helper"), name="outer")  # noqa: PLW0108
    with roundtrace.run("helpers") as run:
        ask_for(run, ("outer", {}), ("search", {}))
        outer(), search()
    assert [call_id for call_id, _ in ids_and_outcomes(captured)] == ["id0", None, None, "id1"]


@pytest.mark.parametrize("form", ["keywords", "with a context", "one object"])
def test_each_of_many_parallel_calls_is_found_without_comparing_the_rest(
    form, captured, monkeypatch
):
    @dataclasses.dataclass
    class Query:
        city: str

    compared, same = [], matching._same
    monkeypatch.setattr(matching, "_same", lambda *pair: compared.append(1) or same(*pair))
    search = roundtrace.tool(lambda **_: "found", name="search")
    with roundtrace.run("wide") as run:
        with run.round(provider="acme") as round_:
            calls = [roundtrace.ToolCall("search", {"city": str(n)}, str(n)) for n in range(200)]
            round_.finish(tool_calls=calls)
        for city in map(str, reversed(range(200))):
            given = {"query": Query(city)} if form == "one object" else {"city": city}
            search(**given, **({"context": object()} if "context" in form else {}))
    assert [int(span.attributes["gen_ai.tool.call.id"]) for span in captured.tools] == [
        *reversed(range(200))
    ]
    assert len(compared) <= 200


@pytest.mark.parametrize("convert", [str.upper, int, float, lambda n: Path(n.strip()), Decimal])
def test_so_is_each_whose_arguments_the_loop_has_converted(convert, captured, monkeypatch):
    compared, same = [], matching._same
    monkeypatch.setattr(matching, "_same", lambda *pair: compared.append(1) or same(*pair))
    search = roundtrace.tool(lambda **_: "found", name="search")
    order = random.Random(1).sample(range(200), 200)
    spelled = " page {}" if convert is str.upper else " {}"
    asked = [{"at": spelled.format(n), "shelf": "top"} for n in range(200)]
    with roundtrace.run("wide") as run:
        with run.round(provider="acme") as round_:
            calls = [roundtrace.ToolCall("search", asked[n], str(n)) for n in range(200)]
            round_.finish(tool_calls=calls)
        for n in order:
            search(at=convert(asked[n]["at"]), shelf="top")
    assert [int(span.attributes["gen_ai.tool.call.id"]) for span in captured.tools] == order
    assert len(compared) <= 3 * 200
