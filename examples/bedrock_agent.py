"""A tool loop on Bedrock Converse. Needs AWS credentials and a region."""

import boto3

import roundtrace

client = boto3.client("bedrock-runtime")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]}


@roundtrace.tool
def weather(city: str) -> str:
    return f"Sunny in {city}."


@roundtrace.agent(max_tool_rounds=5, repeats=roundtrace.RepeatGuard())
def forecast(question: str) -> str:
    messages = [{"role": "user", "content": [{"text": question}]}]
    while True:
        reply = client.converse(
            modelId="us.amazon.nova-pro-v1:0", messages=messages, toolConfig=TOOLS
        )
        message = reply["output"]["message"]
        uses = [block["toolUse"] for block in message["content"] if "toolUse" in block]
        if not uses:
            return message["content"][-1]["text"]
        results = [
            {
                "toolResult": {
                    "toolUseId": use["toolUseId"],
                    "content": [{"text": weather(**use["input"])}],
                }
            }
            for use in uses
        ]
        messages += [message, {"role": "user", "content": results}]


if __name__ == "__main__":
    roundtrace.setup()
    print(forecast("Do I need an umbrella in Lisbon?"))
