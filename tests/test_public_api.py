"""What an editor shows of the package: its exports and their docstrings."""

import dataclasses
import doctest
import inspect
import re
import typing

import pytest
from support.receiver import run_program

import roundtrace

EXPORTS = [getattr(roundtrace, name) for name in roundtrace.__all__ if name != "__version__"]
EXPORTS += [getattr(roundtrace.testing, name) for name in roundtrace.testing.__all__]
OURS = [value for value in EXPORTS if inspect.isfunction(value) or inspect.isclass(value)]


def members(owner):
    found = [getattr(value, "fget", value) for name, value in vars(owner).items() if name[0] != "_"]
    return [value for value in found if inspect.isfunction(value)]


PUBLIC = OURS + [member for owner in OURS if inspect.isclass(owner) for member in members(owner)]
each_public = pytest.mark.parametrize("subject", PUBLIC, ids=lambda value: value.__qualname__)


def types_in(hint):
    """Our classes in a hint, and its `Literal`s of several words."""
    if typing.get_origin(hint) is typing.Literal:
        return [hint] * (len(typing.get_args(hint)) > 1)
    own = [hint] * getattr(hint, "__module__", "").startswith("roundtrace")
    inner = hint if isinstance(hint, list) else typing.get_args(hint)
    return [kind for kind in own if inspect.isclass(kind)] + [k for i in inner for k in types_in(i)]


@each_public
def test_every_type_in_a_signature_is_exported(subject):
    for hint in typing.get_type_hints(subject).values():
        assert all(kind in EXPORTS for kind in types_in(hint)), hint


@pytest.mark.parametrize(
    "subject",
    [
        *(getattr(roundtrace, name) for name in ("agent", "run", "tool", "setup", "flush")),
        *(roundtrace.set_prices, roundtrace.Run.round, roundtrace.ManualRound.finish),
        *(value for value in OURS if dataclasses.is_dataclass(value) and "test" not in str(value)),
    ],
    ids=lambda value: value.__qualname__,
)
def test_the_docstring_describes_exactly_the_options(subject):
    expected = {name for name in inspect.signature(subject).parameters if name[0] != "_"}
    if "options" in expected:
        expected |= roundtrace.Options.__annotations__.keys()
    section = inspect.getdoc(subject).partition("Args:\n")[2].partition("\n\n")[0]
    described = set(re.findall(r"^    (\w+): ", section, re.MULTILINE))
    assert described == expected - {"self", "function", "options"}


def test_the_examples_in_the_docstrings_run():
    examples = [inspect.getdoc(subject) or "" for subject in PUBLIC]
    examples = [text for text in examples if doctest.DocTestParser().get_examples(text)]
    assert len(examples) >= 14
    source = f"""
        import doctest, roundtrace
        runner = doctest.DocTestRunner()
        for text in {examples!r}:
            runner.run(doctest.DocTestParser().get_doctest(text, dict(globals()), "", "", 0))
        print(runner.failures)
    """
    assert run_program(source).stdout == "0\n"
