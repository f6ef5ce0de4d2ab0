"""What the Collector has accepted is not lost."""

import re
import time

from stack.servers import PROJECT, Stack, eventually


def test_back_ends_down_and_the_collector_killed_meanwhile(stack, send):
    sent = [send(stack.env, "shop", healthy=3)]
    stack.stop("jaeger", "prometheus")
    sent.append(send(stack.env, "shop", healthy=5, refusing=2))
    time.sleep(5)  # the Collector is retrying when it dies
    stack.stop("otelcol", kill=True)
    stack.start("otelcol")
    sent.append(send(stack.env, "shop", looping=2))
    stack.stop("otelcol")
    stack.start("otelcol", "jaeger", "prometheus")

    def arrived():
        spans = {
            span["spanID"]: span["operationName"]
            for trace in stack.traces("shop")
            for span in trace["spans"]
        }
        return {
            "runs": list(spans.values()).count("invoke_agent support"),
            "rounds": list(spans.values()).count("chat gpt-4o"),
            "input_tokens": stack.value("gen_ai_client_inference_usage_input_tokens_total"),
        }

    expected = {
        name: sum(totals[name] for totals in sent) for name in ("runs", "rounds", "input_tokens")
    }
    eventually(lambda: arrived() == expected, 90)
    assert stack.value("roundtrace_rounds_total") == expected["rounds"]


def test_the_documented_sampling_keeps_every_troubled_run(tmp_path, send):
    (snippet,) = re.findall(
        r"```yaml\n(processors:.*?)```", (PROJECT / "docs/scaling.md").read_text(), re.DOTALL
    )
    for shipped, quick in (
        ("decision_wait: 300s", "decision_wait: 2s"),
        ("percentage: 10", "percentage: 0"),
    ):
        assert shipped in snippet
        snippet = snippet.replace(shipped, quick)
    (tmp_path / "sampling.yaml").write_text(snippet)
    stack = Stack(tmp_path, tmp_path / "sampling.yaml")
    try:
        stack.start("jaeger", "prometheus", "otelcol")
        send(stack.env, "shop", healthy=10)
        send(stack.env, "shop", refusing=1, looping=1, endless=1, overloaded=1)
        eventually(lambda: len(stack.traces("shop")) == 4)
        assert not stack.traces("shop", {"roundtrace.run.rounds": "2"})
        eventually(lambda: stack.value("roundtrace_runs_total") == 14)
    finally:
        stack.close()
