"""A real, small model that loops: SmolLM2-1.7B-Instruct behind llama.cpp. `make test-live`."""

import json
import os
import re
import socket
import subprocess
import time

import anthropic
import httpx2
import openai
import pytest
from support.shared import SHARED

import roundtrace

QUESTION = {"role": "user", "content": "Where is my order 4017? Use get_order."}
FAILURE = "Error: timed out. Call get_order again."
SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
TOOL = {"name": "get_order", "description": "Looks up an order."}
ASK = {"model": "smollm2-1.7b"}
MOST_ROUNDS = 12


def is_up(url):
    try:
        return httpx2.get(f"{url}/health").is_success
    except httpx2.TransportError:
        return False


@pytest.fixture(scope="module")
def url():
    if running := os.environ.get("LIVE_MODEL_URL"):
        yield running
        return
    if not (script := SHARED / "live-model" / "serve.sh").exists():
        pytest.skip("../shared/live-model is absent")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([script, str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            while not is_up(f"http://127.0.0.1:{port}"):
                assert server.poll() is None, "the model's server has ended"
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def chat(url, history):
    """One round. Gives the model's text, and whether it called the tool."""
    tools = [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}]
    create = openai.OpenAI(api_key="fake", base_url=f"{url}/v1").chat.completions.create
    reply = create(**ASK, messages=history, tools=tools, temperature=0, max_tokens=120)
    message = reply.choices[0].message
    history.append(message.to_dict())
    for call in message.tool_calls or ():
        history.append({"role": "tool", "tool_call_id": call.id, "content": FAILURE})
    return message.content, bool(message.tool_calls)


def responses(url, history):
    tools = [{"type": "function", **TOOL, "parameters": SCHEMA}]
    create = openai.OpenAI(api_key="fake", base_url=f"{url}/v1").responses.create
    reply = create(**ASK, input=history, tools=tools, temperature=0, max_output_tokens=120)
    calls = [item for item in reply.output if item.type == "function_call"]
    history += [item.to_dict() for item in reply.output]
    history += [
        {"type": "function_call_output", "call_id": call.call_id, "output": FAILURE}
        for call in calls
    ]
    return reply.output_text, bool(calls)


def messages(url, history):
    create = anthropic.Anthropic(api_key="fake", base_url=url).messages.create
    tools = [{**TOOL, "input_schema": SCHEMA}]
    reply = create(
        **ASK, messages=history, tools=tools, max_tokens=120, extra_body={"temperature": 0}
    )
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": FAILURE} for c in calls]
    history += [
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": results},
    ]
    return "".join(block.text for block in reply.content if block.type == "text"), bool(calls)


def answer_of(one_round, url):
    history = [QUESTION]
    for _ in range(MOST_ROUNDS):
        text, called = one_round(url, history)
        if not called:
            return text
    return None


def test_without_guards_the_model_never_answers(url):
    assert answer_of(chat, url) is None


@pytest.mark.parametrize("one_round", [chat, responses, messages])
@pytest.mark.parametrize(
    "guards",
    [{"max_tool_rounds": 3}, {"repeats": roundtrace.RepeatGuard()}],
    ids=["limit", "repeats"],
)
def test_a_guarded_run_ends_in_words(guards, one_round, url, captured):
    with roundtrace.run("support", **guards):
        answer = answer_of(one_round, url)
    (run,) = captured.runs
    print(run.attributes["roundtrace.run.outcome"], len(captured.rounds), json.dumps(answer))
    assert len(captured.rounds) > 3
    assert len(re.findall(r"[A-Za-z]{2,}", answer)) >= 4
    assert not re.search(r'<tool_call|"arguments"', answer)
