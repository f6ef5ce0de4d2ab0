"""A limit ends in an answer, on every format and whatever the server makes of `tool_choice`."""

import json
import random
import re

import openai
import pytest
from support import wire
from support.clients import httpx_of
from support.loops import LOOPS, ONE_PER_API, SIGNING_LOOPS, Outcome, make_loop
from support.wire import Turn, calling

import roundtrace
from roundtrace import LimitExceeded, RepeatGuard, RoundLimitExceeded

OTHER_MODELS = {
    "chat": "qwen3",
    "responses": "qwen3",
    "messages": "qwen3",
    "converse": "us.meta.llama3-3-70b-instruct-v1:0",
}
FORCED = {
    "chat": {"tool_choice": "required"},
    "responses": {"tool_choice": "required"},
    "messages": {"tool_choice": {"type": "any"}},
    "gemini": {"tool_config": {"function_calling_config": {"mode": "ANY"}}},
}
CAUSES = {"round_limit": {"max_tool_rounds": 3}, "stuck": {"repeats": RepeatGuard(stop_after=3)}}
TOOL_MARKS = ("tool_calls", "tool_use", "function_call", "functionCall", "toolUse", '"tools"')


def calls_while_it_can(request):
    return calling(query="QUERY") if request.tools_allowed else Turn()


def offered(request):
    tools = json.dumps([request.body.get("tools"), request.body.get("toolConfig")])
    return [name for name in ("search", "fetch", "poll") if f'"{name}"' in tools]


def is_plain(request):
    return not any(mark in request.raw.decode() for mark in TOOL_MARKS)


def ending(captured):
    return captured.runs[0].attributes["roundtrace.run.outcome"]


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("server", ["ignored", "rejected"])
@pytest.mark.parametrize("name", OTHER_MODELS)
def test_an_unknown_server_gets_the_plain_form(
    name, server, stream, cause, model, clients, captured
):
    model.plays(calls_while_it_can)
    model.tool_choice, loop = server, make_loop(clients, name, stream=stream)
    loop.model = OTHER_MODELS[name]
    with roundtrace.run("plain", **CAUSES[cause]):
        history = clients.run(loop.run(lambda *_: "RESULT"))
    *_, last = model.requests
    assert [is_plain(request) for request in model.requests] == [False] * 3 + [True]
    assert (last.text.count("QUERY"), last.text.count("RESULT"), ending(captured)) == (3, 3, cause)
    assert "no tool rounds left" in json.dumps(last.history[-1])
    assert "Runtime notice" not in str(history)


@pytest.mark.parametrize("name", [name for name in LOOPS if "held" not in name])
def test_a_known_provider_that_ignores_tool_choice_once_gets_it_too(name, model, clients, captured):
    model.plays(calls_while_it_can)
    model.tool_choice, ran = "ignored", []
    search = roundtrace.tool(lambda query: ran.append(query) or "found", name="search")
    with roundtrace.run("second try", max_tool_rounds=2):
        clients.run(make_loop(clients, name).run(lambda _, arguments: search(**arguments)))
    is_known = name not in ("chat-mistral", "converse-llama")
    assert [is_plain(request) for request in model.requests] == [False] * (2 + is_known) + [True]
    assert (len(ran), ending(captured)) == (2, "round_limit")


@pytest.mark.parametrize(
    ("url", "name", "keeps_tools"),
    [
        ("https://api.openai.com/v1", "ft:custom", True),
        ("https://gateway.invalid/v1", "gpt-4o", True),
        ("https://gateway.invalid/v1", "claude-sonnet-5-5", True),
        ("https://gateway.invalid/v1", "gpt-oss-20b", False),
        ("https://api.groq.com/openai/v1", "gpt-4o", False),
        ("http://localhost:11434/v1", "gpt-4o", False),
    ],
)
def test_who_is_known_to_honour_tool_choice(url, name, keeps_tools, captured):
    def answer(request):
        sent.append(json.loads(request.content))
        turn = wire.Turn(calls=[("search", {})], ids=["call"]) if len(sent) == 1 else wire.Turn()
        return httpx.Response(200, json=wire.chat(turn, sent[-1], False))

    sent, httpx = [], httpx_of(openai)
    http = httpx.Client(transport=httpx.MockTransport(answer), trust_env=False)
    create = openai.OpenAI(api_key="fake", base_url=url, http_client=http).chat.completions.create
    request = {"model": name, "tools": [{"type": "function", "function": {"name": "search"}}]}
    with roundtrace.run("hosts", max_tool_rounds=1):
        said = create(**request, messages=[], parallel_tool_calls=True).choices[0].message
        result = {"role": "tool", "tool_call_id": "call", "content": "found"}
        create(**request, messages=[said, result], parallel_tool_calls=True)
    assert [key in sent[1] for key in ("tools", "tool_choice", "parallel_tool_calls")] == [
        keeps_tools
    ] * 3


