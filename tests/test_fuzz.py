"""Missing, null and mistyped fields, and cut streams, in every reply and chunk reader."""

import copy
import json
import random
from contextlib import suppress

import pytest
from support import wire
from support.model import Raw
from support.shared import RECORDINGS
from support.styles import STYLES, use
from support.wire import Turn

import roundtrace
from roundtrace._formats.anthropic_messages import MESSAGES
from roundtrace._formats.base import Fold
from roundtrace._formats.bedrock_converse import CONVERSE
from roundtrace._formats.google_generate import GENERATE
from roundtrace._formats.openai_chat import CHAT
from roundtrace._formats.openai_responses import RESPONSES
from roundtrace._telemetry import content

JUNK = [
    None,
    "",
    "text",
    "\ud83d",
    0,
    -1,
    2**70,
    1.5,
    True,
    [],
    [None],
    ["x"],
    [[]],
    {},
    {"type": []},
    [{}],
]
FORMATS = {
    "chat": CHAT,
    "responses": RESPONSES,
    "messages": MESSAGES,
    "gemini": GENERATE,
    "converse": CONVERSE,
}
FOLDERS = dict(
    zip(
        FORMATS,
        [
            "openai-chat",
            "openai-responses",
            "anthropic-messages",
            "google-generate",
            "bedrock-converse",
        ],
        strict=True,
    )
)


def places(value):
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(reply, rng):
    reply = copy.deepcopy(reply)
    for _ in range(rng.randint(1, 4)):
        if found := list(places(reply)):
            owner, key = rng.choice(found)
            if rng.random() < 0.25:
                del owner[key]
            else:
                owner[key] = copy.deepcopy(rng.choice(JUNK))
    return reply


def sample(api, stream):
    turn = Turn(
        "Some text.", [("search", {"query": "a"}), ("fetch", {})], ids=["a", "b"], signature="s"
    )
    return wire.REPLIES[api](
        turn, {"model": "gpt-4o", "stream_options": {"include_usage": True}}, stream
    )


def recorded_replies(api):
    for path in sorted((RECORDINGS / FOLDERS[api]).glob("*.json")):
        for exchange in json.loads(path.read_text())["exchanges"]:
            body = exchange.get("body", "{}")
            if "event-stream" not in exchange["content_type"]:
                yield json.loads(body)
            elif len(body) < 15_000:
                yield [
                    json.loads(line[5:]) for line in body.splitlines() if line.startswith("data: {")
                ]


@pytest.mark.parametrize("api", FORMATS)
def test_the_readers_take_anything(api):
    rng, format_ = random.Random(api), FORMATS[api]
    for original in [sample(api, False), sample(api, True)] * 60 + list(recorded_replies(api)):
        for _ in range(15):
            damaged = mutated(original, rng)
            if isinstance(damaged, list):
                fold = format_.fold(keep_text=rng.random() < 0.5)
                for chunk in damaged:
                    fold.add(chunk)
                reply = fold.reply()
            else:
                reply = format_.reply(damaged)
            assert all(isinstance(call.name, str) for call in reply.tool_calls)
            assert isinstance(reply.error_code, str | None)
            (content.Capture().output_messages(reply.output(), reply.finish_reasons) or "").encode()


CASES = {
    "chat": ["chat-create", "chat-stream", "chat-streaming-stream"],
    "responses": ["responses-create", "responses-stream", "responses-streaming-stream"],
    "messages": ["messages-create", "messages-stream", "messages-streaming-stream"],
    "gemini": ["gemini", "gemini-stream"],
    "converse": ["converse", "converse-stream"],
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("api", "name"), [(api, name) for api, names in CASES.items() for name in names]
)
def test_the_caller_sees_the_same_and_the_round_is_recorded(api, name, model, clients):
    rng, style = random.Random(name), STYLES[name]

    def observe(decorate):
        seen = []
        try:
            clients.run(
                decorate(use)(style, clients.get(style.client), "success", False, seen, None)
            )
        except Exception as error:
            seen.append(type(error))
        return seen

    for _ in range(60):
        reply = mutated(sample(api, style.streams), rng)
        if style.streams:
            kind, frames = wire.encode_stream(
                api, [event for event in reply if isinstance(event, dict)]
            )
        else:
            kind, frames = "application/json", [json.dumps(reply).encode()]
        data = b"".join(frames)
        model.plays(
            Raw(200, kind, data[: rng.randrange(len(data))] if rng.random() < 0.3 else data)
        )
        with roundtrace.testing.capture() as captured:
            traced = observe(
                roundtrace.agent(
                    capture_content=rng.random() < 0.5, repeats=roundtrace.RepeatGuard()
                )
            )
        assert traced == observe(lambda function: function)
        assert len(captured.rounds) == len(captured.runs) == 1


def with_a_late_second_choice(chunks):
    """It starts in plain text after the first choice's output has begun, and never finishes."""
    second = copy.deepcopy(chunks[2])
    for choice in second.get("choices") or second.get("candidates") or ():
        choice["index"] = 1
    return [*chunks[:3], second, *(chunk for chunk in chunks[3:] if chunk.get("choices") != [])]


def timeless(span):
    return {name: value for name, value in span.attributes.items() if "time_to" not in name}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("api", "name"),
    [(api, name) for api, names in CASES.items() for name in names if STYLES[name].streams],
)
def test_skimming_chunks_records_what_reading_them_does(api, name, model, clients):
    rng, style, fold = random.Random(name), STYLES[name], type(FORMATS[api].fold(False))

    def record(with_content):
        agent = roundtrace.agent(capture_content=with_content)(use)
        with roundtrace.testing.capture() as captured, suppress(Exception):
            clients.run(agent(style, clients.get(style.client), "success", False, [], None))
        return [timeless(span) for span in captured.spans]

    whole = sample(api, True)
    recorded = [reply for reply in recorded_replies(api) if isinstance(reply, list)][:15]
    damaged = [mutated(whole, rng) for _ in range(25)]
    for reply in [whole, *[with_a_late_second_choice(whole)] * 4, *recorded, *damaged]:
        model.plays(Turn(body=[event for event in reply if isinstance(event, dict)]))
        with_content = rng.random() < 0.5
        skimmed = record(with_content)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fold, "skim", Fold.skim)
            patch.setattr(fold, "is_only_text", Fold.is_only_text)
            assert skimmed == record(with_content) != []
