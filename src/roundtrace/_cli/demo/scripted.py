"""A scripted model behind the real OpenAI SDK. Only the HTTP transport is replaced."""

import asyncio
import importlib
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import openai

# The transport must come from the HTTP library that this version of the SDK is built on.
httpx: Any = importlib.import_module(
    "httpx" if openai.__version__.startswith(("1.", "2.")) else "httpx2"
)


@dataclass(frozen=True)
class Turn:
    """What the model does with one request."""

    text: str | None = None
    calls: tuple[tuple[str, dict[str, Any]], ...] = ()
    refusal: str | None = None
    status: int = 200
    seconds: float = 0.05


Script = Callable[[dict[str, Any]], Turn]


def _usage(request: dict[str, Any], message: dict[str, Any]) -> dict[str, Any]:
    # About four characters a token, on top of a long system prompt that later rounds find cached.
    prompt = 1200 + len(json.dumps(request["messages"])) // 4
    cached = 1024 if len(request["messages"]) > 1 else 0
    completion = len(json.dumps(message)) // 4
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


async def _events(chunks: list[dict[str, Any]]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield f"data: {json.dumps(chunk)}\n\n".encode()
    yield b"data: [DONE]\n\n"


def _response(request: dict[str, Any], turn: Turn) -> Any:
    if turn.status != 200:
        return httpx.Response(turn.status, json={"error": {"message": "scripted failure"}})
    calls = [
        {
            "index": index,
            "id": f"call_{uuid4().hex[:12]}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for index, (name, arguments) in enumerate(turn.calls)
    ]
    message = {
        "role": "assistant",
        "content": turn.text,
        "refusal": turn.refusal,
        "tool_calls": calls or None,
    }
    head = {"id": f"chatcmpl-{uuid4().hex[:12]}", "created": 0, "model": request["model"]}
    choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    usage = _usage(request, message)
    if not request.get("stream"):
        choices = [{**choice, "message": message}]
        return httpx.Response(
            200, json={**head, "object": "chat.completion", "choices": choices, "usage": usage}
        )
    head["object"] = "chat.completion.chunk"
    chunks = [{**head, "choices": [{**choice, "delta": message}]}]
    if request.get("stream_options", {}).get("include_usage"):
        chunks.append({**head, "choices": [], "usage": usage})
    return httpx.Response(
        200, content=_events(chunks), headers={"content-type": "text/event-stream"}
    )


def scripted_client(script: Script) -> openai.AsyncOpenAI:
    async def answer(request: Any) -> Any:
        body = json.loads(request.content)
        turn = script(body)
        await asyncio.sleep(turn.seconds)
        return _response(body, turn)

    return openai.AsyncOpenAI(
        api_key="scripted",
        base_url="https://scripted.invalid/v1",
        max_retries=0,
        http_client=httpx.AsyncClient(transport=httpx.MockTransport(answer)),
    )
