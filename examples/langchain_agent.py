"""LangChain's agent, which runs on LangGraph. Needs OPENAI_API_KEY."""

from langchain.agents import create_agent
from langchain.tools import tool

import roundtrace


@tool
@roundtrace.tool
def weather(city: str) -> str:
    """Look up today's weather in a city."""
    return f"Sunny in {city}."


agent = create_agent("openai:gpt-5-mini", [weather])


@roundtrace.agent(max_tool_rounds=5, repeats=roundtrace.RepeatGuard())
def forecast(question: str) -> str:
    return agent.invoke({"messages": [{"role": "user", "content": question}]})["messages"][-1].text


if __name__ == "__main__":
    roundtrace.setup()
    print(forecast("Do I need an umbrella in Lisbon?"))
