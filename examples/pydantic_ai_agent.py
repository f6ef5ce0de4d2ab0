"""Pydantic AI. Needs OPENAI_API_KEY."""

from pydantic_ai import Agent

import roundtrace

agent = Agent("openai:gpt-5-mini")


@agent.tool_plain
@roundtrace.tool
def weather(city: str) -> str:
    """Look up today's weather in a city."""
    return f"Sunny in {city}."


@roundtrace.agent(max_tool_rounds=5, repeats=roundtrace.RepeatGuard())
def forecast(question: str) -> str:
    return agent.run_sync(question).output


if __name__ == "__main__":
    roundtrace.setup()
    print(forecast("Do I need an umbrella in Lisbon?"))
