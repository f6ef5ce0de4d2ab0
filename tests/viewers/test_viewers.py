"""A real Phoenix and a real MLflow show our messages, tools, tokens and cost."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
from stack.servers import eventually, free_addresses
from support.receiver import run_python

QUESTION, ANSWER = "Where is my order?", "Your order ships tomorrow."
ROUNDS = 27  # The demo's seven runs and their sub-agent.


@contextmanager
def serving(viewer, arguments, env, folder, ready):
    program = Path(os.environ["VIEWERS_DIR"]) / viewer / "bin" / viewer
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [program, *arguments],
            cwd=folder,
            env=os.environ | env,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as server,
    ):
        try:
            eventually(lambda: server.poll() is not None or httpx2.get(ready).is_success, 180)
            assert server.poll() is None, (folder / "log").read_text()
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def send_the_demo(url, **env):
    env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_METRICS_EXPORTER": "none"}
    run_python("-m", "roundtrace", "doctor", env=env)
    env["OTEL_INSTRUMENTATION_GENAI_CAPTURE_CONTENT"] = "SPAN_ONLY"
    run_python("-m", "roundtrace", "demo", env=env)


@pytest.fixture(scope="module")
def phoenix(tmp_path_factory):
    folder, (address,) = tmp_path_factory.mktemp("phoenix"), free_addresses("ui").values()
    env = {
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_PORT": address.partition(":")[2],
        "PHOENIX_WORKING_DIR": str(folder),
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
        "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
    }
    with serving("phoenix", ["serve"], env, folder, f"http://{address}/healthz"):
        send_the_demo(f"http://{address}")
        yield f"http://{address}"


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    folder, (address,) = tmp_path_factory.mktemp("mlflow"), free_addresses("ui").values()
    arguments = ["server", "--host", "127.0.0.1", "--port", address.partition(":")[2], "-w", "1"]
    env = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with serving("mlflow", arguments, env, folder, f"http://{address}/health"):
        send_the_demo(f"http://{address}", OTEL_EXPORTER_OTLP_HEADERS="x-mlflow-experiment-id=0")
        yield f"http://{address}"


SPANS = """{ projects(first: 1) { edges { node { spans(first: 500) { edges { node {
  name spanKind attributes tokenCountTotal costSummary { total { cost } }
  input { value } output { value }
} } } } } } }"""


def test_phoenix(phoenix):
    def all_spans():
        projects = httpx2.post(f"{phoenix}/graphql", json={"query": SPANS}).json()["data"]
        found = [
            edge["node"] for edge in projects["projects"]["edges"][0]["node"]["spans"]["edges"]
        ]
        priced = [span for span in found if span["costSummary"]]
        return len(priced) >= ROUNDS - 1 and found

    spans = eventually(all_spans)
    rounds = [span for span in spans if span["spanKind"] == "llm"]
    assert len(rounds) == ROUNDS
    for span in rounds:
        attributes = json.loads(span["attributes"])
        assert attributes["llm"]["input_messages"][0]["message"]
        if cost := attributes["roundtrace"]["round"].get("cost_usd"):  # One round is cancelled.
            assert attributes["llm"]["output_messages"][0]["message"]
            assert span["tokenCountTotal"] > 1200
            assert span["costSummary"]["total"]["cost"] == pytest.approx(cost)
    (run,) = [span for span in spans if span["name"] == "invoke_agent healthy"]
    assert (run["input"]["value"], run["output"]["value"]) == (QUESTION, ANSWER)
    tools = [span for span in spans if span["name"] == "execute_tool search"]
    for span in tools:
        assert "query" in json.loads(span["attributes"])["tool"]["parameters"]
        assert "Three articles" in span["output"]["value"]
    assert {span["spanKind"] for span in tools} == {"tool"}


def test_mlflow(mlflow):
    api = f"{mlflow}/api/3.0/mlflow/traces"
    place = {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": "0"}}
    listed = httpx2.post(f"{api}/search", json={"locations": [place]}).json()["traces"]
    (run,) = [trace for trace in listed if ANSWER in trace.get("response_preview", "")]
    assert QUESTION in run["request_preview"]
    totals = {
        key: json.loads(run["trace_metadata"][f"mlflow.trace.{key}"])
        for key in ("tokenUsage", "cost")
    }
    assert totals["tokenUsage"]["input_tokens"] > 2400
    assert totals["cost"]["total_cost"] == pytest.approx(0.0062, rel=0.05)
    spans = httpx2.get(f"{api}/get", params={"trace_id": run["trace_id"]}).json()["trace"]["spans"]
    shown = [{a["key"]: json.dumps(a["value"]) for a in span["attributes"]} for span in spans]
    assert len(shown) == 5
    assert all({"mlflow.spanInputs", "mlflow.spanOutputs"} <= span.keys() for span in shown)
