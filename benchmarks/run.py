"""`make bench`: the tables of docs/performance.md. `run.py [TABLE ...]`."""

import compileall
import importlib.metadata
import json
import os
import subprocess
import sys
import venv
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from workloads import COMPARED, WIDE

HERE = Path(__file__).parent
ENVIRONMENTS = Path.home() / ".cache" / "roundtrace-peers"
PEERS = {
    "official": [
        "opentelemetry-instrumentation-genai-openai",
        "opentelemetry-instrumentation-genai-anthropic",
    ],
    "OpenLLMetry": [
        "opentelemetry-instrumentation-openai",
        "opentelemetry-instrumentation-anthropic",
    ],
    "OpenInference": [
        "openinference-instrumentation-openai",
        "openinference-instrumentation-anthropic",
    ],
    "Logfire": ["logfire"],
}
# Anthropic's own spans would be in the bare runs too.
QUIET = {"ANTHROPIC_OPEN_TELEMETRY": "false", "AWS_EC2_METADATA_DISABLED": "true"}
TURNS, SECONDS_A_TURN = 12, 0.2


def python_of(side):
    """A peer has an environment of its own, with the same provider SDKs as ours."""
    if side not in PEERS:
        return sys.executable
    python, ready = ENVIRONMENTS / side / "bin" / "python", ENVIRONMENTS / side / "ready"
    sdks = [f"{name}=={importlib.metadata.version(name)}" for name in ("openai", "anthropic")]
    wanted = [*PEERS[side], *sdks, "opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-common"]
    if not ready.exists() or ready.read_text() != str(wanted):
        venv.create(ENVIRONMENTS / side, with_pip=True, clear=True)
        # All sides share one Python, which OpenInference's Anthropic package does not list yet.
        install = [python, "-m", "pip", "install", "--quiet", "--ignore-requires-python"]
        subprocess.run([*install, *wanted], check=True)
        ready.write_text(str(wanted))
    return python


def output_of(python, script, *arguments, env=None):
    command = [python, HERE / script, *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | QUIET | (env or {})))


def one_pass(sides, workload):
    """A process a side. They take short turns, so that a slow spell falls on all alike."""
    with ExitStack() as stack:
        processes = {
            side: stack.enter_context(
                subprocess.Popen(
                    [python_of(side), HERE / "measure.py", side, workload],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | QUIET,
                    text=True,
                )
            )
            for side in sides
        }
        results = {}
        for _ in range(TURNS):
            for side, process in processes.items():
                print(SECONDS_A_TURN, file=process.stdin, flush=True)
                results[side] = json.loads(process.stdout.readline())
        return results


def measured(sides, workload, count):
    """Each side's median pass."""
    passes = [one_pass(sides, workload) for _ in range(count)]
    return {
        side: sorted((p[side] for p in passes), key=lambda r: r["us"])[count // 2] for side in sides
    }


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")


def peers():
    sides = ["floor", "roundtrace", *PEERS]
    for peer, packages in PEERS.items():
        show = f"import importlib.metadata as m; print(m.version({packages[0]!r}))"
        print(peer, subprocess.check_output([python_of(peer), "-c", show], text=True).strip())
    header("Added CPU a round, in µs", *sides, "Of the best peer")
    for workload, settings in COMPARED.items():
        results = measured(sides, workload, 5)
        counts = {side: result["spans"] for side, result in results.items()}
        assert min(counts.values()) == counts["roundtrace"] > 0, counts
        for key, label, scale in (("us", workload, 1), ("bytes", "↳ kB exported a run", 1000)):
            if key == "us" or settings.get("content"):
                share = results["roundtrace"][key] / min(results[peer][key] for peer in PEERS)
                row(
                    label,
                    *(f"{results[side][key] / scale:,.0f}" for side in sides),
                    f"{share:.3f}x",
                )


def parts():
    header("Where our CPU goes, in µs a round", "Our logic", "Spans and their encoding", "Metrics")
    for workload in (name for name in COMPARED if "content" not in name):
        sides = measured(["only logic", "without metrics", "roundtrace"], workload, 3)
        totals = [0, *(result["us"] for result in sides.values())]
        row(workload, *(f"{after - before:,.0f}" for before, after in pairwise(totals)))


def steps():
    shown = [name for name in COMPARED if name.startswith("OpenAI") and "content" not in name]
    results = [output_of(sys.executable, "steps.py", workload) for workload in shown]
    header("Our logic, in µs a round", *(name.partition(": ")[2] for name in shown))
    for step in results[0]:
        row(step, *(f"{result[step]:.0f}" for result in results))


def wide():
    header("Workload", "Added CPU a round, in µs", "Rounds 5-24, then the last 20, before encoding")
    for workload, settings in WIDE.items():
        result = measured(["roundtrace"], workload, 3)["roundtrace"]
        growth = f"{result['early_us']:,.0f}, then {result['late_us']:,.0f}"
        row(workload, f"{result['us']:,.0f}", growth if settings.get("rounds", 0) >= 500 else "")


def startup():
    from support.receiver import Receiver

    compileall.compile_dir(HERE.parent / "src", quiet=1)  # as pip does, unless it is editable
    header("First use, in ms", "Import", "First run", "Longest stall of the event loop")
    http, grpc = Receiver("http"), Receiver("grpc")
    for label, env in {
        "The application's providers": {},
        "Our own, over HTTP": http.env,
        "Our own, over gRPC": grpc.env,
    }.items():
        runs = [output_of(sys.executable, "startup.py", env=env) for _ in range(5)]
        row(label, *(f"{sorted(run[key] for run in runs)[2]:.0f}" for key in runs[0]))
    http.stop()
    grpc.stop()


if __name__ == "__main__":
    tables = {"peers": peers, "parts": parts, "steps": steps, "wide": wide, "startup": startup}
    for name in sys.argv[1:] or tables:
        tables[name]()
