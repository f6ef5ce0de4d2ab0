"""Each client gives the rounds and the tokens that the scripted model reported."""

import dspy
import ollama
import pytest
import strands
from llama_index.core.agent.workflow import FunctionAgent, ReActAgent
from llama_index.llms.openai import OpenAI as LlamaOpenAI
from mistralai.client import Mistral
from opentelemetry import trace
from strands.models.openai import OpenAIModel
from strands.telemetry import get_tracer
from support.clients import iterate, settled
from support.counted import check, search
from support.receiver import run_python
from support.wire import Turn, calling

import roundtrace

pytestmark = pytest.mark.filterwarnings("ignore")
ASK = [{"role": "user", "content": "Find it."}]
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]
each_style = pytest.mark.parametrize(
    ("stream", "is_async"), [(False, False), (True, False), (False, True), (True, True)]
)


def searching_while_it_can(request):
    return calling(query="a") if request.tools_allowed else Turn()


@each_style
def test_ollama(stream, is_async, model, clients, captured):
    async def agent():
        client, messages = (ollama.AsyncClient if is_async else ollama.Client)(model.url), [*ASK]
        while True:
            reply = await settled(client.chat("qwen3", messages, tools=[search], stream=stream))
            said = [part.message async for part in iterate(reply if stream else [reply])]
            calls = [call for message in said for call in message.tool_calls or ()]
            if not calls:
                return "".join(message.content for message in said)
            messages.append({"role": "assistant", "tool_calls": calls})
            messages.append({"role": "tool", "tool_name": "search", "content": "Nothing."})

    model.plays(searching_while_it_can)
    assert clients.run(roundtrace.agent(agent, max_tool_rounds=2)()) == "Done."
    check(model, captured, ["tool_calls", "tool_calls", "answer"])
    assert captured.rounds[0].attributes["gen_ai.provider.name"] == "ollama"


@each_style
def test_mistralai(stream, is_async, model, clients, captured):
    async def agent():
        chat, messages = Mistral("fake", server_url=model.url).chat, [*ASK]
        ask = getattr(chat, ("stream" if stream else "complete") + "_async" * is_async)
        while True:
            reply = await settled(ask(model="mistral-small-latest", messages=messages, tools=TOOLS))
            if stream:
                said = [event.data.choices[0].delta async for event in iterate(reply)]
            else:
                said = [reply.choices[0].message]
            calls = [call for message in said for call in message.tool_calls or ()]
            if not calls:
                return "".join(message.content or "" for message in said)
            messages.append({"role": "assistant", "tool_calls": calls})
            messages.append({"role": "tool", "tool_call_id": calls[0].id, "content": "Nothing."})

    def as_mistral_streams(request):
        """It sends each call whole, and the usage with the last choice."""
        turn = searching_while_it_can(request)
        call = {"id": f"c{len(model.requests)}", "function": {"name": "search", "arguments": "{}"}}
        delta = {"content": turn.text, "tool_calls": [call] * len(turn.calls)}
        choice = {
            "index": 0,
            "delta": delta,
            "finish_reason": "tool_calls" if turn.calls else "stop",
        }
        usage = {"prompt_tokens": 100, "completion_tokens": 20}
        return Turn(body=[{"id": "r", "model": "m", "choices": [choice], "usage": usage}])

    model.plays(as_mistral_streams if stream else searching_while_it_can)
    assert clients.run(roundtrace.agent(agent, max_tool_rounds=2)()) == "Done."
    check(model, captured, ["tool_calls", "tool_calls", "answer"])


@pytest.mark.parametrize("style", ["sync", "async", "streamed"])
@pytest.mark.parametrize("name", ["openai/gpt-4o", "anthropic/claude-sonnet-4-5"])
def test_dspy(name, style, model, clients, captured):
    async def agent():
        predict = dspy.Predict("question -> answer")
        with dspy.context(lm=dspy.LM(name, api_base=f"{model.url}/v1", api_key="x", cache=False)):
            if style == "streamed":
                return [part async for part in dspy.streamify(predict)(question="Hi")][-1]
            return await settled((predict.acall if style == "async" else predict)(question="Hi"))

    model.plays(Turn("<answer>Done.</answer>"))
    assert clients.run(roundtrace.agent(agent)()).answer == "Done."
    check(model, captured, ["answer"])


def test_dspys_react_agent_answers_within_a_budget(model, captured):
    def play(request):
        thought = "<next_thought>\nMore.\n</next_thought>"
        offered = [tool["name"] for tool in request.body["tools"]]
        call = (
            ("search", {"query": "a"}) if "search" in offered else ("submit", {"answer": "Done."})
        )
        return Turn(thought, [call])

    model.plays(play)
    lm = dspy.LM("openai/gpt-4o", api_base=f"{model.url}/v1", api_key="x", cache=False)
    budget = roundtrace.Budget(rounds=4)
    with roundtrace.run("react", budget=budget, answer_tools="submit"), dspy.context(lm=lm):
        assert dspy.ReAct("question -> answer", [search])(question="Find it.").answer == "Done."
    check(model, captured, ["tool_calls"] * 4)


def test_llamaindex(model, clients, captured):
    async def agent():
        return await FunctionAgent(tools=[search], llm=LlamaOpenAI("gpt-4o", api_base=url)).run(
            "Go"
        )

    url = f"{model.url}/v1"
    model.plays(searching_while_it_can)
    # The scripted model's host is not known to take the option, as OpenAI's own is.
    assert (
        str(clients.run(roundtrace.agent(agent, max_tool_rounds=2, stream_usage=True)())) == "Done."
    )
    check(model, captured, ["tool_calls", "tool_calls", "answer"])


def test_llamaindexs_react_agent_answers_within_a_budget(model, clients, captured):
    async def agent():
        llm = LlamaOpenAI("gpt-4o", api_base=f"{model.url}/v1")
        return await ReActAgent(tools=[search], llm=llm).run("Find it.")

    act = 'Thought: More.\nAction: search\nAction Input: {"query": "a"}'
    model.plays(lambda r: Turn("Thought: Enough.\nAnswer: Done." if "used up" in r.text else act))
    bounded = roundtrace.agent(agent, budget=roundtrace.Budget(rounds=5), stream_usage=True)
    assert str(clients.run(bounded())) == "Done."
    check(model, captured, ["answer"] * 5)


def test_strands_and_tokens_count_once_beside_its_spans(model, captured, monkeypatch):
    def counted():
        calls = (s for s in captured.spans if s.attributes.get("gen_ai.operation.name") == "chat")
        return sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in calls)

    monkeypatch.setattr(
        get_tracer(), "tracer", trace.get_tracer("x", None, captured.tracer_provider)
    )
    model.plays(calling(query="a"), Turn())
    chat = OpenAIModel(client_args={"base_url": f"{model.url}/v1"}, model_id="gpt-4o")
    agent = strands.Agent(chat, tools=[strands.tool(search)], callback_handler=None)
    assert str(roundtrace.agent(agent)("Find it.")).strip() == "Done."
    assert [span.attributes["roundtrace.round.input_tokens"] for span in captured.rounds] == [
        100
    ] * 2
    assert captured.runs[0].attributes["roundtrace.run.output_tokens"] == 40
    assert counted() == 200


def test_doctor_checks_these_hooks(receiver):
    report = run_python("-m", "roundtrace", "doctor", env=receiver.env).stdout
    hooked = [line.split()[0] for line in report.splitlines() if line.endswith(": hooked")]
    assert {"dspy", "httpx"} <= set(hooked)
