"""A looping model ends in an answer in each framework, with no tool decorated."""

import json
import sys
from pathlib import Path

import agents
import agents.mcp
import langchain.agents
import openai
import pydantic
import pydantic_ai
import pytest
import smolagents
from agno.agent import Agent as AgnoAgent
from agno.models.openai import OpenAIChat
from google.adk.agents import LlmAgent
from google.adk.models.lite_llm import LiteLlm
from google.adk.runners import InMemoryRunner
from google.adk.telemetry import tracing
from langchain.agents.structured_output import ToolStrategy
from support import wire
from support.wire import Turn, calling

import roundtrace
from roundtrace import RepeatGuard

pytestmark = pytest.mark.filterwarnings("ignore")
GUARDS = {"round_limit": {"max_tool_rounds": 4}, "stuck": {}}
each_cause = pytest.mark.parametrize("cause", GUARDS)


class Verdict(pydantic.BaseModel):
    value: int


def search(query: str) -> str:
    """Looks things up.

    Args:
        query: What to look for.
    """
    return "Nothing."


def searching_while_it_can(answer):
    """A model that takes no hint. `answer` is its turn once it cannot search."""

    def play(request):
        can_search = request.tools_allowed and '"search"' in json.dumps(request.body["tools"])
        return calling(query="a") if can_search else answer

    return play


def guarded(cause):
    return roundtrace.agent(repeats=RepeatGuard(), name="guarded", **GUARDS[cause])


def check(cause, model, captured):
    rounds = {"round_limit": 5, "stuck": 9}[cause]
    assert len(model.requests) == rounds
    assert "same arguments 3 times" in model.requests[3].text
    assert "no tool rounds left" in model.requests[-1].text
    assert all(event.attributes["roundtrace.guard.applied"] for event in captured.events)
    assert captured.runs[0].attributes["roundtrace.run.outcome"] == cause


@each_cause
@pytest.mark.parametrize("name", ["gpt-4o", "qwen3"])
def test_smolagents(name, cause, model, captured):
    model.plays(searching_while_it_can(calling("final_answer", answer="Done.")))
    agent = smolagents.ToolCallingAgent(
        [smolagents.tool(search)], smolagents.OpenAIServerModel(name), verbosity_level=-1
    )
    assert guarded(cause)(agent.run)("Find it.") == "Done."
    check(cause, model, captured)


@each_cause
@pytest.mark.parametrize("structured", [False, True])
@pytest.mark.parametrize("name", ["gemini-2.5-flash", "openai/qwen3"])
def test_google_adk(name, structured, cause, model, clients, captured):
    def play(request):
        has_answer_tool = "set_model_response" in json.dumps(request.body.get("tools"))
        answer = calling("set_model_response", value=7) if has_answer_tool else Turn('{"value": 7}')
        return searching_while_it_can(answer)(request)

    model.plays(play)
    agent = LlmAgent(
        name="finder",
        model=LiteLlm(name) if "/" in name else name,
        tools=[search],
        output_schema=Verdict if structured else None,
    )
    events = clients.run(guarded(cause)(InMemoryRunner(agent).run_debug)("Find it.", quiet=True))
    assert json.loads(events[-1].content.parts[0].text) == {"value": 7}
    check(cause, model, captured)


@pytest.mark.parametrize("name", ["gemini-2.5-flash", "openai/qwen3"])
def test_beside_adks_own_spans_we_add_no_tokens(name, model, clients, captured, monkeypatch):
    async def tokens_in_spans(decorate):
        model.plays(calling(query="a"), Turn())
        before = len(captured.spans)
        agent = LlmAgent(
            name="finder", model=LiteLlm(name) if "/" in name else name, tools=[search]
        )
        await decorate(InMemoryRunner(agent).run_debug)("Find it.", quiet=True)
        return sum(
            s.attributes.get("gen_ai.usage.input_tokens", 0) for s in captured.spans[before:]
        )

    monkeypatch.setattr(tracing.tracer, "_real_tracer", captured.tracer_provider.get_tracer("adk"))
    alone = clients.run(tokens_in_spans(lambda function: function))
    assert clients.run(tokens_in_spans(roundtrace.agent)) == alone > 0
    run = captured.runs[0].attributes
    assert (run["roundtrace.run.rounds"], run["roundtrace.run.input_tokens"]) == (2, 200)


