"""Gemini's automatic function calling. Needs GEMINI_API_KEY."""

from google import genai

import roundtrace

client = genai.Client()


@roundtrace.tool
def weather(city: str) -> str:
    """Look up today's weather in a city."""
    return f"Sunny in {city}."


@roundtrace.agent(max_tool_rounds=5, repeats=roundtrace.RepeatGuard())
def forecast(question: str) -> str:
    chat = client.chats.create(model="gemini-2.5-flash", config={"tools": [weather]})
    return chat.send_message(question).text


if __name__ == "__main__":
    roundtrace.setup()
    print(forecast("Do I need an umbrella in Lisbon?"))
