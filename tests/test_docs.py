"""The docs and the dashboards, against the code."""

import itertools
import re
import typing
from pathlib import Path

import pytest
from support.examples import provider_environment
from support.receiver import run_program, run_python

import roundtrace
from roundtrace._base.records import GuardEventName
from roundtrace._guards import allowance, repeats, wrap_up
from roundtrace._telemetry import names, viewers

PROJECT = Path(__file__).parent.parent
PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name
)
def test_the_snippets_of_a_page_run(page, model):
    tests = "\n[test() for name, test in list(globals().items()) if name.startswith('test_')]"
    done = run_program("\n".join(snippets(page)) + tests, env=provider_environment(model.url))
    assert page.name != "README.md" or (done.stdout, "answer  1 round" in done.stderr) == (
        "Done.\n",
        True,
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def names_in_the_code():
    constants = [value for key, value in vars(names).items() if key.isupper()]
    found = {
        value
        for value in constants
        if isinstance(value, str) and re.fullmatch(r"[\w.]+\.\w+", value)
    }
    found |= {viewers.CACHE_WRITE_TOKENS, *(metric.name for metric in names.METRICS)}
    found |= {attribute for *_, attribute in names.MODALITY_PARTS.values()}
    source = "".join(path.read_text() for path in (PROJECT / "src").rglob("*.py"))
    found |= set(re.findall(r'"(gen_ai\.(?:request\.[\w.]+|output\.type))"', source))
    events = typing.get_args(GuardEventName)
    details = ("kind", "remaining", "limit", "level", "count", "reason")
    assert all(f'"{detail}"' in source for detail in details)
    return (
        found
        | {f"roundtrace.{event}" for event in events}
        | {f"roundtrace.guard.{key}" for key in details}
    )


def test_the_reference_lists_exactly_the_names_in_the_code():
    documented = set()
    for name in re.findall(
        r"`((?:gen_ai|roundtrace|server|error)\.[\w.{},]*[\w}])`",
        (PROJECT / "docs/telemetry.md").read_text(),
    ):
        alternatives = [piece.split(",") for piece in re.split("[{}]", name)]
        documented |= {"".join(pieces) for pieces in itertools.product(*alternatives)}
    assert documented == names_in_the_code()


def test_the_guards_page_quotes_the_real_texts():
    pages = (PROJECT / "docs" / name for name in ("guards.md", "budgets.md"))
    page = " ".join(word for path in pages for word in path.read_text().split())
    warning = roundtrace.RoundWarning()
    for text in (
        warning.text.format(remaining=3, limit=10),
        warning.final_warning_text,
        *wrap_up.TEXTS.values(),
        *wrap_up.REFUSALS.values(),
        repeats.notice_text(repeats.Finding("notice", 3, 0, same_result=True), "search"),
        repeats.notice_text(repeats.Finding("escalated", 5, 0), "search").partition("times. ")[2],
        repeats.notice_text(repeats.Finding("notice", 3, 0, "rounds"), "").partition("] ")[2],
        *(f"`{name}`" for name in wrap_up.USUAL_ANSWER_TOOLS),
        repeats.refusal_text("search"),
        allowance.WARNING,
        allowance.cap_notice("search"),
        allowance.cap_refusal("search"),
    ):
        assert text in page


def test_the_committed_dashboards_are_current(tmp_path):
    run_python(PROJECT / "dashboards" / "build.py", tmp_path)
    built, committed = (
        {p.name: p.read_text() for p in folder.iterdir()}
        for folder in (tmp_path, PROJECT / "dashboards/grafana")
    )
    assert built == committed, "run `make dashboards`"
