"""A renamed private attribute costs us telemetry and nothing else, and `doctor` notices."""

import json
from pathlib import Path

import anthropic
import pytest
from support.receiver import run_program
from support.wire import Turn, calling

RENAME = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from support.renaming import rename
changed = rename(*RENAMED)
"""

LOOPS = """
import json, roundtrace
from support.clients import Clients
from support.loops import make_loop

clients, histories = Clients(URL), []
with roundtrace.testing.capture() as captured:
    for is_async in False, True:
        for stream in False, True:
            loop = make_loop(clients, LOOP, stream=stream, is_async=is_async)
            with roundtrace.run("sturdy", max_tool_rounds=3):
                histories.append(len(clients.run(loop.run(lambda *_: "found"))))
clients.close()
assert changed, "nothing was renamed"
tokens = captured.total("gen_ai.client.inference.usage.input_tokens")
print(json.dumps([histories, tokens]), flush=True)

from roundtrace._cli.main import main
main(["doctor"])
"""
SDK_TRACES = hasattr(anthropic.Anthropic, "open_telemetry")


@pytest.mark.parametrize(
    ("package", "name", "loop", "distribution"),
    [
        ("openai", "_iterator", "chat", "openai"),
        ("openai", "__stream__", "chat", None),
        ("openai", "json_data", "chat", None),  # The hook on httpx sees these calls then.
        ("openai", "post_parser", "chat", None),
        ("openai", "SyncAPIClient", "chat", None),
        ("anthropic", "_iterator", "messages", "anthropic"),
        ("anthropic", "extra_json", "messages", "anthropic"),
        *[("anthropic", "_open_telemetry", "messages", "anthropic")] * SDK_TRACES,
        *[("anthropic", "_tracer", "messages", "anthropic")] * SDK_TRACES,
        ("google.genai", "_http_options", "gemini", "google-genai"),
        (("botocore", "aiobotocore"), "_parse_event", "converse", "botocore"),
        (("botocore", "aiobotocore"), "_event_generator", "converse", "botocore"),
        (("botocore", "aiobotocore"), "_create_raw_event_generator", "converse", "aiobotocore"),
        (("botocore", "aiobotocore"), "_make_api_call", "converse", "botocore"),
    ],
)
def test_in_a_providers_sdk(package, name, loop, distribution, model):
    """`distribution` is the one that `doctor` must flag; None if nothing is lost."""
    model.plays(lambda request: calling() if len(request.history) == 1 else Turn())
    source = f"RENAMED, URL, LOOP = {(package, name), model.url, loop}" + RENAME + LOOPS
    result, *report = run_program(source, faults=True).stdout.splitlines()
    histories, tokens = json.loads(result)
    assert (histories, len(model.requests)) == ([4] * 4, 8)
    flagged = [line.split()[0] for line in report if "NOT hooked" in line]
    assert distribution in flagged if distribution else (flagged, tokens) == ([], 800)


@pytest.mark.parametrize(
    "name", ["_ProxyMeterProvider", "_preferred_temporality", "_preferred_aggregation", "_client"]
)
@pytest.mark.parametrize("receiver", ["http", "grpc"], indirect=True)
def test_in_opentelemetry(name, receiver):
    rest = "import roundtrace\nroundtrace.agent(lambda: 1)()\nprint(roundtrace.flush())"
    receiver.rejected_spans = 1
    source = f"RENAMED = 'opentelemetry', {name!r}" + RENAME + rest
    assert run_program(source, env=receiver.env).stdout == "False\n"
    assert (len(receiver.spans), receiver.total("roundtrace.runs")) == (1, 1)
