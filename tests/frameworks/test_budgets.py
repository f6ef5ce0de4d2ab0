"""In each framework, a supervisor with a runaway sub-agent still answers within its budget."""

import itertools

import agents
import langchain.agents
import openai
import pydantic_ai
import pytest
from support.wire import Turn

import roundtrace

pytestmark = pytest.mark.filterwarnings("ignore")


def search(query: str) -> str:
    """Looks things up."""
    return f"Page {query}. " + "Lorem ipsum. " * 40


async def on_langgraph(as_agent):
    helper = langchain.agents.create_agent("openai:gpt-4o", [search])

    @as_agent
    async def research(query: str) -> str:
        """Asks the researcher."""
        state = await helper.ainvoke({"messages": [query]}, {"recursion_limit": 500})
        return state["messages"][-1].text

    supervisor = langchain.agents.create_agent("anthropic:claude-sonnet-4-5", [research])
    return (await supervisor.ainvoke({"messages": ["Supervise."]}))["messages"][-1].text


async def on_the_agents_sdk(as_agent):
    async with openai.AsyncOpenAI() as client:
        chat = agents.OpenAIResponsesModel("gpt-4o", client)
        helper = agents.Agent("helper", model=chat, tools=[agents.function_tool(search)])

        @agents.function_tool
        @as_agent
        async def research(query: str) -> str:
            return (await agents.Runner.run(helper, query, max_turns=500)).final_output

        supervisor = agents.Agent("supervisor", model=chat, tools=[research])
        return (await agents.Runner.run(supervisor, "Supervise.")).final_output


async def on_pydantic_ai(as_agent):
    helper = pydantic_ai.Agent("openai-chat:gpt-4o", tools=[search])

    @as_agent
    async def research(query: str) -> str:
        return (await helper.run(query)).output

    supervisor = pydantic_ai.Agent("openai-responses:gpt-4o", tools=[research])
    return (await supervisor.run("Supervise.")).output


@pytest.mark.parametrize("helpers", [1, 3])
@pytest.mark.parametrize("nested", [True, False], ids=["runs of their own", "one decorator"])
@pytest.mark.parametrize("supervise", [on_langgraph, on_the_agents_sdk, on_pydantic_ai])
def test_a_runaway_sub_agent(supervise, nested, helpers, model, clients, captured):
    serial = itertools.count()

    def play(request):
        tokens = 800 + len(request.text) // 4
        tool, count = ("research", helpers) if "Supervise" in request.text else ("search", 1)
        calls = [(tool, {"query": f"Topic {next(serial)}"}) for _ in range(count)]
        return Turn(f"From {tool}.", calls * request.tools_allowed, input_tokens=tokens)

    async def request():
        async with roundtrace.run("supervisor", budget=roundtrace.Budget(cost=0.15)) as run:
            return run, await supervise(roundtrace.agent if nested else lambda function: function)

    model.plays(play)
    run, answer = clients.run(request())
    assert answer == "From research."
    assert 0.7 * 0.15 <= run.total_cost <= 0.15
    assert run.total_cost == pytest.approx(captured.total("roundtrace.cost"))
    assert {span.attributes["roundtrace.run.outcome"] for span in captured.runs} == {"budget"}
