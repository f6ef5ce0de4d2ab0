"""The same one line around each framework's run call."""

import json

import agents
import langchain.agents
import langchain.chat_models
import langchain.tools
import litellm
import openai
import pydantic
import pydantic_ai
import pytest
from langchain.agents.structured_output import ToolStrategy
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import interrupt
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.instrumented import InstrumentationSettings
from support.clients import settled
from support.examples import check_example
from support.wire import Turn, calling

import roundtrace
from roundtrace import RepeatGuard

QUESTION = {"messages": [{"role": "user", "content": "Find it."}]}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")


async def on_langchain(model_name, function, stream):
    tool = langchain.tools.tool(function)
    tool.handle_tool_error = True
    chat = langchain.chat_models.init_chat_model(model_name, stream_usage=True)
    agent = langchain.agents.create_agent(chat, [tool])
    if not stream:
        return agent.invoke(QUESTION)["messages"][-1].text
    states = [
        state
        async for mode, state in agent.astream(QUESTION, stream_mode=["messages", "values"])
        if mode == "values"
    ]
    return states[-1]["messages"][-1].text


async def on_agents_sdk(api, function, stream):
    kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
    settings = agents.ModelSettings(include_usage=True)
    async with openai.AsyncOpenAI() as client:
        agent = agents.Agent(
            "finder",
            model=kind("gpt-4o", client),
            model_settings=settings,
            tools=[agents.function_tool(function)],
        )
        if not stream:
            return (await agents.Runner.run(agent, "Find it.")).final_output
        result = agents.Runner.run_streamed(agent, "Find it.")
        async for _ in result.stream_events():
            pass
        return result.final_output


async def on_pydantic_ai(model_name, function, stream, **settings):
    async def read(_, events):
        async for _ in events:
            pass

    agent = pydantic_ai.Agent(model_name, tools=[function], retries=10, **settings)
    async with agent:
        return (await agent.run("Find it.", event_stream_handler=read if stream else None)).output


async def on_litellm(route, function, stream, is_async=False):
    model_name, settings = route
    complete = litellm.acompletion if is_async else litellm.completion
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    request = {
        "tools": [{"type": "function", "function": {"name": "search", "parameters": schema}}],
        **settings,
    }
    messages = list(QUESTION["messages"])
    while True:
        reply = await settled(complete(model_name, messages, stream=stream, **request))
        if stream:
            reply = litellm.stream_chunk_builder(
                [chunk async for chunk in reply] if is_async else list(reply)
            )
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            try:
                result = function(**json.loads(call.function.arguments))
            except OSError as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def on_litellm_async(route, function, stream):
    return await on_litellm(route, function, stream, is_async=True)


def litellm_routes(url):
    bedrock = "bedrock/converse/us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    return {
        "openai": ("openai/gpt-4o", {}),
        "responses": ("openai/responses/gpt-4o", {}),
        "anthropic": ("anthropic/claude-sonnet-4-5", {}),
        "gemini": ("gemini/gemini-2.5-flash", {"api_base": url}),
        "groq": ("groq/llama-3.3-70b-versatile", {"api_base": url, "api_key": "fake"}),
        "bedrock": (bedrock, {"api_base": url, "api_key": "fake"}),
        "bedrock-signed": (bedrock, {"api_base": url}),
    }


# Each with the exception by which its tools tell the model of a failure.
FRAMEWORKS = [
    (on_langchain, "openai:gpt-4o", langchain.tools.ToolException),
    (on_langchain, "anthropic:claude-sonnet-4-5", langchain.tools.ToolException),
    (on_agents_sdk, "responses", OSError),
    (on_agents_sdk, "chat", OSError),
    (on_pydantic_ai, "openai-responses:gpt-4o", pydantic_ai.ModelRetry),
    (on_pydantic_ai, "openai-chat:gpt-4o", pydantic_ai.ModelRetry),
    (on_pydantic_ai, "anthropic:claude-sonnet-4-5", pydantic_ai.ModelRetry),
    *(
        (on, route, OSError)
        for on in (on_litellm, on_litellm_async)
        for route in litellm_routes("")
    ),
]
every_framework = pytest.mark.parametrize(("framework", "target", "failure"), FRAMEWORKS)


def run_on(framework, target, function, stream, model, clients, **options):
    target = litellm_routes(model.url)[target] if "litellm" in framework.__name__ else target
    return clients.run(
        roundtrace.agent(framework, stream_usage=True, **options)(target, function, stream)
    )