@pytest.mark.parametrize("name", SIGNING_LOOPS)
def test_signed_thinking_keeps_its_tools_and_history_even_if_defied(name, model, clients, captured):
    model.plays(calling(), calling(), Turn())
    loop = make_loop(clients, name)
    with roundtrace.run("thinker", max_tool_rounds=1):
        history = clients.run(loop.run(lambda *_: "found"))
    clients.run(loop.ask([*history, loop.user("And then?")], tools=True))
    assert [request.tools_allowed for request in model.requests] == [True, False, False, True]
    assert not any(map(is_plain, model.requests))


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("name", ONE_PER_API)
def test_a_model_that_never_answers_is_stopped(name, cause, model, clients, captured):
    model.plays(calling())
    with pytest.raises(LimitExceeded) as stopped, roundtrace.run("unruly", **CAUSES[cause]):
        clients.run(make_loop(clients, name).run(lambda *_: "found"))
    assert (stopped.value.reason, ending(captured), len(model.requests)) == (cause, cause, 5)
    assert isinstance(stopped.value, RoundLimitExceeded) == (cause == "round_limit")


@pytest.mark.parametrize(
    ("cause", "result", "refusal"),
    [
        ("round_limit", "found", str),
        ("stuck", "found", str),
        ("round_limit", KeyError(), KeyError),
        ("round_limit", {"rows": 0}, dict),
        ("stuck", {"rows": 0}, dict),
    ],
)
def test_a_refusal_in_the_wrap_up_takes_the_tools_own_form(
    cause, result, refusal, model, clients, captured
):
    @roundtrace.tool
    def search():
        if isinstance(result, Exception):
            raise result
        return result

    def execute(*_):
        try:
            given.append(search())
        except Exception as error:
            given.append(error)
        return "Nothing."

    given = []
    model.plays(*[calling()] * 4, Turn())
    with roundtrace.run("forms", **CAUSES[cause]):
        clients.run(make_loop(clients, "chat").run(execute))
    (event,) = captured.tools[3].events
    assert isinstance(given[3], refusal)
    assert event.attributes["roundtrace.guard.reason"] == cause
    assert event.attributes["roundtrace.guard.applied"] == ("Not run" in str(given[3]))


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.parametrize("name", ONE_PER_API)
def test_an_answer_tool_stays_available_alone(name, is_known, forced, model, clients, captured):
    model.plays(lambda request: calling(offered(request)[0]))
    loop, answer = make_loop(clients, name), roundtrace.tool(lambda: "Answered.", name="poll")
    loop.model = loop.model if is_known else OTHER_MODELS.get(name, loop.model)
    loop.extra = FORCED.get(name, {}) if forced else {}
    history = [loop.user("Find it.")]
    with roundtrace.run("structured", max_tool_rounds=2, answer_tools=["poll"]):
        for _ in range(4):  # The framework finds the first answer invalid, and asks again.
            said, ((call_id, tool, _),) = clients.run(loop.ask(history, tools=True))
            result = answer() if tool == "poll" else "found"
            history += [*said, *loop.results([Outcome(call_id, tool, result)])]
    assert [offered(request) for request in model.requests[1:]] == [
        ["search", "fetch", "poll"],
        ["poll"],
        ["poll"],
    ]
    assert all(request.tools_allowed for request in model.requests)
    assert captured.runs[0].attributes["roundtrace.run.tool_refusals"] == 0


def test_the_plain_form_keeps_instructions_and_images(model, clients, captured):
    model.plays(calls_while_it_can)
    loop = make_loop(clients, "chat-mistral")
    image = {"type": "image_url", "image_url": {"url": "http://a.invalid/b.png"}}
    opening = [{"role": "system", "content": "Be brief."}, loop.user([image])]
    with roundtrace.run("pictures", max_tool_rounds=2):
        clients.run(loop.run(lambda *_: "found", opening))
    sent = model.requests[-1].history
    assert sent[:2] == opening
    assert [message["role"] for message in sent] == ["system", "user"] + ["assistant", "user"] * 2


