"""Every way to make one call, and a caller that uses any of them."""

import json
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from .clients import settled

USER = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "gpt-4o", "messages": USER}
CHAT_STREAM = {**CHAT, "stream_options": {"include_usage": True}}
RESPONSES = {"model": "gpt-4o", "input": "Hello"}
MESSAGES = {"model": "claude-sonnet-4-5", "max_tokens": 99, "messages": USER}
GEMINI = {"model": "gemini-2.5-flash", "contents": "Hello"}
CONVERSE = {
    "modelId": "amazon.nova-pro-v1:0",
    "messages": [{"role": "user", "content": [{"text": "Hello"}]}],
}
INVOKE = {
    "modelId": "anthropic.claude-sonnet-4-5-20250929-v1:0",
    "body": json.dumps({"anthropic_version": "v", "max_tokens": 9, "messages": USER}),
}


@dataclass
class Style:
    client: str
    call: Callable
    streams: bool = False
    manager: bool = False
    open: Callable = lambda result: result
    """From what the call returned to the reply or the stream."""
    sends_on_read: bool = False


def stainless_styles(name, client, resource, request, stream_request, *, every=True):
    def parse(raw):
        assert raw.headers["x-request-id"] == "request_1"
        return raw.parse()

    def calling(path, given):
        def call(made):
            target = resource(made)
            for step in path.split("."):
                target = getattr(target, step)
            return target(**given)

        return call

    streamed = {**stream_request, "stream": True}
    styles = {
        "create": Style(client, calling("create", request)),
        "stream": Style(client, calling("create", streamed), streams=True),
        "streaming-stream": Style(
            client, calling("with_streaming_response.create", streamed), True, True, parse
        ),
    }
    if every:
        styles |= {
            "parse": Style(client, calling("parse", request)),
            "helper": Style(client, calling("stream", stream_request), streams=True, manager=True),
            "raw": Style(client, calling("with_raw_response.create", request), open=parse),
            "raw-stream": Style(
                client, calling("with_raw_response.create", streamed), True, open=parse
            ),
            "streaming": Style(
                client, calling("with_streaming_response.create", request), False, True, parse
            ),
            "streaming-lines": Style(
                client,
                calling("with_streaming_response.create", streamed),
                True,
                True,
                lambda r: r.iter_lines(),
            ),
        }
    return {f"{name}-{key}": style for key, style in styles.items()}


STYLES = {
    **stainless_styles("chat", "openai", lambda c: c.chat.completions, CHAT, CHAT_STREAM),
    **stainless_styles(
        "azure", "azure", lambda c: c.chat.completions, CHAT, CHAT_STREAM, every=False
    ),
    **stainless_styles("responses", "openai", lambda c: c.responses, RESPONSES, RESPONSES),
    **stainless_styles("messages", "anthropic", lambda c: c.messages, MESSAGES, MESSAGES),
    **stainless_styles("beta", "anthropic", lambda c: c.beta.messages, MESSAGES, MESSAGES),
    **stainless_styles(
        "claude-bedrock", "anthropic_bedrock", lambda c: c.messages, MESSAGES, MESSAGES, every=False
    ),
    **stainless_styles(
        "claude-vertex", "anthropic_vertex", lambda c: c.messages, MESSAGES, MESSAGES, every=False
    ),
    "converse": Style("bedrock", lambda c: c.converse(**CONVERSE), open=lambda r: r["output"]),
    "converse-stream": Style(
        "bedrock", lambda c: c.converse_stream(**CONVERSE), True, open=lambda r: r["stream"]
    ),
    "invoke": Style("bedrock", lambda c: c.invoke_model(**INVOKE), open=lambda r: r["body"].read()),
    "invoke-stream": Style(
        "bedrock",
        lambda c: c.invoke_model_with_response_stream(**INVOKE),
        True,
        open=lambda r: r["body"],
    ),
}
for name, client in ("gemini", "google"), ("gemini-vertex", "vertex"):
    STYLES[name] = Style(client, lambda c: c.models.generate_content(**GEMINI))
    STYLES[f"{name}-stream"] = Style(
        client, lambda c: c.models.generate_content_stream(**GEMINI), True, sends_on_read=True
    )
STYLES["gemini-chat"] = Style(
    "google", lambda c: c.chats.create(model=GEMINI["model"]).send_message("Hello")
)


def comparable(value):
    if hasattr(value, "model_dump"):
        return type(value), value.model_dump(exclude={"sdk_http_response"}, warnings=False)
    return value


async def use(style, client, ending, is_async, seen, cancel):
    async with AsyncExitStack() as exits:
        result = await settled(style.call(client))
        if style.manager:
            result = (
                await exits.enter_async_context(result) if is_async else exits.enter_context(result)
            )
        seen.append(type(result))
        if ending == "never read":
            return
        reply = await settled(style.open(result))
        seen.append(type(reply))
        if not style.streams:
            seen.append(comparable(reply))
            return
        items = aiter(reply) if is_async else iter(reply)
        seen.append(comparable(await anext(items) if is_async else next(items)))
        if ending == "close":
            await settled((getattr(reply, "close", None) or reply.aclose)())
        elif ending == "break" and is_async:
            async for _ in items:
                break
        elif ending == "break":
            for _ in items:
                break
        elif ending != "drop":
            timer = threading.Timer(0.05, cancel)
            if ending == "cancel":
                timer.start()
            rest = [item async for item in items] if is_async else list(items)
            seen += map(comparable, rest)