@pytest.mark.parametrize("stream", [False, True])
@every_framework
def test_a_failing_loop_is_noticed_then_refused_and_ends_in_an_answer(
    framework, target, failure, stream, model, clients, captured
):
    ran = []

    @roundtrace.tool
    def search(query: str) -> str:
        """Looks things up."""
        ran.append(query)
        raise failure("the index is down")

    model.plays(*[calling(query="a")] * 5, Turn("I give up."))
    assert (
        run_on(framework, target, search, stream, model, clients, repeats=RepeatGuard())
        == "I give up."
    )

    editable = target != "bedrock-signed"
    assert len(ran) == 4
    assert [request.text.count("same arguments") for request in model.requests] == (
        [0, 0, 0, 1, 1, 2] if editable else [0] * 6
    )
    # The Agents SDK shows the model a fixed text in place of any exception's.
    assert ("Not run" in model.requests[5].text) == (framework is not on_agents_sdk)
    assert [span.attributes["roundtrace.tool.outcome"] for span in captured.tools] == [
        "error"
    ] * 4 + ["refused"]
    assert [event.attributes["roundtrace.guard.applied"] for event in captured.events] == [
        editable,
        True,
        editable,
    ]
    (run,) = captured.runs
    assert {span.parent_id for span in captured.rounds + captured.tools} == {run.span_id}
    for direction, each in ("input", 100), ("output", 20):
        assert (
            sum(s.attributes.get(f"gen_ai.usage.{direction}_tokens", 0) for s in captured.spans)
            == 6 * each
        )
    assert run.attributes["roundtrace.run.outcome"] == "completed"


@every_framework
def test_the_round_limit_ends_in_an_answer(framework, target, failure, model, clients, captured):
    def search(query: str) -> str:
        """Looks things up."""
        return "found"

    model.plays(
        lambda request: (
            calling(query=str(len(request.history))) if request.tools_allowed else Turn()
        )
    )
    if target == "bedrock-signed":  # the request cannot be edited, so only the exception is left
        with pytest.raises(Exception, match="max_tool_rounds=3"):
            run_on(framework, target, search, False, model, clients, max_tool_rounds=3)
        assert len(model.requests) == 5
    else:
        assert (
            run_on(framework, target, search, False, model, clients, max_tool_rounds=3) == "Done."
        )
        assert "one tool round left" in model.requests[2].text
        assert [span.attributes["roundtrace.tool.inferred"] for span in captured.tools] == [
            True
        ] * 3
    assert captured.runs[0].attributes["roundtrace.run.outcome"] == "round_limit"


class Filter(pydantic.BaseModel):
    since: int


async def find(query: str, where: "Filter | None" = None, limit: int = 5) -> list[str]:
    """Looks things up.

    Args:
        query: What to look for.
        where: Narrows the search.
        limit: How many to return.
    """


@pytest.mark.parametrize(
    "schema_of",
    [
        lambda f: langchain.tools.tool(
            f, parse_docstring=True
        ).tool_call_schema.model_json_schema(),
        lambda f: agents.function_tool(f).params_json_schema,
        lambda f: pydantic_ai.Tool(f).tool_def,
    ],
)
def test_the_tool_decorator_changes_no_schema(schema_of):
    assert schema_of(roundtrace.tool(find)) == schema_of(find)
    assert "What to look for" in str(schema_of(find))


class Verdict(pydantic.BaseModel):
    value: int


def search(query: str) -> str:
    """Looks things up."""
    return "found"


def answering_with(tool_name):
    def play(request):
        if not request.tools_allowed:
            return Turn("Prose, which is not a Verdict.")
        if "no tool rounds left" in request.text:
            return calling(tool_name, value=7)
        return calling(query=str(len(request.history)))

    return play


@pytest.mark.parametrize("output_type", [Verdict, [Verdict, str]], ids=["forced", "optional"])
def test_the_limit_lets_pydantic_ai_give_its_structured_answer(
    output_type, model, clients, captured
):
    model.plays(answering_with("final_result"))
    agent = pydantic_ai.Agent(
        "openai-chat:gpt-4o", tools=[roundtrace.tool(search)], output_type=output_type
    )
    assert clients.run(
        roundtrace.agent(agent.run, max_tool_rounds=2)("Find it.")
    ).output == Verdict(value=7)
    assert len(model.requests) == 3
    assert "roundtrace.tool_refused" not in [event.name for event in captured.events]