def test_a_tool_of_unknown_form_raises_the_refusal(model, clients, captured):
    model.plays(calling(), calling("fetch"), Turn())
    fetch = roundtrace.tool(lambda: pytest.fail("it ran"), name="fetch")
    with roundtrace.run("unknown", max_tool_rounds=1):
        clients.run(make_loop(clients, "chat").run(lambda tool, _: tool == "search" or fetch()))
    assert "Error: Not run" in model.requests[-1].text


def test_an_answer_tool_that_never_validates_is_stopped(model, clients, captured):
    model.plays(calling("poll"))
    with (
        pytest.raises(LimitExceeded),
        roundtrace.run("invalid", repeats=RepeatGuard(), answer_tools=["poll"]),
    ):
        clients.run(make_loop(clients, "chat").run(lambda *_: "Error: invalid."))
    assert len(model.requests) == 8 + 3 + 2


def test_structured_output_after_the_answer_is_left_alone(model, clients, captured):
    grader = {"type": "function", "function": {"name": "grade"}}
    model.plays(calling(), Turn(), calling("grade"))
    loop = make_loop(clients, "chat")
    with roundtrace.run("grading", max_tool_rounds=1):
        clients.run(loop.run(lambda *_: "found"))
        for _ in range(5):
            request = {"model": "gpt-4o", "messages": [loop.user("Grade it.")], "tools": [grader]}
            loop.client.chat.completions.create(**request, tool_choice=grader)
    assert [request.history for request in model.requests[2:]] == [request["messages"]] * 5


def test_the_plain_form_pairs_results_with_calls_and_keeps_their_text(model, clients, captured):
    def backwards(outcomes):
        source = {"type": "base64", "media_type": "image/png", "data": "AB" * 2000}
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": outcome.id,
                "content": [
                    {"type": "search_result", "content": [{"type": "text", "text": outcome.value}]},
                    {"type": "image", "source": source},
                ],
            }
            for outcome in reversed(outcomes)
        ]
        return [loop.user(blocks)]

    model.plays(Turn(calls=[("search", {"query": query}) for query in ("ONE", "TWO")]), Turn())
    loop = make_loop(clients, "messages")
    loop.model, loop.results = "qwen3", backwards
    with roundtrace.run("paired", max_tool_rounds=1):
        clients.run(loop.run(lambda _, asked: f"about {asked['query']}"))
    assert re.findall("(about )?(ONE|TWO|ABAB)", model.requests[1].text) == [
        (about, query) for query in ("TWO", "ONE") for about in ("", "about ")
    ]


def test_a_new_question_at_the_limit_is_told_too(model, clients, captured):
    model.plays(calls_while_it_can)
    loop = make_loop(clients, "messages")
    with roundtrace.run("two tasks", max_tool_rounds=1):
        for task in "AB":
            clients.run(loop.run(lambda *_: "found", [loop.user(task)]))
    assert model.requests[2].history[0]["content"].startswith("B\n\n[Runtime notice] You have no")


def test_claude_behind_the_chat_format_gets_no_text_inside_a_result(model, clients, captured):
    model.plays(calling(), calling(), Turn())
    loop = make_loop(clients, "chat")
    loop.model = "anthropic/claude-sonnet-4.5"
    with roundtrace.run("routed", repeats=RepeatGuard(2)):
        clients.run(loop.run(lambda *_: "found"))
    result, notice = model.requests[-1].history[-2:]
    assert (result["content"], notice["role"]) == ("found", "user")


@pytest.mark.parametrize(
    ("name", "keeps_history", "decorated", "most"),
    [("chat", False, True, 7), ("chat", False, False, 25), ("gemini", True, False, 7)],
)
def test_an_unanswered_call_does_not_lift_the_limit(
    name, keeps_history, decorated, most, model, clients, captured
):
    model.plays(calling("plan"), calling())
    loop = make_loop(clients, name)
    loop.extra, history = FORCED[name], []
    search = roundtrace.tool(lambda: "", name="search") if decorated else str
    with pytest.raises(RoundLimitExceeded), roundtrace.run("planner", max_tool_rounds=3):
        planner = [{"type": "function", "function": {"name": "plan"}}]
        create = clients.get("openai").chat.completions.create
        create(model="gpt-4o", messages=[], tools=planner, tool_choice="required")
        for step in range(40):
            history = history if history and keeps_history else [loop.user(f"State {step}")]
            said, ((call_id, tool, _),) = clients.run(loop.ask(history, tools=True))
            history += [*said, *loop.results([Outcome(call_id, tool, search())])]
    assert len(model.requests) <= most


