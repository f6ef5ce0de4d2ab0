"""Makes a mock call through each hook, and checks that it was recorded.

Finding the hooked method is not enough: the hooks also read private attributes of the SDKs, and
any release may rename one.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from roundtrace._api.decorators import agent
from roundtrace._api.run import run
from roundtrace._base.records import ToolCall
from roundtrace._telemetry import names
from roundtrace.testing import Captured, capture

from .mock_provider import INPUT_TOKENS

_MESSAGES = [{"role": "user", "content": "Hi"}]
_CHAT = {"model": "doctor", "max_tokens": 1, "messages": _MESSAGES}
_CONVERSE = {"modelId": "doctor", "messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
_AWS = {"region_name": "us-east-1", "aws_access_key_id": "mock", "aws_secret_access_key": "mock"}

_Calls = Callable[[str, Captured], AsyncIterator[Callable[[], Any]]]
"""Given the mock's URL, yields a call for each way through a hook: sync, async and streamed."""


async def _openai(url: str, _: Captured) -> AsyncIterator[Callable[[], Any]]:
    sdk = import_module("openai")
    for kind in sdk.OpenAI, sdk.AsyncOpenAI:
        client = kind(api_key="mock", base_url=url, max_retries=0)
        yield partial(client.chat.completions.create, **_CHAT)
        yield partial(client.chat.completions.stream, **_CHAT)
        await _read(client.close())


async def _anthropic(url: str, captured: Captured) -> AsyncIterator[Callable[[], Any]]:
    sdk = import_module("anthropic")
    own_tracing = {"open_telemetry": {"tracer_provider": captured.tracer_provider}}
    settings = own_tracing if hasattr(sdk.Anthropic, "open_telemetry") else {}
    for kind in sdk.Anthropic, sdk.AsyncAnthropic:
        client = kind(api_key="mock", base_url=url, max_retries=0, **settings)
        yield partial(client.messages.create, **_CHAT)
        yield partial(client.messages.stream, **_CHAT)
        await _read(client.close())


async def _google(url: str, _: Captured) -> AsyncIterator[Callable[[], Any]]:
    sdk = import_module("google.genai")
    client = sdk.Client(vertexai=False, api_key="mock", http_options={"base_url": url})
    for models in client.models, client.aio.models:
        yield partial(models.generate_content, model="doctor", contents="Hi")
        yield partial(models.generate_content_stream, model="doctor", contents="Hi")
    await client.aio.aclose()


async def _botocore(url: str, _: Captured) -> AsyncIterator[Callable[[], Any]]:
    session = import_module("botocore.session").get_session()
    client = session.create_client("bedrock-runtime", endpoint_url=url, **_AWS)
    yield partial(client.converse, **_CONVERSE)
    yield partial(client.converse_stream, **_CONVERSE)


async def _aiobotocore(url: str, _: Captured) -> AsyncIterator[Callable[[], Any]]:
    session = import_module("aiobotocore.session").get_session()
    if not find_spec("aiohttp"):  # From 4.0 on, it can be installed with httpx alone.
        kind = import_module("aiobotocore.httpxsession").HttpxSession
        config = import_module("aiobotocore.config").AioConfig(http_session_cls=kind)
        session.set_default_client_config(config)
    async with session.create_client("bedrock-runtime", endpoint_url=url, **_AWS) as client:
        yield partial(client.converse, **_CONVERSE)
        yield partial(client.converse_stream, **_CONVERSE)


async def _litellm(url: str, _: Captured) -> AsyncIterator[Callable[[], Any]]:
    sdk: Any = import_module("litellm")
    sdk.suppress_debug_info = True
    request = {**_CHAT, "model": "hosted_vllm/doctor", "api_base": url, "api_key": "mock"}
    for complete in sdk.completion, sdk.acompletion:
        yield partial(complete, **request)
        yield partial(complete, **request, stream=True)
    await sdk.close_litellm_async_clients()


async def _httpx(package: str, url: str, _: Captured) -> AsyncIterator[Callable[[], Any]]:
    sdk, request = import_module(package), {"url": f"{url}/chat/completions", "json": _CHAT}
    yield partial(sdk.post, **request)
    async with sdk.AsyncClient() as client:
        yield partial(client.post, **request)


async def _requests(url: str, _: Captured) -> AsyncIterator[Callable[[], Any]]:
    yield partial(import_module("requests").post, f"{url}/chat/completions", json=_CHAT)


async def _aiohttp(url: str, _: Captured) -> AsyncIterator[Callable[[], Any]]:
    async def post() -> None:
        request = import_module("aiohttp").request("POST", f"{url}/chat/completions", json=_CHAT)
        async with request as response:
            await response.read()

    yield post