@each_cause
def test_agno_which_changes_the_ids(cause, model, captured, monkeypatch):
    def foreign_ids(turn):
        return [(f"x{i}", name, arguments) for i, name, arguments in identified(turn)]

    identified = wire.identified
    monkeypatch.setattr(wire, "identified", foreign_ids)
    model.plays(searching_while_it_can(Turn("The answer.")))
    agent = AgnoAgent(model=OpenAIChat("gpt-4o"), tools=[search], telemetry=False)
    assert guarded(cause)(agent.run)("Find it.").content.endswith("The answer.")
    assert '"xcall_0_0"' not in model.requests[1].text
    check(cause, model, captured)


@each_cause
@pytest.mark.parametrize("name", ["openai:gpt-4o", "anthropic:claude-sonnet-4-5"])
def test_langchains_answer_tool_stays_alone(name, cause, model, captured):
    model.plays(searching_while_it_can(calling("Verdict", value=7)))
    agent = langchain.agents.create_agent(name, [search], response_format=ToolStrategy(Verdict))
    state = guarded(cause)(agent.invoke)({"messages": [{"role": "user", "content": "Find it."}]})
    assert state["structured_response"] == Verdict(value=7)
    check(cause, model, captured)


@each_cause
def test_pydantic_ais_answer_tool_stays_alone(cause, model, clients, captured):
    model.plays(searching_while_it_can(calling("report", value=7)))
    output = pydantic_ai.ToolOutput(Verdict, name="report")
    agent = pydantic_ai.Agent("openai-responses:gpt-4o", tools=[search], output_type=output)
    assert clients.run(guarded(cause)(agent.run)("Find it.")).output == Verdict(value=7)
    check(cause, model, captured)


@each_cause
@pytest.mark.parametrize("framework", ["langgraph", "pydantic-ai"])
def test_a_refusal_in_the_wrap_up_does_not_fail_the_framework(
    framework, cause, model, clients, captured
):
    model.plays(searching_while_it_can(Turn()))
    model.tool_choice, tools = "ignored", [roundtrace.tool(search)]
    if framework == "langgraph":
        agent = langchain.agents.create_agent("openai:gpt-4o", tools)
        answer = guarded(cause)(agent.invoke)({"messages": ["Find it."]})["messages"][-1].text
    else:
        agent = pydantic_ai.Agent("openai-chat:gpt-4o", tools=tools)
        answer = clients.run(guarded(cause)(agent.run)("Find it.")).output
    assert (answer, captured.tools[-1].attributes["roundtrace.tool.outcome"]) == (
        "Done.",
        "refused",
    )


def test_a_real_mcp_servers_failures_are_seen_and_refused(model, clients, captured, tmp_path):
    async def work():
        script = str(Path(__file__).with_name("mcp_server.py"))
        command = {"command": sys.executable, "args": [script, str(tmp_path / "calls")]}
        server = agents.mcp.MCPServerStdio(command, client_session_timeout_seconds=60)
        async with server, openai.AsyncOpenAI() as client:
            chat = agents.OpenAIResponsesModel("gpt-4o", client)
            agent = agents.Agent("finder", model=chat, mcp_servers=[server])
            result = await guarded("stuck")(agents.Runner.run)(agent, "Find it.", max_turns=20)
        return result.final_output

    model.plays(searching_while_it_can(Turn()))
    assert clients.run(work()) == "Done."
    assert (tmp_path / "calls").read_text() == "a\n" * 4
    outcomes = [span.attributes["roundtrace.tool.outcome"] for span in captured.tools]
    assert outcomes == ["error"] * 4 + ["refused"] * 4
    assert "Not run" in model.requests[5].text
    check("stuck", model, captured)
