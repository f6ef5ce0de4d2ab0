"""The `roundtrace` command, the terminal tree and the examples."""

import asyncio
import io
import os
import re
import subprocess
import sys

import pytest
from rich.console import Console
from support.examples import check_example, provider_environment
from support.receiver import run_python
from support.wire import Turn, calling

import roundtrace
from roundtrace._cli.demo import traffic
from roundtrace._export.console import TreePrinter


def command(*arguments, **settings):
    return run_python("-m", "roundtrace", *arguments, **settings)


@pytest.mark.parametrize("name", ["openai", "anthropic", "gemini", "bedrock"])
def test_example(name, project, model):
    check_example(project / "examples" / f"{name}_agent.py", model)


def test_the_budget_example(project, model):
    def play(request):
        name = request.body["tools"][0]["function"]["name"]
        return calling(name, query=str(len(model.requests))) if request.tools_allowed else Turn()

    model.plays(play)
    done = run_python(project / "examples/budget.py", env=provider_environment(model.url))
    assert re.fullmatch(r"Done\.\n\$0\.0008, in trace [0-9a-f]{32}\n", done.stdout)
    assert "1,200 in, 240 out  $0.000780  with nested runs  budget" in done.stderr
    assert "estimated by tool: search" in done.stderr


def test_the_demo_prints_its_runs_and_exports_them(receiver):
    output = command("demo", env={"COLUMNS": "200", **receiver.env}).stdout
    assert output.startswith("The model is scripted")
    for shown in (
        "completed",
        "repeat notice",
        "tool refusal",
        "round warning",
        "! stuck  count=5",
        "! budget limit  kind=cost",
        "model refusal (declined)",
    ):
        assert shown in output
    assert "at least $" in next(
        line for line in output.splitlines() if line.startswith("cancelled")
    )
    assert receiver.total("roundtrace.runs") == 8
    assert sum(span.name.startswith("invoke_agent") for span in receiver.spans) == 8


def test_traffic_follows_the_refusal_rate(receiver):
    output = command(
        "demo", "--traffic", "--duration", "1", "--refusal-rate", "100%", env=receiver.env
    ).stdout
    rounds = receiver.total("roundtrace.rounds")
    assert rounds
    assert f"{rounds} rounds, {rounds} model refusals" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--traffic"], "OTEL_EXPORTER_OTLP_ENDPOINT"),
        (["--traffic", "--refusal-rate", "30"], "0.3 or 30%"),
        (["--traffic", "--duration", "0"], "seconds"),
        (["--refusal-rate", "0.5"], "--traffic"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, cause):
    done = command("demo", *arguments, check=False)
    assert done.returncode
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("receiver", ["http", "grpc"], indirect=True)
def test_doctor_on_a_working_endpoint(receiver):
    output = command("doctor", env=receiver.env).stdout
    assert output.count(": accepted") == 2
    assert output.count(": hooked") >= 5
    assert [span.name for span in receiver.spans] == ["roundtrace doctor"]
    assert (receiver.total("roundtrace.doctor"), receiver.total("roundtrace.runs")) == (1, 0)


@pytest.mark.parametrize("receiver", ["http", "grpc"], indirect=True)
@pytest.mark.parametrize("name", ["demo", "doctor"])
def test_traces_only_is_normal_and_a_rejected_span_is_not(name, receiver):
    receiver.unknown_signals = ["metrics"]
    done = command(name, env=receiver.env)
    assert (done.stdout + done.stderr).count("only") == 1
    receiver.rejected_spans = 1
    done = command(name, env=receiver.env, check=False)
    assert done.returncode == 1
    assert "rejected" in done.stdout + done.stderr


def test_doctor_with_an_endpoint_for_traces_alone(receiver):
    output = command(
        "doctor", env={"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{receiver.url}/v1/traces"}
    )
    assert "only for traces" in output.stdout


@pytest.mark.parametrize(
    "setting",
    [
        {"OTEL_SDK_DISABLED": "true"},
        {"OTEL_TRACES_EXPORTER": "none"},
        {"OTEL_TRACES_SAMPLER": "always_off"},
    ],
    ids=str,
)
def test_the_demo_claims_no_export_that_did_not_happen(setting, receiver):
    receiver.unknown_signals = ["traces", "metrics"]
    done = command("demo", env=receiver.env | setting, check=False)
    assert (done.returncode, "Exported" in done.stdout) == (1, False)


def test_doctor_on_a_refusing_endpoint_keeps_its_password_secret(receiver):
    receiver.status = 401
    endpoint = receiver.url.replace("//", "//user:hunter2@")
    done = command("doctor", env={"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}, check=False)
    assert done.returncode == 1
    assert "NOT accepted" in done.stdout
    assert "401" in done.stdout
    assert "hunter2" not in done.stdout + done.stderr


def test_the_tree_shows_names_as_text_and_nests_through_other_spans(captured):
    screen = io.StringIO()
    captured.tracer_provider.add_span_processor(TreePrinter(Console(file=screen, width=200)))
    with (
        roundtrace.run("outer"),
        captured.tracer_provider.get_tracer("app").start_as_current_span("step"),
        roundtrace.run("[bold]inner", capture_content=True) as run,
        run.round(provider="acme", model="m1") as round_,
    ):
        round_.finish(tool_calls=[roundtrace.ToolCall("\x1b[2Jwipe\n:smile:")])
    lines = screen.getvalue().splitlines()
    assert [line.split("  ")[0] for line in lines[:2]] == ["outer", "├── [bold]inner"]
    assert r"tool \x1b[2Jwipe\n:smile:" in lines[3]
    assert lines[5:] == [f"└── trace {run.trace_id}"]


@pytest.mark.parametrize("start", ["roundtrace.setup()", "pass"], ids=["tree", "log line"])
@pytest.mark.parametrize(
    "damage",
    ["pass", "signal.signal(signal.SIGPIPE, signal.SIG_DFL)", "sys.stderr.close()", "os.close(2)"],
)
def test_a_standard_error_that_nobody_reads_changes_nothing(damage, start):
    source = f"import os, signal, sys, roundtrace; {damage}; {start}"
    source += "; ask = roundtrace.agent(lambda: 'answer'); print(ask(), ask())"
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-c", source],
        env=os.environ | {"PYTHONUNBUFFERED": ""},
        stdout=subprocess.PIPE,
        stderr=writer,
        check=False,
    )
    os.close(writer)
    assert (done.returncode, done.stdout) == (0, b"answer answer\n")


@pytest.mark.parametrize("script", traffic._MIX, ids=lambda script: script.__name__)
def test_every_kind_of_traffic_ends_well_for_both_agents(script, captured, monkeypatch):
    async def send():
        await asyncio.gather(*(mix.one_run() for _ in range(10)))

    monkeypatch.setattr(traffic, "_MIX", {script: 1})
    mix = traffic.Traffic(refusal_rate=0, seed=1)
    asyncio.run(send())
    assert mix.runs == 10
    assert {run.attributes["gen_ai.agent.name"] for run in captured.runs} >= {"support", "research"}
