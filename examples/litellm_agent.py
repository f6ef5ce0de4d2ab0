"""A tool loop on LiteLLM. Needs ANTHROPIC_API_KEY."""

import json

from litellm import completion

import roundtrace

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@roundtrace.tool
def weather(city: str) -> str:
    return f"Sunny in {city}."


@roundtrace.agent(max_tool_rounds=5, repeats=roundtrace.RepeatGuard())
def forecast(question: str) -> str:
    messages = [{"role": "user", "content": question}]
    while True:
        message = completion("anthropic/claude-haiku-4-5", messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    roundtrace.setup()
    print(forecast("Do I need an umbrella in Lisbon?"))
