"""Recorded provider traffic, replayed through the real SDKs."""

import base64
import json
import re
from contextlib import suppress
from urllib.parse import unquote

import anthropic
import openai
import pytest
from support.clients import httpx_of
from support.model import Raw
from support.shared import RECORDINGS, SCHEMAS, validate_content

import roundtrace

pytestmark = pytest.mark.skipif(not RECORDINGS.is_dir(), reason="../shared/recordings is absent")
FILES = sorted(RECORDINGS.glob("*/*.json"))


def recorded(exchange):
    content = (
        exchange["body"].encode()
        if "body" in exchange
        else base64.b64decode(exchange["body_base64"])
    )
    return Raw(exchange["status"], exchange["content_type"], content)


def replay_stainless(api, exchange, raw):
    reply = recorded(exchange)
    httpx = httpx_of(anthropic if api == "anthropic-messages" else openai)
    headers = {"content-type": reply.content_type}
    transport = httpx.MockTransport(
        lambda _: httpx.Response(reply.status, headers=headers, content=iter([reply.content]))
    )
    settings = {
        "api_key": "fake",
        "max_retries": 0,
        "http_client": httpx.Client(transport=transport),
    }
    settings["base_url"] = re.split(r"/chat/completions|/responses|/v1/messages", exchange["url"])[
        0
    ]
    request = exchange["request"]
    given = {
        "model": request.get("model", "deployed"),
        "stream": bool(request.get("stream")),
        "extra_body": request,
    }
    if api == "anthropic-messages":
        client = anthropic.Anthropic(**settings)
        resource = client.beta.messages if "beta=true" in exchange["url"] else client.messages
        given |= {"messages": [], "max_tokens": 1}
    elif api == "openai-chat":
        resource, given["messages"] = openai.OpenAI(**settings).chat.completions, []
    else:
        resource = openai.OpenAI(**settings).responses
    with suppress(openai.APIError, anthropic.APIError):
        if raw:
            with resource.with_streaming_response.create(**given) as response:
                list(response.iter_bytes(chunk_size=37))
        elif given["stream"]:
            list(resource.create(**given))
        else:
            resource.create(**given)


def replay_google(exchange, clients):
    from google.genai.errors import APIError

    models = clients.get("vertex" if "aiplatform" in exchange["url"] else "google").models
    name, method = re.search(r"models/([^:]+):(\w+)", exchange["url"]).groups()
    with suppress(APIError):
        if method.startswith("stream"):
            list(
                models.generate_content_stream(model=name, contents=exchange["request"]["contents"])
            )
        else:
            models.generate_content(model=name, contents=exchange["request"]["contents"])


def replay_bedrock(exchange, clients):
    from botocore.exceptions import ClientError

    name, method = re.search(r"/model/(.+)/([\w-]+)$", exchange["url"]).groups()
    call = getattr(clients.get("bedrock"), method.replace("-", "_"))
    with suppress(ClientError):
        list(call(modelId=unquote(name), **exchange["request"]).get("stream", ()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_each_exchange_gives_its_expected_values(path, model, clients):
    recording = json.loads(path.read_text())
    api, model.strict = recording["api"], False
    stainless = api.startswith(("openai", "anthropic"))
    for raw, content in [(False, False), (False, True)] + [(True, True)] * stainless:
        with (
            roundtrace.testing.capture() as captured,
            roundtrace.run("replay", capture_content=content) as run,
        ):
            for exchange in recording["exchanges"]:
                model.plays(recorded(exchange))
                if stainless:
                    replay_stainless(api, exchange, raw)
                else:
                    (replay_google if api == "google-generate" else replay_bedrock)(
                        exchange, clients
                    )
                span, usage = captured.rounds[-1], run.last_round_usage
                assert exchange["expect"] == {
                    "input_tokens": span.attributes.get("gen_ai.usage.input_tokens"),
                    "output_tokens": span.attributes.get("gen_ai.usage.output_tokens"),
                    "cache_read_tokens": usage.cache_read_tokens,
                    "cache_write_tokens": usage.cache_write_tokens,
                    "reasoning_tokens": usage.reasoning_tokens,
                    "tool_calls": span.attributes.get("roundtrace.round.tool_calls", []),
                    "refusal": span.attributes["roundtrace.round.outcome"] == "refusal",
                    "response_model": span.attributes.get("gen_ai.response.model"),
                }
                failed = exchange["status"] != 200 or "event: error" in exchange.get("body", "")
                assert span.failed == failed
                assert span.attributes["roundtrace.round.outcome"] != "cancelled"
                if SCHEMAS.is_dir():
                    validate_content(span)
        assert len(captured.rounds) == len(recording["exchanges"])
        asked = [
            name for exchange in recording["exchanges"] for name in exchange["expect"]["tool_calls"]
        ]
        assert sorted(tool.attributes["gen_ai.tool.name"] for tool in captured.tools) == sorted(
            asked
        )
