"""The demo's agent: an ordinary tool loop, and the scripts that steer it."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

import roundtrace

from .scripted import Script, Turn, scripted_client


@roundtrace.tool
async def search(query: str) -> str:
    await asyncio.sleep(0.02)
    return f"Three articles mention {query}."


@roundtrace.tool
async def fetch_order(order_id: str) -> str:
    await asyncio.sleep(0.01)
    if not order_id.isdigit():
        raise LookupError(f"there is no order {order_id}")
    return "Packed, and waiting for the carrier."


@roundtrace.tool
@roundtrace.agent(name="researcher")
async def research(topic: str) -> str:
    return await tool_loop(endless) or ""


_TOOLS: dict[str, Callable[..., Awaitable[str]]] = {
    "search": search,
    "fetch_order": fetch_order,
    "research": research,
}
_OFFERED: Any = [{"type": "function", "function": {"name": name}} for name in _TOOLS]


async def tool_loop(script: Script, model: str = "gpt-4o", *, stream: bool = False) -> str | None:
    client = scripted_client(script)
    messages: list[Any] = [{"role": "user", "content": "Where is my order?"}]
    while True:
        request: Any = {"model": model, "messages": messages, "tools": _OFFERED}
        if stream:
            (message,) = [
                c.choices[0].delta
                async for c in await client.chat.completions.create(**request, stream=True)
            ]
        else:
            message = (await client.chat.completions.create(**request)).choices[0].message
        if not message.tool_calls:
            return message.content or message.refusal  # type: ignore[no-any-return]
        messages.append(message.to_dict())
        for call in message.tool_calls:
            try:
                result = await _TOOLS[call.function.name](**json.loads(call.function.arguments))
            except (LookupError, roundtrace.ToolRefused) as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def _rounds_so_far(request: dict[str, Any]) -> int:
    return sum(message["role"] == "assistant" for message in request["messages"])


def _must_answer(request: dict[str, Any]) -> bool:
    return request.get("tool_choice") == "none" or "tools" not in request


def healthy(request: dict[str, Any]) -> Turn:
    if _rounds_so_far(request):
        return Turn("Your order ships tomorrow.")
    return Turn(
        calls=(("search", {"query": "shipping times"}), ("fetch_order", {"order_id": "4017"}))
    )


def looping(request: dict[str, Any]) -> Turn:
    refused = any("Not run" in (message["content"] or "") for message in request["messages"])
    if refused or _must_answer(request):
        return Turn("I cannot find that order. Could you check the number?")
    return Turn(calls=(("fetch_order", {"order_id": "A-17"}),))


def endless(request: dict[str, Any]) -> Turn:
    if _must_answer(request):
        return Turn("Here is what I found so far.")
    return Turn(calls=(("search", {"query": f"carriers, page {_rounds_so_far(request) + 1}"}),))


def delegating(request: dict[str, Any]) -> Turn:
    if _must_answer(request):
        return Turn("My researcher ran out of budget, but the carrier seems to be late.")
    return Turn(calls=(("research", {"topic": "carriers"}),))


def circling(request: dict[str, Any]) -> Turn:
    if _must_answer(request):
        return Turn("I found three articles, but none says where your order is.")
    return Turn(calls=(("search", {"query": "my order"}),))


def refusing(request: dict[str, Any]) -> Turn:
    return Turn(refusal="I can't help with that.")


def declining(request: dict[str, Any]) -> Turn:
    return Turn("I'm sorry, but I can't help with that.")


def overloaded(request: dict[str, Any]) -> Turn:
    return Turn(status=503)


async def cancelled_loop(model: str = "gpt-4o") -> None:
    """The caller gives up while the second round is in flight."""
    async with asyncio.timeout(None) as deadline:

        def stalling(request: dict[str, Any]) -> Turn:
            if not _rounds_so_far(request):
                return healthy(request)
            deadline.reschedule(asyncio.get_running_loop().time() + 0.1)
            return Turn("Too late.", seconds=60)

        await roundtrace.agent(tool_loop, name="cancelled")(stalling, model)