def test_the_limit_lets_langchain_give_its_structured_answer(model, captured):
    model.plays(answering_with("Verdict"))
    agent = langchain.agents.create_agent(
        "openai:gpt-4o", [roundtrace.tool(search)], response_format=ToolStrategy(Verdict)
    )
    assert roundtrace.agent(agent.invoke, max_tool_rounds=2)(QUESTION)[
        "structured_response"
    ] == Verdict(value=7)


def test_the_limit_lets_the_agents_sdk_give_its_structured_answer(model, clients, captured):
    model.plays(
        lambda request: calling(query="a") if request.tools_allowed else Turn('{"value": 7}')
    )
    agent = agents.Agent(
        "finder", model="gpt-4o", tools=[agents.function_tool(search)], output_type=Verdict
    )
    result = clients.run(roundtrace.agent(agents.Runner.run, max_tool_rounds=2)(agent, "Find it."))
    assert result.final_output == Verdict(value=7)


@pytest.mark.parametrize("pause", [pydantic_ai.ApprovalRequired, pydantic_ai.CallDeferred])
def test_a_pause_for_approval_is_no_failure(pause, captured):
    @roundtrace.tool
    def transfer():
        raise pause

    with roundtrace.run("careful", repeats=RepeatGuard()):
        for _ in range(6):
            with pytest.raises(pause):
                transfer()
    assert [
        (span.failed, span.attributes["roundtrace.tool.outcome"]) for span in captured.tools
    ] == [(False, "unknown")] * 6


def test_a_langgraph_interrupt_is_no_failure(model, captured):
    @roundtrace.tool
    def search(query: str) -> str:
        """Asks a person first."""
        return interrupt("May I?")

    model.plays(calling(query="a"))
    agent = langchain.agents.create_agent("openai:gpt-4o", [search], checkpointer=InMemorySaver())
    state = roundtrace.agent(agent.invoke)(QUESTION, {"configurable": {"thread_id": "1"}})
    assert state["__interrupt__"]
    assert not any(span.failed for span in captured.spans)


@pytest.mark.parametrize("stream", [False, True])
def test_beside_pydantic_ais_own_instrumentation(stream, model, clients, captured):
    own = InstrumentationSettings(
        tracer_provider=captured.tracer_provider, meter_provider=captured.meter_provider
    )
    model.plays(calling(query="a"), Turn())
    traced = roundtrace.agent(on_pydantic_ai)
    clients.run(traced("openai-chat:gpt-4o", search, stream, capabilities=[Instrumentation(own)]))
    assert (
        sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in captured.spans) == 200
    )
    assert [span.attributes["roundtrace.round.input_tokens"] for span in captured.rounds] == [
        100,
        100,
    ]
    assert captured.total("gen_ai.client.inference.usage.input_tokens") == 200
    names = [span.name for span in captured.spans]
    assert (names.count("chat gpt-4o"), names.count("execute_tool search")) == (4, 2)


@pytest.mark.parametrize(
    "name", ["langchain_agent", "openai_agents_sdk", "pydantic_ai_agent", "litellm_agent"]
)
def test_example(name, project, model):
    check_example(project / "examples" / f"{name}.py", model)


def test_the_limit_spares_an_answer_tool_that_cannot_be_forced(model, clients, captured):
    """Claude takes no forced tool choice while it thinks, so the request looks like any other."""
    limited = roundtrace.agent(max_tool_rounds=2, single_turn=True)
    model.plays(answering_with("report"))
    output = pydantic_ai.ToolOutput(Verdict, name="report")
    agent = pydantic_ai.Agent("anthropic:claude-sonnet-5-5", tools=[search], output_type=output)
    assert clients.run(limited(agent.run)("Find it.")).output == Verdict(value=7)

    model.plays(answering_with("Verdict"))
    thinking = {"type": "enabled", "budget_tokens": 1024}
    chat = langchain.chat_models.init_chat_model(
        "anthropic:claude-sonnet-4-5", thinking=thinking, max_tokens=2000
    )
    graph = langchain.agents.create_agent(chat, [search], response_format=ToolStrategy(Verdict))
    assert limited(graph.invoke)(QUESTION)["structured_response"] == Verdict(value=7)
    assert not any(
        request.body.get("tool_choice", {}).get("type") == "any" for request in model.requests
    )
