import json
from pathlib import Path

import pytest
from stack.servers import Stack
from support.receiver import run_python


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    started = Stack(tmp_path_factory.mktemp("stack"))
    try:
        started.start()
        yield started
    finally:
        started.close()


@pytest.fixture(scope="session")
def send():
    def from_a_new_process(env, service, **runs):
        arguments = [f"{kind}={number}" for kind, number in runs.items()]
        done = run_python(
            Path(__file__).with_name("send.py"),
            *arguments,
            env=env | {"OTEL_SERVICE_NAME": service},
        )
        return json.loads(done.stdout)

    return from_a_new_process


def pytest_terminal_summary(terminalreporter):
    if terminalreporter.stats.get("skipped"):
        pytest.exit("a stack test was skipped", returncode=1)
