"""Failures of undecorated tools, read from their results."""

import gzip
import json
import random
import timeit
import warnings

import pytest
from support.shared import SHARED

from roundtrace._guards.failures import has_failed

RUNS = SHARED / "trajectories"
LOG = "a line of output\n" * 5_000


def shell(*codes):
    return [
        {"stdout": "", "stderr": "", "outcome": {"type": "exit", "exit_code": code}}
        for code in codes
    ]


FAILED = [
    # Exit codes.
    "<returncode>2</returncode>\n<output>\n</output>",
    "Exit code 1\nno such branch",
    "Exit code: 127\nWall time: 0.1 seconds\nOutput:\n",
    "Chunk ID: a1\nWall time: 1 seconds\nProcess exited with code 101\nOutput:\nexit code: 0",
    "Command: make\nError: (none)\nExit Code: 2\nSignal: (none)",
    "exitcode: 1 (execution failed)\nCode output: ",
    LOG + "[Command finished with exit code 130]",
    LOG + "[The command completed with exit code -1.]",
    "Command failed with exit code 3",
    '{"output": "", "metadata": {"exit_code": 1, "duration_seconds": 0.1}}',
    json.dumps({"output": LOG, "metadata": {"exit_code": 1, "duration_seconds": 0.1}}),
    json.dumps({"returncode": 1, "output": LOG}),
    repr({"stdout": LOG, "returncode": 1}),
    shell(0, 1),
    [{"stdout": "", "stderr": "", "outcome": {"type": "timeout"}}],
    # First words.
    "Error: timed out. Call get_order again.",
    "  ERROR:\nInvalid `path` parameter",
    "**Error**: no such city",
    "Error executing tool lookup: no such order",
    "Error invoking tool 'add' with kwargs {} with error:\n a is missing",
    "Error calling tool 'add': division by zero",
    "An error occurred while running the tool.",
    "\nI encountered an error while trying to use the tool.",
    "[read_file for 'a.py'] Result:\nThe tool execution failed with the following error:",
    "Code execution failed at line 'x = y' due to: InterpreterError",
    "Tool 'search' timed out after 5 seconds.",
    "Unknown tool: serch",
    "Command read_file returned: Error: no such file",
    "Failure: the disk is full",
    "<tool_use_error>File does not exist.</tool_use_error>",
    "MCP error -32602: Invalid arguments",
    'Traceback (most recent call last):\n  File "a.py"',
    "requests.exceptions.ConnectionError: refused",
    "KeyError('city')",
    "Failed to fetch the page",
    "404 Client Error: Not Found for url",
    "HTTP/1.1 503 Service Unavailable",
    "bash: line 1: pytst: command not found",
    "1 validation error:\n```json\n[]\n```",
    "Name a city.\n\nFix the errors and try again.",
    "Not run: this call failed 4 times in a row.",
    # Objects, and what wraps them.
    {"error": "no such order"},
    {"result": {"isError": True, "content": []}},
    {"output": "Error: no such order"},
    '{"jsonrpc": "2.0", "id": 1, "error": {"code": -32601, "message": "Method not found"}}',
    '{"status": "error", "error_message": "no such city"}',
    '{"status": "failed", "reason": "busy"}',
    '{"title": "Not Found", "status": 404}',
    '{"errors": [{"message": "no such field"}], "data": null}',
    "{'city': None, 'success': False}",
    json.dumps({"error": LOG}),
    '{"type": "text", "text": "Error executing tool add"}',
    [{"type": "text", "content": "Error: no such order"}],
    [{"json": {"ok": False}}],
]
SUCCEEDED = [
    "<returncode>0</returncode>\n<output>Error: a line that grep found</output>",
    "Error: a line that grep found\n[Command finished with exit code 0]",
    "exitcode: 0 (execution succeeded)",
    {"exit_code": 0, "error": "a warning on stderr"},
    {"isError": False, "content": [{"type": "text", "text": "Error: a line of the log"}]},
    '{"status": "success", "report": "sunny"}',
    shell(0, 0),
]
UNKNOWN = [
    None,
    "",
    404,
    "Errors: 0",
    "Error: none",
    "Error handling in Python",
    "Error reporting is switched on.",
    "error.log\nerrors.py",
    "error.py:12: raise ValueError",
    "ValueError is raised for a bad value.",
    "Exit code 1 means that nothing matched.",
    "If nothing matches, grep ends with exit code 1.",
    "def main():\n    returncode = 1\n",
    "Command: sleep 9 &\nExit Code: (none)",
    "Command failed jobs are listed below.",
    "500 results",
    "The log says:\nError: disk full",
    "<error></error>",
    "x" * 287 + "\nExit code 12 means that the disk is full." + LOG,
    '{"error": null}',
    '{"error": "", "errors": []}',
    '{"estimate": 3.1, "error": 0.02}',
    '{"job": 7, "status": "failed"}',
    '{"title": "A bug report", "content": "Error: disk full"}',
    '[{"time": 1, "error": "disk full"}]',
    '{"build": {"exit_code": 1}}',
    json.dumps({"log": LOG, "build": {"exit_code": 1}}),
    [{"type": "text", "content": "Two hits."}, {"type": "text", "content": "Error: disk full"}],
]


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        pytest.param(output, verdict, id=ascii(output)[:50])
        for outputs, verdict in ((FAILED, True), (SUCCEEDED, False), (UNKNOWN, None))
        for output in outputs
    ],
)
def test_each_kind_of_result(output, verdict):
    assert has_failed(output) is verdict


def test_mangled_results_get_a_verdict_without_a_warning():
    rng = random.Random(1)
    texts = [str(output)[:200] for output in FAILED + SUCCEEDED + UNKNOWN]
    texts += ["{'a': '\\d'}", "{'a': 1if 1else 2}", "\x00\ud800", '{"a":' * 3_000]
    verdicts = set()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5_000):
            text, cut = rng.choice(texts), rng.randrange(80)
            output = text[:cut] + rng.choice(texts)[: rng.randrange(4)] + text[cut:]
            for _ in range(rng.randrange(3)):
                output = rng.choice([[output], {rng.choice(["output", "status", 1]): output}])
            verdicts.add(has_failed(output))
    assert verdicts == {True, False, None}
    assert not caught


def test_an_object_that_holds_itself_or_raises_is_unknown():
    class Broken(dict):
        def items(self):
            raise RuntimeError

    circle = {}
    circle.update(output=circle, result=circle, content=circle)
    assert has_failed(circle) is None
    assert has_failed(Broken()) is None


@pytest.mark.parametrize("unit", [" ", "a", "[{", '{"a":', "{'a': ", "\ncommand exit "])
def test_a_huge_result_is_not_read_through(unit):
    text = unit * (10_000_000 // len(unit))
    # Merely copying the text takes longer than this.
    assert min(timeit.repeat(lambda: has_failed(text), number=1, repeat=20)) < 0.0005


@pytest.mark.skipif(not RUNS.is_dir(), reason="../shared/trajectories is absent")
def test_the_failures_of_recorded_runs_are_seen():
    pairs = []
    for path in RUNS.glob("runs-*.jsonl.gz"):
        with gzip.open(path, "rt") as lines:
            pairs += [
                (message["failed"], has_failed(message["content"]) is True)
                for line in lines
                for message in json.loads(line)["messages"]
                if message.get("failed") is not None
            ]
    right = pairs.count((True, True))
    assert right / (right + pairs.count((True, False))) >= 0.9
    assert right / (right + pairs.count((False, True))) >= 0.99
