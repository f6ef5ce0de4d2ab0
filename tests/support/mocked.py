"""The real SDKs on a mock transport, for tests in which a vendor's host name matters."""

import json

import anthropic
import openai

import roundtrace

from . import wire
from .clients import httpx_of

ASK = [{"role": "user", "content": "Hi"}]
OPENAI = "https://api.openai.com/v1"


def client_for(reply, url=OPENAI, sdk=openai, sent=None):
    """`reply` is a body, a list of a stream's chunks, a (status, body) pair, or makes one."""
    httpx = httpx_of(sdk)

    def answer(request):
        body = json.loads(request.content)
        (sent if sent is not None else []).append(body)
        given = reply(body) if callable(reply) else reply
        if isinstance(given, list):
            kind, frames = wire.encode_stream("chat" if sdk is openai else "messages", given)
            return httpx.Response(200, content=iter(frames), headers={"content-type": kind})
        status, given = given if isinstance(given, tuple) else (200, given)
        return httpx.Response(status, json=given)

    kind = openai.OpenAI if sdk is openai else anthropic.Anthropic
    transport = httpx.Client(transport=httpx.MockTransport(answer))
    return kind(api_key="fake", base_url=url, max_retries=0, http_client=transport)


def usage(prompt=1000, completion=100, **more):
    return {"prompt_tokens": prompt, "completion_tokens": completion, **more}


def completion(model="m1", finish="stop", content="Hello.", used=None, **choice):
    choices = [{"finish_reason": finish, "message": {"content": content}, **choice}]
    return {"id": "r", "model": model, "choices": choices, "usage": used or usage()}


def chunk(delta, finish=None, **choice):
    return {"id": "r", "choices": [{"index": 0, "delta": delta, "finish_reason": finish, **choice}]}


def chat_run(reply, url=OPENAI, model=None, **options):
    """The run of one Chat call that gets this reply."""
    is_stream = isinstance(reply, list)
    model = model or (reply.get("model") if isinstance(reply, dict) else "m1")
    with roundtrace.run("one call", **options) as run:
        create = client_for(reply, url).chat.completions.create
        list(create(model=model, messages=ASK, stream=is_stream))
    return run
