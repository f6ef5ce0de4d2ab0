"""The workloads, and real SDK clients whose transport replays them."""

import io
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import loops, wire
from support.clients import AWS_KEYS, httpx_of

MODELS = {
    "chat": "gpt-4o",
    "responses": "gpt-4o",
    "messages": "claude-haiku-4-5",
    "gemini": "gemini-2.5-flash",
    "converse": "us.amazon.nova-pro-v1:0",
}
USAGE_DETAILS = {
    "chat": {
        "prompt_tokens_details": {"cached_tokens": 64, "audio_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 8, "audio_tokens": 0},
    },
    "messages": {
        "cache_read_input_tokens": 900,
        "cache_creation_input_tokens": 90,
        "cache_creation": {"ephemeral_5m_input_tokens": 90, "ephemeral_1h_input_tokens": 0},
        "service_tier": "standard",
    },
}
PARAMETERS = {
    "chat": {"temperature": 0.2, "max_completion_tokens": 500, "seed": 1},
    "messages": {"system": "Be brief.", "stop_sequences": ["END"]},
}


@dataclass
class Workload:
    api: str = "chat"
    rounds: int = 10
    chunks: int = 0
    calls: int = 1
    argument_chunks: int = 0
    result_bytes: int = 40
    content: bool = False
    is_async: bool = False
    style: str = "create"
    """`raw` uses with_raw_response; `post` skips the SDK's own slow pass over the history.

    `httpx` posts the request with no SDK at all.
    """
    detailed: bool = False
    """Nested arguments, request parameters, and usage with cache counts."""
    repeating: bool = False
    sampled: bool = True
    decorated_tools: bool = False
    guards: bool = False
    outside_a_run: bool = False
    budgets: int = 0
    """How many nested runs, each with a budget, are around the loop."""
    redact: bool = False
    reads_usage: bool = False
    """The caller reads `run.usage` at every chunk."""
    window: int = 0
    """The loop sends only its question and this many of the latest messages."""
    replies: list = field(default_factory=list)

    def __post_init__(self):
        self.result = ("result " * self.result_bytes)[: self.result_bytes]
        request = {"model": MODELS[self.api], "stream_options": {"include_usage": True}}
        for index in range(self.rounds):
            last = index == self.rounds - 1
            serial = index // 4 if self.repeating else index
            calls = (
                [] if last else [("search", self._arguments(serial, n)) for n in range(self.calls)]
            )
            turn = wire.Turn("word" * max(self.chunks, 5), calls, reply_id=f"reply_{index}")
            turn.ids = [f"call_{index}_{n}" for n in range(len(calls))]
            reply = wire.REPLIES[self.api](turn, request, bool(self.chunks))
            if self.detailed:
                reply["usage"] |= USAGE_DETAILS[self.api]
            whole = "application/json", [json.dumps(reply).encode()]
            self.replies.append(wire.encode_stream(self.api, reply) if self.chunks else whole)

    def _arguments(self, serial, position):
        query = f"topic {serial} {position}" + "word" * self.argument_chunks
        if self.detailed:
            return {"query": {"text": query, "within": ["docs", "issues"], "least_score": 0.5}}
        return {"query": query}


COMPARED = {
    f"{provider}: {name}": {"api": api, **settings}
    for provider, api in (("OpenAI Chat", "chat"), ("Anthropic", "messages"))
    for name, settings in {
        "10 rounds, a tool call each": {},
        "200 chunks a round": {"chunks": 200},
        "50 rounds, 2 kB results, content on": {
            "rounds": 50,
            "result_bytes": 2000,
            "content": True,
        },
        "20 rounds, 3 calls each, cache counts": {"rounds": 20, "calls": 3, "detailed": True},
    }.items()
}
WIDE = {
    **{f"{api}": {"api": api} for api in MODELS},
    **{f"{api}, 200 chunks": {"api": api, "chunks": 200, "rounds": 4} for api in MODELS},
    "chat, async": {"is_async": True},
    "chat, async, 200 chunks": {"is_async": True, "chunks": 200, "rounds": 4},
    "chat, raw response": {"style": "raw"},
    "chat, raw response, 200 chunks": {"style": "raw", "chunks": 200, "rounds": 4},
    "responses, raw response, 200 chunks": {
        "api": "responses",
        "style": "raw",
        "chunks": 200,
        "rounds": 4,
    },
    "chat, 200 chunks, content on": {"chunks": 200, "rounds": 4, "content": True},
    "chat, 200 chunks of arguments": {"chunks": 1, "argument_chunks": 200},
    "chat, 5,000 chunks": {"chunks": 5000, "rounds": 2},
    "chat, @tool": {"decorated_tools": True},
    "chat, guards acting": {"guards": True, "repeating": True, "decorated_tools": True},
    "chat, 50 parallel calls": {"calls": 50, "rounds": 4, "style": "post"},
    "chat, 50 parallel calls, @tool": {
        "calls": 50,
        "rounds": 4,
        "style": "post",
        "decorated_tools": True,
    },
    "chat, 1 MB results": {"result_bytes": 1_000_000, "rounds": 4},
    "chat, 1 MB results, content on": {"result_bytes": 1_000_000, "rounds": 4, "content": True},
    "chat, 500 parallel calls, @tool": {
        "calls": 500,
        "rounds": 4,
        "style": "post",
        "decorated_tools": True,
    },
    "chat, 2 kB results, content on": {"result_bytes": 2000, "content": True},
    "chat, 2 kB results, content on, redact": {
        "result_bytes": 2000,
        "content": True,
        "redact": True,
    },
    "chat, through httpx alone": {"style": "httpx"},
    "chat, a budget": {"budgets": 1},
    "chat, 50 rounds in 100 nested budgets": {"budgets": 100, "rounds": 50, "style": "post"},
    "chat, 200 chunks, run.usage at each": {"chunks": 200, "rounds": 4, "reads_usage": True},
    "chat, unsampled": {"sampled": False},
    "chat, outside a run": {"outside_a_run": True},
    "chat, 500 rounds": {"rounds": 500, "style": "post"},
    "chat, 500 rounds, content on": {"rounds": 500, "style": "post", "content": True},
    "chat, 500 rounds, guards acting": {
        "rounds": 500,
        "style": "post",
        "guards": True,
        "repeating": True,
    },
    "chat, 5,000 rounds of the last 40 messages, guards acting": {
        "rounds": 5000,
        "style": "post",
        "guards": True,
        "repeating": True,
        "window": 40,
    },
}


class Replay:
    """A tool loop on a real client. `rewind` starts the workload's replies again."""

    def __init__(self, workload):
        self._workload = workload
        self.rewind()
        client = getattr(self, f"_{workload.api}")()
        kind = loops.LOOPS[workload.api][0]
        self.loop = kind(self._styled(client), MODELS[workload.api], bool(workload.chunks))
        self.loop.extra = PARAMETERS[workload.api] if workload.detailed else {}

    def rewind(self):
        self._replies = iter(self._workload.replies)

    def _http_client(self, httpx):
        async def later(frames):
            for frame in frames:
                yield frame

        def answer(_):
            content_type, frames = next(self._replies)
            content = later(frames) if self._workload.is_async else iter(frames)
            return httpx.Response(200, headers={"content-type": content_type}, content=content)

        kind = httpx.AsyncClient if self._workload.is_async else httpx.Client
        return kind(transport=httpx.MockTransport(answer))

    def _chat(self):
        import openai

        kind = openai.AsyncOpenAI if self._workload.is_async else openai.OpenAI
        return kind(api_key="fake", http_client=self._http_client(httpx_of(openai)))

    _responses = _chat

    def _messages(self):
        import anthropic

        return anthropic.Anthropic(
            api_key="fake", http_client=self._http_client(httpx_of(anthropic))
        )

    def _gemini(self):
        import httpx2
        from google import genai

        return genai.Client(
            api_key="fake", http_options={"httpx_client": self._http_client(httpx2)}
        )

    def _converse(self):
        import boto3
        import urllib3
        from botocore.awsrequest import AWSResponse

        def answer(request, **_):
            content_type, frames = next(self._replies)
            body = urllib3.HTTPResponse(io.BytesIO(b"".join(frames)), preload_content=False)
            return AWSResponse(request.url, 200, {"content-type": content_type}, body)

        client = boto3.client("bedrock-runtime", **AWS_KEYS)
        client.meta.events.register("before-send", answer)
        return client

    def _styled(self, client):
        if self._workload.style == "create" and not self._workload.reads_usage:
            return client
        from openai.types.chat import ChatCompletion

        resource = (
            client.responses if self._workload.api == "responses" else client.chat.completions
        )

        def reading_usage(chunks):
            from roundtrace import current_run

            run = current_run()
            return (chunk for chunk in chunks if run is None or run.usage)

        def create(**request):
            if self._workload.reads_usage:
                return reading_usage(resource.create(**request))
            if self._workload.style == "raw":
                return resource.with_raw_response.create(**request).parse()
            messages = request["messages"]
            for index in range(max(len(messages) - self._workload.calls - 1, 0), len(messages)):
                if not isinstance(messages[index], dict):
                    messages[index] = messages[index].to_dict()
            if self._workload.window:
                del messages[1 : -self._workload.window]
            if self._workload.style == "httpx":
                reply = http.post("https://api.openai.com/v1/chat/completions", json=request)
                return ChatCompletion.model_validate_json(reply.content)
            return client.post("/chat/completions", body=request, cast_to=ChatCompletion)

        http = self._http_client(sys.modules["httpx2"])
        styled = SimpleNamespace(create=create)
        return SimpleNamespace(responses=styled, chat=SimpleNamespace(completions=styled))
