"""`run.round(...)`, for any other provider."""

import asyncio
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support.shared import needs_schemas, validate_content

import roundtrace
from roundtrace import RepeatGuard, ToolCall, ToolResult, Usage


def test_a_round_that_finishes_fails_or_says_nothing(captured):
    with roundtrace.run("manual") as run:
        with run.round(provider="acme", model="m1") as round_:
            round_.finish(usage=Usage(12, 3), response_model="m1-0101", finish_reason="stop")
        with run.round(provider="acme", model="m1") as round_:
            round_.finish(usage=Usage(1, 1), refusal=True)
        with pytest.raises(OSError, match="down"), run.round(provider="acme", model="m1"):
            raise OSError("down")
        with run.round(provider="acme"):
            pass
    assert [s.attributes["roundtrace.round.outcome"] for s in captured.rounds] == [
        "answer",
        "refusal",
        "error",
        "answer",
    ]
    assert [span.name for span in captured.rounds] == ["chat m1"] * 3 + ["chat"]
    assert (run.usage, run.last_round_usage) == (Usage(13, 4), Usage())


def test_async_with_and_cancellation(captured):
    async def work():
        async with roundtrace.run("manual") as run, run.round(provider="acme", model="m1"):
            raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(work())
    assert captured.rounds[0].attributes["roundtrace.round.outcome"] == "cancelled"


def test_a_hooked_sdk_inside_a_manual_round_counts_once(model, clients, captured):
    with roundtrace.run("both") as run, run.round(provider="acme", model="m1") as round_:
        reply = clients.get("openai").chat.completions.create(model="m1", messages=[])
        round_.finish(usage=Usage(reply.usage.prompt_tokens, 0))
    assert (len(captured.rounds), run.usage.input_tokens) == (1, 100)


@pytest.mark.parametrize(
    "bad", [{"usage": {"input_tokens": 1}}, {"tool_calls": ["search"]}, {"refusal": "rude"}]
)
def test_a_bad_report_names_its_argument(bad, captured):
    with (
        roundtrace.run("manual") as run,
        run.round(provider="acme") as round_,
        pytest.raises(ValueError, match=next(iter(bad))),
    ):
        round_.finish(**bad)


def test_a_bad_count_is_named(captured):
    with (
        roundtrace.run("manual") as run,
        run.round(provider="acme") as round_,
        pytest.raises(ValueError, match="output_tokens"),
    ):
        round_.finish(usage=Usage(1, -1))


@needs_schemas
def test_any_content_is_captured_in_a_valid_shape(captured):
    given = [
        "plain",
        {"role": "user", "content": "chat"},
        {"role": "user", "parts": [{"type": "text"}]},
        {"q": b"\0"},
    ]
    with (
        roundtrace.run("manual", capture_content=True) as run,
        run.round(provider="acme", input=given, tools=["search"]) as round_,
    ):
        round_.finish(output="the reply")
    (span,) = captured.rounds
    validate_content(span)
    assert span.attributes["gen_ai.output.messages"] == [
        {
            "role": "assistant",
            "parts": [{"type": "text", "content": "the reply"}],
            "finish_reason": "stop",
        }
    ]
    assert len(span.attributes["gen_ai.input.messages"]) == 4


def events_by_round(captured):
    return {
        span.attributes["roundtrace.round.index"]: [
            (event.name.partition(".")[2], event.attributes["roundtrace.guard.applied"])
            for event in span.events
        ]
        for span in captured.rounds
        if span.events
    }


@pytest.mark.parametrize("asks", ["before the round", "inside it", "never"])
def test_a_manual_loop_gets_the_same_guards(asks, captured):
    told = []

    def ask(when):
        if asks == when:
            told.append((run.take_notices(), run.tools_allowed))

    with (
        pytest.raises(roundtrace.RoundLimitExceeded),
        roundtrace.run("manual", max_tool_rounds=4, repeats=RepeatGuard()) as run,
    ):
        while True:
            ask("before the round")
            with run.round(
                provider="acme", tools=["search"], tool_results=[ToolResult("id", failed=False)]
            ) as round_:
                ask("inside it")
                round_.finish(tool_calls=[ToolCall("search", {"query": "x"}, "id")])
    applied = asks != "never"
    assert events_by_round(captured) == {
        1: [("round_warning", applied)],
        3: [("repeat_notice", applied), ("round_warning", applied)],
        4: [("round_limit", applied)],
        5: [("repeat_notice", applied)],
    }
    assert [span.attributes["roundtrace.tool.outcome"] for span in captured.tools] == ["ok"] * 6
    if applied:
        assert [allowed for _, allowed in told[:6]] == [True] * 4 + [False] * 2
        assert told[0][0] is None
        assert "3 of 4" in told[1][0]
        assert "3 times" in told[3][0]


def test_usage_does_not_go_backwards_while_a_round_ends(captured):
    def read_from_another_thread(*_):
        readings.append(reader.submit(lambda: run.usage.input_tokens))
        wait(readings[-1:], timeout=0.002)  # It may have to wait for the run's lock.

    readings = []
    with (
        ThreadPoolExecutor(1) as reader,
        roundtrace.run("steady") as run,
        run.round(provider="acme") as round_,
    ):
        sys.setprofile(read_from_another_thread)
        try:
            round_.finish(usage=Usage(100, 1))
        finally:
            sys.setprofile(None)
    seen = (reading.result() for reading in readings)
    assert [tokens for tokens, _ in itertools.groupby(seen)] == [None, 100]


def test_reading_tools_allowed_does_not_change_the_outcome(captured):
    with roundtrace.run("watched", max_tool_rounds=1) as run:
        with run.round(provider="acme") as round_:
            round_.finish(tool_calls=[ToolCall("search")])
        assert not run.tools_allowed
    assert captured.runs[0].attributes["roundtrace.run.outcome"] == "completed"
    assert not captured.events
