"""An ordinary tool loop for each API, as its users write it. None of it knows of roundtrace."""

import json
from dataclasses import dataclass

from .clients import iterate, settled

TOOL_NAMES = ("search", "fetch", "poll")
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}
PIXELS = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9"


@dataclass
class Outcome:
    id: str | None
    name: str
    value: object
    """Text, or a dict to send as structured content."""
    failed: bool = False


class Loop:
    held_by_server = False
    flags_errors = False

    def __init__(self, client, model, stream=False):
        self.client, self.model, self.stream = client, model, stream
        self.extra = {}
        self.previous = None

    def user(self, text):
        return {"role": "user", "content": text}

    async def run(self, execute, history=None, before_request=None, most=40):
        """Returns the history, which ends in the model's answer."""
        history = history or [self.user("Find it.")]
        for _ in range(most):
            if before_request:
                history = await settled(before_request(history))
            said, calls = await self.ask(history, tools=True)
            history = [] if self.held_by_server else [*history, *said]
            if not calls:
                return history
            outcomes = []
            for call_id, name, arguments in calls:
                try:
                    outcomes.append(Outcome(call_id, name, await settled(execute(name, arguments))))
                except Exception as error:
                    outcomes.append(Outcome(call_id, name, f"Error: {error}", failed=True))
            history += self.results(outcomes)
        raise AssertionError("the loop did not end")


class Chat(Loop):
    async def ask(self, history, tools):
        request = {"model": self.model, "messages": history, **self.extra}
        if tools:
            request["tools"] = [
                {"type": "function", "function": {"name": n, "parameters": SCHEMA}}
                for n in TOOL_NAMES
            ]
        if not self.stream:
            message = (
                (await settled(self.client.chat.completions.create(**request))).choices[0].message
            )
            found = [
                (c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()
            ]
        else:
            request |= {"stream": True, "stream_options": {"include_usage": True}}
            found, text = [], ""
            async for chunk in iterate(
                await settled(self.client.chat.completions.create(**request))
            ):
                for choice in chunk.choices:
                    text += choice.delta.content or ""
                    for piece in choice.delta.tool_calls or ():
                        found += [[piece.id, piece.function.name, ""]] if piece.id else []
                        found[-1][2] += piece.function.arguments
            calls = [
                {"id": i, "type": "function", "function": {"name": n, "arguments": a}}
                for i, n, a in found
            ]
            message = {"role": "assistant", "content": text} | (
                {"tool_calls": calls} if calls else {}
            )
        return [message], [
            (call_id, name, json.loads(arguments)) for call_id, name, arguments in found
        ]

    def results(self, outcomes):
        def content(value):
            return (
                value if isinstance(value, str) else [{"type": "text", "text": json.dumps(value)}]
            )

        return [
            {"role": "tool", "tool_call_id": o.id, "content": content(o.value)} for o in outcomes
        ]


class Responses(Loop):
    async def ask(self, history, tools):
        request = {"model": self.model, "input": history, "stream": self.stream, **self.extra}
        if tools:
            request["tools"] = [
                {"type": "function", "name": n, "parameters": SCHEMA} for n in TOOL_NAMES
            ]
            if self.held_by_server and self.previous:
                request["previous_response_id"] = self.previous
        reply = await settled(self.client.responses.create(**request))
        if self.stream:
            reply = [event async for event in iterate(reply)][-1].response
        self.previous = reply.id if tools else self.previous
        calls = [item for item in reply.output if item.type == "function_call"]
        return reply.output, [(c.call_id, c.name, json.loads(c.arguments)) for c in calls]

    def results(self, outcomes):
        def output(value):
            image = {"type": "input_image", "image_url": f"data:image/png;base64,{PIXELS}"}
            return (
                value
                if isinstance(value, str)
                else [{"type": "input_text", "text": json.dumps(value)}, image]
            )

        return [
            {"type": "function_call_output", "call_id": o.id, "output": output(o.value)}
            for o in outcomes
        ]


class HeldResponses(Responses):
    held_by_server = True


class Messages(Loop):
    flags_errors = True

    async def ask(self, history, tools):
        request = {"model": self.model, "max_tokens": 99, "messages": history, **self.extra}
        if tools and self.held_by_server and self.previous:
            request["extra_body"] = {
                "thread": {"type": "continue", "previous_message_id": self.previous}
            }
        elif tools:
            request["tools"] = [{"name": name, "input_schema": SCHEMA} for name in TOOL_NAMES]
        if not self.stream:
            reply = await settled(self.client.messages.create(**request))
        elif type(self.client).__name__.startswith("Async"):
            async with self.client.messages.stream(**request) as stream:
                reply = await stream.get_final_message()
        else:
            with self.client.messages.stream(**request) as stream:
                reply = stream.get_final_message()
        self.previous = reply.id if tools else self.previous
        calls = [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"]
        return [{"role": "assistant", "content": reply.content}], calls

    def results(self, outcomes):
        def content(value):
            image = {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": PIXELS},
            }
            return (
                value
                if isinstance(value, str)
                else [{"type": "text", "text": json.dumps(value)}, image]
            )

        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": o.id,
                "content": content(o.value),
                "is_error": o.failed,
            }
            for o in outcomes
        ]
        return [{"role": "user", "content": blocks}]


