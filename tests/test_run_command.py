"""`roundtrace run`, on programs that know nothing of roundtrace."""

import textwrap

import pytest
from support.examples import provider_environment
from support.receiver import run_python
from support.wire import Turn, calling

LOOP = """
    import sys, threading, openai
    def loop():
        messages, tools = [{"role": "user", "content": "Find it."}], [{"type": "function", "function": {"name": "search"}}]
        create = openai.OpenAI().chat.completions.create
        while (said := create(model="gpt-4o", messages=messages, tools=tools).choices[0].message).tool_calls:
            messages += [said, {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Nothing."}]
        print(said.content)
"""  # noqa: E501


@pytest.fixture
def traced(tmp_path, model, monkeypatch):
    def run(source, *before, after=(), env=None):
        (tmp_path / "shop.py").write_text(textwrap.dedent(source))
        program = ["shop"] if "-m" in before else ["shop.py"]
        env = provider_environment(model.url) | (env or {})
        return run_python(
            "-m", "roundtrace", "run", *before, *program, *after, env=env, check=False
        )

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_the_program_sees_what_python_would_show_it(flags, traced, tmp_path):
    (tmp_path / "beside.py").write_text("")
    source = "import sys, beside; print(__name__, sys.argv[0].endswith('shop.py'), sys.argv[1:])"
    done = traced(source, *flags, after=["--content", "-m", "--", "x"])
    assert (done.returncode, done.stdout) == (0, "__main__ True ['--content', '-m', '--', 'x']\n")
    assert "shop  0 rounds" in done.stderr


@pytest.mark.parametrize(
    ("source", "status", "outcome"),
    [
        ("raise SystemExit", 0, "completed"),
        ("raise SystemExit(3)", 3, "error (roundtrace.ExitStatus)"),
        ("raise SystemExit('No key.')", 1, "error"),
        ("1 / 0", 1, "error (ZeroDivisionError)"),
        ("def (", 1, "error (SyntaxError)"),
        ("raise KeyboardInterrupt", -2, "cancelled"),
    ],
)
def test_the_exit_status_is_passed_on(source, status, outcome, traced):
    done = traced(source)
    assert (done.returncode, outcome in done.stderr) == (status, True)
    assert status != 1 or "runpy" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "rounds", "outcome"),
    [
        (["--max-tool-rounds", "2"], 3, "round limit"),
        (["--repeats"], 9, "stuck"),
        (["--max-cost", "$0.003"], 5, "budget"),
    ],
)
def test_the_guards_and_a_thread_that_outlives_the_script(flags, rounds, outcome, traced, model):
    model.plays(lambda request: calling() if request.tools_allowed else Turn())
    done = traced(LOOP + "    threading.Thread(target=loop).start()", *flags)
    assert (done.stdout, len(model.requests)) == ("Done.\n", rounds)
    (summary,) = [line for line in done.stderr.splitlines() if f"shop  {rounds} rounds" in line]
    assert summary.endswith(outcome)
    assert "Find it." not in done.stderr


def test_content_and_export(traced, receiver):
    done = traced(LOOP + "    loop()", "--content", "--name", "support", env=receiver.env)
    assert (done.stdout, done.stderr) == ("Done.\n", "")
    assert [span.name for span in receiver.spans] == ["chat gpt-4o", "invoke_agent support"]
    assert "Find it." in str(receiver.spans[1])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "needs a script"),
        (["python", "shop.py"], "no script 'python'"),
        (["-m", "missing"], "No module named missing"),
        (["--max-cost", "free", "shop.py"], "number of dollars"),
        (["--max-tool-rounds", "0", "shop.py"], "whole number"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, cause):
    done = run_python("-m", "roundtrace", "run", *arguments, check=False)
    assert done.returncode
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
