"""The guards' pure decisions."""

import enum
import json
import pickle
import random

import pytest

from roundtrace import LimitExceeded, RepeatGuard, RoundWarning
from roundtrace._guards.repeats import Brought, Failures, Progress, identity, parse_arguments
from roundtrace._guards.rounds import RoundBudget
from roundtrace._guards.signing import signs_history
from roundtrace._guards.wrap_up import WrapUp


def warnings_of(limit, warning):
    budget = RoundBudget(limit, warning)
    return {round_: kind for round_ in range(limit + 3) if (kind := budget.spend())}


@pytest.mark.parametrize(
    ("limit", "settings", "expected"),
    [
        (10, {}, {6: "first", 8: "final"}),
        (4, {}, {0: "first", 2: "final"}),
        (3, {}, {0: "first", 1: "final"}),
        (2, {}, {0: "final"}),
        (1, {}, {}),
        (10, {"remaining": 0}, {8: "final"}),
        (10, {"remaining": 1}, {8: "final"}),
        (10, {"remaining": 2}, {7: "first", 8: "final"}),
        (10, {"remaining": 50}, {0: "first", 8: "final"}),
        (10, {"final_warning": False}, {6: "first"}),
        (2, {"final_warning": False}, {}),
    ],
)
def test_when_warnings_are_due(limit, settings, expected):
    assert warnings_of(limit, RoundWarning(**settings)) == expected


def test_each_warning_comes_at_most_once_and_in_order():
    for limit in range(1, 15):
        for remaining in range(15):
            due = warnings_of(limit, RoundWarning(remaining))
            first = ["first"] * (limit > 2 and remaining > 1)
            assert list(due.values()) == first + ["final"] * (limit > 1)


def test_a_wrap_up_refuses_once_and_then_stops():
    ending = WrapUp("stuck", 8)
    for sent_with in 0, 0:  # The second request was in flight beside the first.
        ending.defied(sent_with, only_answered=False)
        ending.check()
    ending.defied(1, only_answered=False)
    with pytest.raises(LimitExceeded, match="stop_after=8") as stopped:
        ending.check()
    assert pickle.loads(pickle.dumps(stopped.value)).reason == "stuck"


def test_only_the_two_placeholders_are_filled():
    budget = RoundBudget(5, RoundWarning(text='{remaining}/{limit} {other} {"a": 1} {0} {{x}} {'))
    budget.spend()
    assert budget.text("first") == '4/5 {other} {"a": 1} {0} {{x}} {'


def random_json(rng, depth=0):
    if depth < 3 and rng.random() < 0.5:
        if rng.random() < 0.3:
            return [random_json(rng, depth + 1) for _ in range(rng.randrange(3))]
        return {f"k{n}é": random_json(rng, depth + 1) for n in range(rng.randrange(4))}
    return rng.choice([None, True, 0, 7, 2.5, "", "a b", "ü", "\ud83d", "1.0"])


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


def test_identity_ignores_key_order_and_spacing_and_nothing_else():
    rng, seen = random.Random(1), {}
    for _ in range(2000):
        arguments = {"value": random_json(rng), "other": random_json(rng)}
        text = json.dumps(
            shuffled(arguments, rng), indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5
        )
        key = identity("tool", arguments)
        assert key == identity("tool", parse_arguments(text)) != identity("other", arguments)
        canonical = json.dumps(arguments, sort_keys=True)
        assert seen.setdefault(key, canonical) == canonical


def test_identity_of_awkward_arguments():
    assert identity("t", {"n": 1.0}) == identity("t", parse_arguments('{"n": 1}'))
    assert (
        identity("t", parse_arguments(""))
        == identity("t", parse_arguments(None))
        == identity("t", {})
    )
    assert identity("t", parse_arguments("{broken")) != identity("t", parse_arguments("{broke"))
    assert identity("t", parse_arguments("[" * 100_000)) is not None
    assert identity("t", {"connection": object()}) is None


def test_a_cyclic_argument_is_walked_once():
    class Counted(enum.Enum):
        ONLY = 1

        @property
        def value(self):
            visits.append(self)

    visits, cyclic = [], {"a": Counted.ONLY}
    cyclic["parent"] = cyclic
    assert (identity("t", cyclic), len(visits)) == (None, 1)


@pytest.mark.parametrize(
    ("guard", "expected"),
    [
        (RepeatGuard(), {3: "notice", 5: "escalated"}),
        (RepeatGuard(2, 3), {2: "notice", 3: "escalated"}),
        (RepeatGuard(notify_after=6), {6: "notice", 7: "escalated"}),
        (RepeatGuard(notify_after=None), {5: "escalated"}),
        (RepeatGuard(escalate_after=None), {3: "notice"}),
    ],
)
def test_when_notices_are_due(guard, expected):
    progress = Progress(guard)
    rounds = [progress.judge([Brought("t", 1, 7, False, False, n)])[1] for n in range(1, 8)]
    assert {found.times: found.step for round_ in rounds for found in round_} == expected
    assert max(map(len, rounds)) == 1


def test_a_call_is_refused_exactly_when_its_last_four_outcomes_were_failures():
    rng = random.Random(2)
    for _ in range(200):
        failures, outcomes = Failures(4), {1: [], 2: []}
        for _ in range(30):
            key = rng.choice(list(outcomes))
            refused = failures.keeps_failing(key)
            assert refused == (outcomes[key][-4:] == [True] * 4)
            outcomes[key].append(refused or rng.random() < 0.7)
            failures.record(key, failed=outcomes[key][-1])


def test_a_run_is_stopped_only_by_a_stretch_without_news():
    rng, stops = random.Random(3), 0
    for _ in range(300):
        progress, stale_calls, seen = Progress(RepeatGuard()), 0, set()
        for _ in range(40):
            calls = [(rng.randrange(3), rng.randrange(2)) for _ in range(rng.randint(1, 2))]
            had_news = not seen.issuperset(calls)
            seen.update(calls)
            stale_calls = 0 if had_news else stale_calls + len(calls)
            _, found = progress.judge([Brought("t", *call, False, False, 1) for call in calls])
            if any(finding.step == "stop" for finding in found):
                stops += 1
                assert stale_calls >= 6
                break
            assert stale_calls < 16
    assert stops > 100


@pytest.mark.parametrize(
    ("model", "thinking", "expected"),
    [
        ("claude-sonnet-5-5", None, True),
        ("claude-fable-5-1-20261001", None, True),
        ("global.anthropic.claude-opus-5-5-v1:0", None, True),
        ("anthropic/claude-haiku-5.5", None, True),
        ("claude-opus-6", None, True),
        ("claude-sonnet-5-5", False, False),
        ("claude-sonnet-4-5-20250929", True, False),
        ("claude-sonnet-4-20250514", True, False),
        ("claude-3-7-sonnet-20250219", True, False),
        ("my-gateway-alias", True, True),
        ("arn:aws:bedrock:us-east-1:1:application-inference-profile/abc", None, True),
        ("gpt-5.5", None, False),
    ],
)
def test_which_models_sign_their_history(model, thinking, expected):
    assert signs_history(model, None, thinking=thinking) == expected