class HeldMessages(Messages):
    held_by_server = True


class Gemini(Loop):
    flags_errors = True

    def user(self, text):
        return {"role": "user", "parts": [{"text": text}]}

    async def ask(self, history, tools):
        from google.genai import types

        offered = {"tools": [{"function_declarations": [{"name": name} for name in TOOL_NAMES]}]}
        request = {
            "model": self.model,
            "contents": history,
            "config": (offered if tools else {}) | self.extra,
        }
        if self.stream:
            chunks = await settled(self.client.models.generate_content_stream(**request))
            parts = [part async for chunk in iterate(chunks) for part in chunk.parts]
        else:
            parts = (await settled(self.client.models.generate_content(**request))).parts
        calls = [
            (None, p.function_call.name, p.function_call.args) for p in parts if p.function_call
        ]
        return [types.Content(role="model", parts=parts)], calls

    def results(self, outcomes):
        from google.genai import types

        parts = [
            types.Part.from_function_response(
                name=o.name, response={"error" if o.failed else "output": o.value}
            )
            for o in outcomes
        ]
        return [types.Content(role="user", parts=parts)]


class Converse(Loop):
    flags_errors = True

    def user(self, text):
        return {"role": "user", "content": [{"text": text}]}

    async def ask(self, history, tools):
        request = {"modelId": self.model, "messages": history, **self.extra}
        if tools:
            specs = [{"toolSpec": {"name": n, "inputSchema": {"json": SCHEMA}}} for n in TOOL_NAMES]
            request.setdefault("toolConfig", {"tools": specs, "toolChoice": {"auto": {}}})
        if self.stream:
            blocks = await self.read(
                (await settled(self.client.converse_stream(**request)))["stream"]
            )
        else:
            blocks = (await settled(self.client.converse(**request)))["output"]["message"][
                "content"
            ]
        uses = [block["toolUse"] for block in blocks if "toolUse" in block]
        return [{"role": "assistant", "content": blocks}], [
            (u["toolUseId"], u["name"], u["input"]) for u in uses
        ]

    async def read(self, stream):
        blocks, start, text, reasoning = [], None, "", {}
        async for event in iterate(stream):
            delta = event.get("contentBlockDelta", {}).get("delta", {})
            text += delta.get("text") or delta.get("toolUse", {}).get("input", "")
            reasoning |= delta.get("reasoningContent", {})
            start = event.get("contentBlockStart", {}).get("start", start)
            if "contentBlockStop" in event:
                if start:
                    blocks.append({"toolUse": {**start["toolUse"], "input": json.loads(text)}})
                else:
                    blocks.append(
                        {"reasoningContent": {"reasoningText": reasoning}}
                        if reasoning
                        else {"text": text}
                    )
                start, text, reasoning = None, "", {}
        return blocks

    def results(self, outcomes):
        blocks = [
            {
                "toolResult": {
                    "toolUseId": o.id,
                    "content": [{"text" if isinstance(o.value, str) else "json": o.value}],
                    "status": "error" if o.failed else "success",
                }
            }
            for o in outcomes
        ]
        return [{"role": "user", "content": blocks}]


# name: (loop, client, model)
LOOPS = {
    "chat": (Chat, "openai", "gpt-4o"),
    "chat-mistral": (Chat, "openai", "mistral-large-latest"),
    "responses": (Responses, "openai", "gpt-4o"),
    "responses-held": (HeldResponses, "openai", "gpt-4o"),
    "messages": (Messages, "anthropic", "claude-sonnet-4-5"),
    "messages-held": (HeldMessages, "anthropic", "claude-sonnet-5-5"),
    "gemini": (Gemini, "google", "gemini-2.5-flash"),
    "converse": (Converse, "bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
    "converse-llama": (Converse, "bedrock", "us.meta.llama3-3-70b-instruct-v1:0"),
}
SIGNING_LOOPS = {
    "messages-signed": (Messages, "anthropic", "claude-sonnet-5-5"),
    "converse-signed": (Converse, "bedrock", "us.anthropic.claude-sonnet-5-5-v1:0"),
}
ONE_PER_API = ["chat", "responses", "messages", "gemini", "converse"]


def make_loop(clients, name, *, stream=False, is_async=False):
    loop, client, model = (LOOPS | SIGNING_LOOPS)[name]
    return loop(clients.get(client, is_async), model, stream)
