"""Programs that use what Python has gained since our oldest version."""

import builtins
import inspect
import json
import sys
import typing

import aiohttp
import pytest
from support.clients import settled
from support.examples import provider_environment
from support.loops import ONE_PER_API, make_loop
from support.mocked import ASK
from support.receiver import run_program
from support.wire import Turn, calling

import roundtrace

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="It needs Python 3.15.")
frozendict = getattr(builtins, "frozendict", None)
DECORATORS = [roundtrace.agent, roundtrace.tool]


def frozen(value):
    if isinstance(value, dict):
        return frozendict({key: frozen(item) for key, item in value.items()})
    return [frozen(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("decorate", DECORATORS)
def test_decorating_evaluates_no_annotation(decorate):
    evaluated = []

    @decorate
    def search(query: OnlyForTypeCheckers) -> evaluated.append("return"):  # noqa: F821
        return query

    assert (search("a"), evaluated) == ("a", [])


def test_a_text_tool_with_an_undefined_annotation_is_refused_in_text():
    @roundtrace.tool
    def search(query: OnlyForTypeCheckers) -> str:  # noqa: F821
        return "Found."

    @roundtrace.agent(budget=roundtrace.Budget(tool_calls={"search": 1}))
    def agent():
        return search("a"), search("b")

    first, second = agent()
    assert first == "Found."
    assert "search" in second


@pytest.mark.parametrize("decorate", DECORATORS)
def test_annotations_that_a_factory_has_set_stay(decorate):
    def plain(query: int): ...

    async def coroutine(query): ...

    plain.__annotations__["query"] = str
    coroutine.__annotations__ = {"query": str, "return": str}
    for function in plain, coroutine:
        for look in typing.get_type_hints, inspect.get_annotations, inspect.signature:
            assert look(decorate(function)) == look(function)


def test_frozen_arguments_and_results_are_recorded_as_data(captured):
    @roundtrace.tool
    def search(filters):
        return frozen({"found": [{"id": 2}]})

    with roundtrace.run("frozen", capture_content=True):
        search(frozen({"shop": {"id": 1}}))
    tool = captured.tools[0].attributes
    assert tool["gen_ai.tool.call.arguments"] == {"filters": {"shop": {"id": 1}}}
    assert tool["gen_ai.tool.call.result"] == {"found": [{"id": 2}]}


@pytest.mark.parametrize("name", ONE_PER_API)
def test_a_tool_with_frozen_arguments_and_results_can_be_stuck(name, model, clients, captured):
    @roundtrace.tool
    def search(filters):
        return frozen({"found": []})

    def execute(_, arguments):
        return json.dumps(search(frozen(arguments["filters"])))

    model.plays(lambda asked: calling(filters={"shop": 1}) if asked.tools_allowed else Turn())
    with roundtrace.run("frozen", repeats=roundtrace.RepeatGuard()):
        clients.run(make_loop(clients, name).run(execute))
    assert captured.runs[0].attributes["roundtrace.run.outcome"] == "stuck"
    assert [tool.attributes["roundtrace.tool.inferred"] for tool in captured.tools] == [False] * 8


@pytest.mark.parametrize("client", ["openai", "aiohttp"])
def test_frozen_requests_are_read_and_edited(client, model, clients, captured):
    async def post(body):
        url = f"{model.url}/v1/chat/completions"
        async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
            return await response.json()

    async def ask(**body):
        if client == "aiohttp":
            return await post(frozen(body))
        create = clients.get("openai").chat.completions.create
        return (await settled(create(**frozen(body)))).to_dict()

    async def agent():
        messages, tools = [*ASK], [{"type": "function", "function": {"name": "search"}}]
        for _ in range(5):
            said = (await ask(model="gpt-4o", messages=messages, tools=tools))["choices"][0]
            if not (calls := said["message"].get("tool_calls")):
                return said["message"]["content"]
            result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": "Nothing."}
            messages += [said["message"], result]
        return "The limit had no effect."

    model.plays(lambda asked: calling(query="a") if asked.tools_allowed else Turn())
    assert clients.run(roundtrace.agent(agent, max_tool_rounds=2)()) == "Done."
    assert (len(captured.rounds), len(captured.tools)) == (3, 2)


def test_googles_frozen_contents_are_read(model, clients, captured):
    contents = frozen([{"role": "user", "parts": [{"fileData": {"fileUri": "gs://shop/a.png"}}]}])
    with roundtrace.run("frozen", capture_content=True):
        clients.get("google").models.generate_content(model="gemini-2.5-flash", contents=contents)
    [message] = captured.rounds[0].attributes["gen_ai.input.messages"]
    assert message["parts"][0]["uri"] == "gs://shop/a.png"


def test_a_lazily_imported_sdk_is_hooked_and_is_not_imported_early(model):
    source = """
        import sys
        lazy import roundtrace
        lazy from openai import OpenAI

        with roundtrace.run("lazy") as run:
            print("openai" in sys.modules)
            OpenAI().responses.create(model="gpt-4o", input="Hi")
        print(run.usage.input_tokens)
    """
    assert run_program(source, env=provider_environment(model.url)).stdout == "False\n100\n"


def test_a_run_is_exported_when_threads_inherit_the_context(model, receiver):
    source = """
        import roundtrace
        from openai import OpenAI

        with roundtrace.run("set") as run:
            OpenAI().responses.create(model="gpt-4o", input="Hi")
        print(run.usage.input_tokens, run.cost > 0)
    """
    env = provider_environment(model.url) | receiver.env | {"PYTHON_THREAD_INHERIT_CONTEXT": "1"}
    done = run_program(source, env=env)
    assert (done.stdout, done.stderr) == ("100 True\n", "")
    assert (len(receiver.spans), receiver.total("roundtrace.runs")) == (2, 1)
