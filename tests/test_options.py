import copy
import pickle

import pytest

import roundtrace
from roundtrace import RepeatGuard, RoundWarning


def settings(**options):
    with roundtrace.run("agent", **options) as run:
        return run._state.settings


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
    with roundtrace.defaults(
        warn=RoundWarning(5, "outer"), repeats=RepeatGuard(2), stream_usage=True
    ):
        with roundtrace.defaults(warn=RoundWarning(final_warning=False), conversation_id="c1"):
            merged = settings(warn=RoundWarning(text="own"), repeats=RepeatGuard(ignore=["poll"]))
            assert settings(warn=RoundWarning(remaining=3)).warn.remaining == 3
            assert not settings(stream_usage=False).stream_usage
        assert settings().warn == RoundWarning(5, "outer")
    assert merged.warn == RoundWarning(5, "own", final_warning=False)
    assert merged.repeats == RepeatGuard(2, ignore=("poll",))
    assert (merged.stream_usage, merged.conversation_id) == (True, "c1")
    assert settings().warn == RoundWarning()


@pytest.mark.parametrize(
    ("outer", "own", "expected"), [(5, 9, 5), (9, 5, 5), (5, None, 5), (None, 9, 9)]
)
def test_the_smaller_round_limit_wins(outer, own, expected, captured):
    with roundtrace.defaults(max_tool_rounds=outer):
        assert settings(max_tool_rounds=own).max_tool_rounds == expected


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_settings_remembers_what_was_given(clone, captured):
    with roundtrace.defaults(warn=RoundWarning(remaining=7)):
        assert settings(warn=clone(RoundWarning(text="own"))).warn == RoundWarning(7, "own")
