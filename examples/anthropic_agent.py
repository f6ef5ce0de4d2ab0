"""Anthropic's tool runner, with the guards on. Needs ANTHROPIC_API_KEY."""

from anthropic import Anthropic, beta_tool

import roundtrace

client = Anthropic()


@beta_tool
@roundtrace.tool
def weather(city: str) -> str:
    """Look up today's weather in a city."""
    return f"Sunny in {city}."


# The history ends with the run, so the guards may add text to a model that signs its thinking.
@roundtrace.agent(max_tool_rounds=5, repeats=roundtrace.RepeatGuard(), single_turn=True)
def forecast(question: str) -> str:
    reply = client.beta.messages.tool_runner(
        model="claude-sonnet-5-5",
        max_tokens=2000,
        tools=[weather],
        messages=[{"role": "user", "content": question}],
    ).until_done()
    return "".join(block.text for block in reply.content if block.type == "text")


if __name__ == "__main__":
    roundtrace.setup()
    print(forecast("Do I need an umbrella in Lisbon?"))
