"""Real SDK clients for the scripted model, made once and before any decorator has run."""

import asyncio
import inspect
import sys
from contextlib import AsyncExitStack

import anthropic
import openai

AWS_KEYS = {
    "aws_access_key_id": "fake",
    "aws_secret_access_key": "fake",
    "region_name": "us-east-1",
}


async def settled(value):
    """Lets one test body drive both a sync and an async client."""
    return await value if inspect.isawaitable(value) else value


async def iterate(stream):
    if hasattr(stream.__class__, "__aiter__"):  # a proxy offers both, but reports the real class
        async for item in stream:
            yield item
    else:
        for item in stream:
            yield item


def httpx_of(sdk):
    """The HTTP library that this version of an SDK is built on: httpx2, or httpx before it."""
    packages = (base.__module__.partition(".")[0] for base in sdk.DefaultHttpxClient.__mro__)
    return sys.modules[next(name for name in packages if name.startswith("httpx"))]


class Clients:
    def __init__(self, url):
        self.url = url
        self.runner = asyncio.Runner()
        self._exits = AsyncExitStack()
        self._made = {}

    def run(self, coroutine):
        """On the one event loop that the async clients' connections belong to."""
        return self.runner.get_loop().run_until_complete(coroutine)

    def close(self):
        self.run(self._exits.aclose())
        self.runner.close()

    def get(self, name, is_async=False):
        if (name, is_async) not in self._made:
            self._made[name, is_async] = getattr(self, f"_{name}")(is_async)
        return self._made[name, is_async]

    def _stainless(self, sdk, kind, is_async, **settings):
        return getattr(sdk, f"Async{kind}" if is_async else kind)(max_retries=0, **settings)

    def _openai(self, is_async):
        return self._stainless(
            openai, "OpenAI", is_async, api_key="fake", base_url=f"{self.url}/v1"
        )

    def _azure(self, is_async):
        settings = {"api_key": "fake", "azure_endpoint": self.url, "api_version": "2025-01-01"}
        return self._stainless(openai, "AzureOpenAI", is_async, **settings)

    def _anthropic(self, is_async):
        return self._stainless(anthropic, "Anthropic", is_async, api_key="fake", base_url=self.url)

    def _anthropic_bedrock(self, is_async):
        keys = {"aws_access_key": "fake", "aws_secret_key": "fake", "aws_region": "us-east-1"}
        return self._stainless(anthropic, "AnthropicBedrock", is_async, base_url=self.url, **keys)

    def _anthropic_vertex(self, is_async):
        keys = {"access_token": "fake", "project_id": "project", "region": "us-east5"}
        return self._stainless(anthropic, "AnthropicVertex", is_async, base_url=self.url, **keys)

    def _google(self, is_async, **settings):
        from google import genai

        client = genai.Client(
            http_options={"base_url": self.url}, **(settings or {"api_key": "fake"})
        )
        self._exits.callback(client.close)
        self._exits.push_async_callback(client.aio.aclose)
        return client.aio if is_async else client

    def _vertex(self, is_async):
        from google.oauth2.credentials import Credentials

        place = {"project": "project", "location": "us-central1"}
        return self._google(is_async, vertexai=True, credentials=Credentials("fake"), **place)

    def _bedrock(self, is_async):
        import aiobotocore.config
        import aiobotocore.session
        import boto3
        import botocore.config

        config = aiobotocore.config.AioConfig if is_async else botocore.config.Config
        once = config(retries={"total_max_attempts": 1}, max_pool_connections=100)
        settings = {"endpoint_url": self.url, "config": once, **AWS_KEYS}
        if not is_async:
            return boto3.client("bedrock-runtime", **settings)
        opening = aiobotocore.session.get_session().create_client("bedrock-runtime", **settings)
        return self.run(self._exits.enter_async_context(opening))
