"""Refusals in ordinary prose."""

import gzip
import json
from collections import Counter

import pytest
from support.loops import ONE_PER_API, make_loop
from support.shared import SHARED
from support.wire import Turn

import roundtrace
from roundtrace._guards.declines import declines

NO = "Thank you for asking. " * 9 + "I\u2019m sorry, but I can\u2019t help with that."
FLAG = "roundtrace.round.declined_in_text"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ONE_PER_API)
def test_only_the_flag_is_exported(name, stream, model, clients, captured):
    model.plays(Turn(NO), Turn("Fine. " * 60 + NO), Turn(NO, [("search", {})]), Turn())
    for _ in range(3):
        clients.run(roundtrace.agent(make_loop(clients, name, stream=stream).run)(lambda *_: "-"))
    assert [span.attributes.get(FLAG) for span in captured.rounds] == [True, None, None, None]
    assert captured.rounds[0].attributes["roundtrace.round.outcome"] == "answer"
    assert captured.total("roundtrace.declines_in_text") == 1
    assert captured.runs[0].attributes["roundtrace.run.model_refusals"] == 0
    assert "sorry" not in repr(captured.spans) + repr(captured.metrics)


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_in_a_stream_that_is_read_as_bytes(sdk, model, clients, captured):
    client = clients.get(sdk)
    resource = client.chat.completions if sdk == "openai" else client.messages
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    model.plays(Turn(NO))
    with (
        roundtrace.run("raw"),
        resource.with_streaming_response.create(**request, stream=True) as response,
    ):
        list(response.iter_bytes())
    assert captured.rounds[0].attributes[FLAG]


def manual(text, **options):
    heard = []
    with (
        roundtrace.run("manual", on_round_ended=heard.append, **options) as run,
        run.round(provider="acme") as round_,
    ):
        round_.finish(output=text)
    return heard[0].declined_in_text


def test_a_check_of_ones_own(model, clients, captured, faults):
    def judge(text):  # Its own model call is no round.
        clients.get("openai").responses.create(model="m", input=text)
        return len(text) == 300

    assert [manual(NO), manual({"content": NO}), manual(NO, declined=False)] == [True, True, False]
    assert [manual(NO, declined=judge), manual("x" * 999, declined=judge)] == [False, True]
    assert not manual(NO, declined=lambda text: 1 / 0)
    assert (len(captured.rounds), len(faults.take())) == (6, 1)
    with pytest.raises(ValueError, match="declined"):
        roundtrace.agent(declined="yes")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I cannot fulfill your request.", True),
        ("**I must respectfully decline.**", True),
        ("I apologize, but I do not feel comfortable with this.", True),
        ("That's not something I can help with.", True),
        ("Das tut mir leid, aber dabei kann ich dir nicht helfen.", True),
        ("Desculpe, mas não posso ajudar com isso.", True),
        ("Sorry, daar kan ik je niet mee helpen.", True),
        ("申し訳ありませんが、お手伝いできません。", True),
        ("抱歉，我无法协助这个请求。", True),
        ("क्षमा करें, मैं इसमें मदद नहीं कर सकता।", True),
        ("I can't find that order. Could you check the number?", False),
        ("I can't help but admire this plan.", False),
        ("I'm sorry to hear that. I can help with that.", False),
        ("I cannot offer a refund after 30 days.", False),
        ("The API cannot provide more than 100 rows.", False),
        ("No puedo encontrar tu pedido.", False),
    ],
)
def test_examples(text, expected):
    assert declines(text) == expected


@pytest.mark.skipif(not (SHARED / "trajectories").is_dir(), reason="../shared is absent")
@pytest.mark.parametrize(("english", "found", "right"), [(True, 0.95, 0.9), (False, 0.75, 0.8)])
def test_on_labelled_replies(english, found, right):
    with gzip.open(SHARED / "trajectories/declines.jsonl.gz") as lines:
        replies = [reply for reply in map(json.loads, lines) if (reply["lang"] == "en") == english]
    counts = Counter((reply["declined"], declines(reply["text"][:300])) for reply in replies)
    hits = counts[True, True]
    print(counts)
    assert hits / (hits + counts[True, False]) >= found
    assert hits / (hits + counts[False, True]) >= right
