"""The OpenAI Agents SDK. Needs OPENAI_API_KEY."""

from agents import Agent, Runner, function_tool

import roundtrace


@function_tool
@roundtrace.tool
def weather(city: str) -> str:
    """Look up today's weather in a city."""
    return f"Sunny in {city}."


agent = Agent("forecaster", model="gpt-5-mini", tools=[weather])


@roundtrace.agent(max_tool_rounds=5, repeats=roundtrace.RepeatGuard())
def forecast(question: str) -> str:
    return Runner.run_sync(agent, question).final_output


if __name__ == "__main__":
    roundtrace.setup()
    print(forecast("Do I need an umbrella in Lisbon?"))