def test_a_decorated_tool_may_fill_any_number_of_schemas(model, clients, captured):
    grader = {"type": "function", "function": {"name": "grade"}}

    @roundtrace.tool
    def search():
        for document in range(30):
            request = {"model": "gpt-4o", "messages": [loop.user(f"Grade {document}.")]}
            loop.client.chat.completions.create(**request, tools=[grader], tool_choice=grader)

    model.plays(calling(), *[calling("grade")] * 30, Turn())
    loop = make_loop(clients, "chat")
    with roundtrace.run("grading", max_tool_rounds=5):
        clients.run(loop.run(lambda *_: str(search())))
    assert (len(model.requests), captured.events) == (32, [])


def test_an_agent_that_calls_tools_in_prose_is_reported(model, clients, captured, caplog):
    loop, history = make_loop(clients, "chat"), []
    with roundtrace.run("prose", max_tool_rounds=4):
        for _ in range(10):
            history += [loop.user("Observation: nothing.")]
            history += clients.run(loop.ask(history, tools=False))[0]
    (event,) = captured.events
    assert event.attributes["roundtrace.guard.reason"] == "no_tool_calls"
    assert "in prose" in caplog.text


@pytest.mark.parametrize(
    ("item", "answer"),
    [
        (
            {"type": "mcp_approval_request", "name": "search", "arguments": "{}"},
            {"type": "mcp_approval_response", "approve": True},
        ),
        ({"type": "video_read_call", "execution": "client"}, {"type": "video_read_call_output"}),
    ],
    ids=["an approval", "a video"],
)
def test_any_item_that_the_client_must_answer_counts(item, answer, model, clients, captured):
    def play(request):
        ids = dict.fromkeys(("id", "call_id"), f"item_{len(model.requests)}")
        output = [] if request.body.get("tool_choice") == "none" else [item | ids]
        return Turn(body={"status": "completed", "output": output})

    model.plays(play)
    model.strict = False
    tools = [{"type": "function", "name": "search"}]
    history = [{"type": "additional_tools", "role": "developer", "tools": tools}]
    with roundtrace.run("items", max_tool_rounds=2):
        for _ in range(3):
            for asked in (
                clients.get("openai").responses.create(model="qwen3", input=history).output
            ):
                ids = dict.fromkeys(("approval_request_id", "call_id"), asked.id)
                history += [asked.to_dict(), answer | ids]
    assert [request.body.get("tool_choice") for request in model.requests] == [None, None, "none"]


@pytest.mark.parametrize("seed", range(40))
def test_random_loops_end_in_an_answer_or_the_limit(seed, model, clients, captured):
    def play(request):
        if not request.tools_allowed and rng.random() < obedience:
            return Turn()
        calls = [(rng.choice(["search", "fetch"]), {"query": rng.choice("ab")}) for _ in range(3)]
        return Turn("Looking.", calls[: rng.randint(1, 3)])

    rng = random.Random(seed)
    name, obedience = rng.choice(ONE_PER_API), rng.choice([0.5, 1])
    loop = make_loop(clients, name, stream=rng.random() < 0.5)
    if rng.random() < 0.5:
        loop.model = OTHER_MODELS.get(name, loop.model)
    model.plays(play)
    model.tool_choice = rng.choice(["honoured", "ignored"])
    limit = rng.choice([None, rng.randint(1, 9)])
    try:
        with roundtrace.run("random", max_tool_rounds=limit, repeats=RepeatGuard()):
            clients.run(loop.run(lambda *_: rng.choice(["found", {"rows": 1}]), most=100))
    except LimitExceeded:
        assert obedience < 1
    assert ending(captured) in CAUSES
    assert len(model.requests) <= (limit or 100) + 2


def test_an_error_that_is_raised_again_from_its_own_group(captured):
    with pytest.raises(KeyError), roundtrace.run("unwrapping"):
        try:
            raise ExceptionGroup("tasks", [KeyError()])
        except ExceptionGroup as group:
            raise group.exceptions[0]  # noqa: B904
    assert captured.runs[0].attributes["roundtrace.run.outcome"] == "error"