async def _dspy(url: str, _: Captured) -> AsyncIterator[Callable[[], Any]]:
    model = import_module("dspy").LM("groq/doctor", api_base=url, api_key="mock", cache=False)
    yield partial(model, "Hi")
    yield partial(model.acall, "Hi")


async def _read(reply: Any, *, awaited: bool = False) -> None:
    """Read a reply to its end, whichever way the SDK gives it."""
    if inspect.isawaitable(reply):
        await _read(await reply, awaited=True)
    elif isinstance(reply, dict):
        await _read(reply.get("stream"), awaited=awaited)
    elif hasattr(reply, "__iter__") and not awaited:
        list(reply)
    elif hasattr(reply, "__aiter__"):
        _ = [chunk async for chunk in reply]
    elif hasattr(reply, "__aenter__"):
        async with reply as stream:
            await _read(stream, awaited=True)
    elif hasattr(reply, "__enter__"):
        with reply as stream:
            await _read(stream)


async def _records_each_call(calls: _Calls, url: str) -> bool:
    count = 0
    with capture() as captured:
        async with aclosing(calls(url, captured)) as each:  # type: ignore[type-var]
            async for call in each:
                # The reply is read after the agent has returned it, which takes the most hooks.
                await _read(agent(call, name="doctor")())
                count += 1
    recorded = [
        (span.attributes[names.ROUND_OUTCOME], span.attributes.get(names.INPUT_TOKENS))
        for span in captured.rounds
    ]
    return recorded == [("answer", INPUT_TOKENS)] * count and len(captured.spans) == 2 * count


async def _quiets_the_official_packages(url: str) -> bool:
    kind = import_module("opentelemetry.util.genai.handler").TelemetryHandler
    with capture() as captured, run("doctor") as probing, probing.round(provider="openai"):
        kind(tracer_provider=captured.tracer_provider).inference("openai").stop()
    return len(captured.spans) == 2


async def _sees_pydantic_ais_answer_tool(url: str) -> bool:
    model = import_module("pydantic_ai.models.test").TestModel()
    output = import_module("pydantic_ai").ToolOutput(int, name="answer")
    with capture(), run("doctor") as probing:
        await import_module("pydantic_ai").Agent(model, output_type=output).run("Hi")
    return probing._state.ask(lambda loop, _: "answer" in loop.answer_tools)


async def _sees_langchains_answer_tool(package: str, kind: str, url: str) -> bool:
    model = getattr(import_module(package), kind)(model="doctor", api_key="mock")
    tool = import_module("langchain_core.tools").Tool("answer", None, "Gives the answer.")
    with capture(), run("doctor") as probing:
        model.bind_tools([tool], tool_choice="any")
    return probing._state.ask(lambda loop, _: "answer" in loop.answer_tools)


async def _sees_mcp_calls(url: str) -> bool:
    """The session has no server, so the call fails, which is as good a test as a result."""
    call_tool = import_module("mcp").ClientSession.call_tool
    with capture() as captured, run("doctor") as probing, suppress(AttributeError):
        with probing.round(provider="doctor") as round_:
            round_.finish(tool_calls=[ToolCall("search")])
        await call_tool(object(), "search")
    return [span.failed for span in captured.tools] == [True]


PROBES: dict[str, Callable[[str], Awaitable[bool]]] = {
    "openai": partial(_records_each_call, _openai),
    "anthropic": partial(_records_each_call, _anthropic),
    "google-genai": partial(_records_each_call, _google),
    "botocore": partial(_records_each_call, _botocore),
    "aiobotocore": partial(_records_each_call, _aiobotocore),
    "litellm": partial(_records_each_call, _litellm),
    "httpx": partial(_records_each_call, partial(_httpx, "httpx")),
    "httpx2": partial(_records_each_call, partial(_httpx, "httpx2")),
    "requests": partial(_records_each_call, _requests),
    "aiohttp": partial(_records_each_call, _aiohttp),
    "dspy": partial(_records_each_call, _dspy),
    "opentelemetry-util-genai": _quiets_the_official_packages,
    "pydantic-ai-slim": _sees_pydantic_ais_answer_tool,
    "langchain-anthropic": partial(
        _sees_langchains_answer_tool, "langchain_anthropic", "ChatAnthropic"
    ),
    "langchain-openai": partial(_sees_langchains_answer_tool, "langchain_openai", "ChatOpenAI"),
    "mcp": _sees_mcp_calls,
}
"""By the distribution that is hooked."""


def works(distribution: str, url: str) -> bool:
    async def probe() -> bool:
        return await PROBES[distribution](url)

    return asyncio.run(probe())
