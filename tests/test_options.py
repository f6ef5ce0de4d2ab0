import copy
import dataclasses
import pickle

import pytest

import roundtrace
from roundtrace import RepeatGuard, RoundWarning, ToolCall

LAST = "[Runtime notice] You have no tool rounds left. Give your final answer now."


def told(rounds=12, **options):
    """What a run that repeats one search is told after each round, until it may call no tool."""
    texts = []
    with roundtrace.run("agent", **options) as run:
        while run.tools_allowed and len(texts) < rounds:
            with run.round(provider="acme") as round_:
                round_.finish(tool_calls=[ToolCall("search"), ToolCall("poll")])
            texts.append(run.take_notices())
    return texts


async def listener(info):
    pass


@pytest.mark.parametrize("taker", [roundtrace.agent, roundtrace.run, roundtrace.defaults])
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("name", " "),
        ("max_tool_rounds", 0),
        ("max_tool_rounds", True),
        ("max_tool_rounds", "10"),
        ("warn", 3),
        ("repeats", RepeatGuard),
        ("single_turn", "yes"),
        ("answer_tools", [print]),
        ("capture_content", "false"),
        ("capture_content", 1),
        ("stream_usage", 1),
        ("conversation_id", 7),
        ("on_round_started", "print"),
        ("on_round_ended", listener),
        ("max_rounds", 3),
    ],
)
def test_a_bad_option_raises_at_once_and_is_named(taker, option, value):
    with pytest.raises((ValueError, TypeError), match=option):
        taker(**{option: value})


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (RoundWarning, {"remaining": -1}),
        (RoundWarning, {"text": ""}),
        (RoundWarning, {"final_warning": None}),
        (RepeatGuard, {"notify_after": 1}),
        (RepeatGuard, {"escalate_after": 3, "notify_after": 3}),
        (RepeatGuard, {"refuse_failed_after": 0}),
        (RepeatGuard, {"ignore": [print]}),
        (RepeatGuard, {"stop_after": 1}),
        (RepeatGuard, {"compare_results": "no"}),
        (roundtrace.tool, {"name": ""}),
        (roundtrace.tool, {"failed": "error"}),
        (roundtrace.Price, {"input": float("nan"), "output": 1}),
    ],
)
def test_a_bad_field_raises_and_is_named(make, fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        make(**fields)


def test_a_name_given_by_position_is_explained():
    with pytest.raises(TypeError, match="name="):
        roundtrace.agent("research")


def test_one_ignored_name_is_not_read_as_letters():
    assert RepeatGuard(ignore="poll").ignore == ("poll",)


def test_settings_merge_field_by_field(captured):
    outer = {"warn": RoundWarning(5, "outer"), "conversation_id": "c0", "max_tool_rounds": 7}
    with roundtrace.defaults(**outer):
        with roundtrace.defaults(warn=RoundWarning(final_warning=False), conversation_id="c1"):
            assert told(warn=RoundWarning(text="own")) == [None, "own", *[None] * 4, LAST]
            assert told(warn=RoundWarning(remaining=3)) == [*[None] * 3, "outer", None, None, LAST]
        assert told() == [None, "outer", *[None] * 3, RoundWarning().final_warning_text, LAST]
    assert told(2, max_tool_rounds=5)[1] == RoundWarning().text.format(remaining=3, limit=5)
    ids = [run.attributes.get("gen_ai.conversation.id") for run in captured.runs]
    assert ids == ["c1", "c1", "c0", None]


def test_a_repeat_guard_merges_field_by_field(captured):
    with roundtrace.defaults(repeats=RepeatGuard(2)):
        first, second = told(2, repeats=RepeatGuard(ignore=["poll"]))
    assert (first, '"search"' in second, '"poll"' in second) == (None, True, False)


def test_false_overrides_an_outer_true(model, clients, captured):
    create = clients.get("openai").chat.completions.create
    with roundtrace.defaults(stream_usage=True):
        for own in None, False:
            with roundtrace.run("agent", stream_usage=own):
                list(create(model="gpt-4o", messages=[], stream=True))
    assert ["stream_options" in request.body for request in model.requests] == [True, False]


@pytest.mark.parametrize(
    ("outer", "own", "expected"), [(5, 9, 5), (9, 5, 5), (5, None, 5), (None, 9, 9)]
)
def test_the_smaller_round_limit_wins(outer, own, expected, captured):
    with roundtrace.defaults(max_tool_rounds=outer):
        assert len(told(max_tool_rounds=own)) == expected


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_settings_remembers_what_was_given(clone, captured):
    with roundtrace.defaults(warn=RoundWarning(remaining=7)):
        assert told(2, warn=clone(RoundWarning(text="own")), max_tool_rounds=9) == [None, "own"]


def test_dataclasses_replace_keeps_what_was_left_out(captured):
    guard = dataclasses.replace(RepeatGuard(notify_after=6), ignore=["poll"])
    assert guard == RepeatGuard(notify_after=6, ignore=["poll"])
    own = dataclasses.replace(RoundWarning(final_warning=False), text="own")
    with roundtrace.defaults(warn=RoundWarning(remaining=7)):
        assert told(2, warn=own, max_tool_rounds=9) == [None, "own"]
