"""A tool loop on OpenAI. Needs OPENAI_API_KEY."""

import json

from openai import OpenAI

import roundtrace

client = OpenAI()
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
]


def weather(city: str) -> str:
    return f"Sunny in {city}."


@roundtrace.agent
def forecast(question: str) -> str:
    messages = [{"role": "user", "content": question}]
    while True:
        reply = client.chat.completions.create(model="gpt-5-mini", messages=messages, tools=TOOLS)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    roundtrace.setup()  # prints the run; with OTEL_EXPORTER_OTLP_ENDPOINT set, exports it
    print(forecast("Do I need an umbrella in Lisbon?"))
