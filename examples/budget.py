"""A supervisor and its researcher, under one budget. Needs OPENAI_API_KEY."""

import json

from openai import OpenAI

import roundtrace

client = OpenAI()


def loop(question: str, tool) -> str:
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": tool.__name__, "parameters": schema}}]
    messages = [{"role": "user", "content": question}]
    while True:
        reply = client.chat.completions.create(model="gpt-5-mini", messages=messages, tools=tools)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = tool(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def search(query: str) -> str:
    return f"One more article about {query}."


@roundtrace.agent
def researcher(query: str) -> str:
    return loop(query, search)


if __name__ == "__main__":
    roundtrace.setup()
    budget = roundtrace.Budget(cost=0.05, rounds=12)
    with roundtrace.run("supervisor", budget=budget, labels={"tenant": "acme"}) as run:
        print(loop("Find every article about ferries.", researcher))
    print(f"${run.total_cost:.4f}, in trace {run.trace_id}")
