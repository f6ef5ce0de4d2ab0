"""Real servers serve runs while the OTLP endpoint is stuck, and then get SIGTERM."""

import os
import signal
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
from support.receiver import run_program, started
from support.wire import Turn, calling

RUNS = 8
KILLED = -signal.SIGTERM
UVICORN = "uvicorn deployed:asgi --port {port}"
GUNICORN = "gunicorn --workers 2 --bind 127.0.0.1:{port}"
# The command, the start of each request's path, and the exit status that it has without us.
SERVERS = {
    "uvicorn": (UVICORN, "", KILLED),
    "uvicorn, runs on threads": (UVICORN, "thread", KILLED),
    "uvicorn with workers": (f"{UVICORN} --workers 2 --timeout-worker-healthcheck 60", "", 0),
    "gunicorn": (f"{GUNICORN} deployed:wsgi", "", 0),
    "gunicorn with gevent": (f"{GUNICORN} -k gevent deployed:wsgi", "", 0),
    "gunicorn with uvicorn": (f"{GUNICORN} -k uvicorn_worker.UvicornWorker deployed:asgi", "", 0),
    "hypercorn": ("hypercorn deployed:asgi --bind 127.0.0.1:{port} --graceful-timeout 30", "", 0),
}
WORKERS = {
    "plain": "from deployed import agent; [agent(str(n)) for n in range({runs})]",
    "gevent": """
from gevent import joinall, monkey, spawn; monkey.patch_all()
from deployed import agent
joinall([spawn(agent, str(n)) for n in range({runs})], raise_error=True)""",
    "gevent, with real threads": """
from gevent import monkey; monkey.patch_all(thread=False)
from deployed import agent
[agent(str(n)) for n in range({runs})]""",
    "process pool": """
from deployed import agent; import multiprocessing
pool = multiprocessing.get_context("fork").Pool(2)
pool.map(agent, map(str, range({runs})), 1)""",
    "spawned executor": """
from deployed import agent; import concurrent.futures, multiprocessing
pool = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
list(pool.map(agent, map(str, range({runs}))))""",
}


@pytest.fixture
def env(receiver, tmp_path):
    receiver.open.clear()
    yield receiver.env | {
        "PYTHONPATH": str(Path(__file__).parent),
        "HOME": str(tmp_path),
        "OTEL_EXPORTER_OTLP_TIMEOUT": "300",
        "OTEL_METRIC_EXPORT_INTERVAL": "300000",
        # Exports are under way while runs are served, and some spans still wait at the end.
        "OTEL_BSP_SCHEDULE_DELAY": "300000",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "7",
    }
    receiver.open.set()


def two_rounds(request):
    return calling() if len(request.history) == 1 else Turn()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def accepts_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def check_exact(runs, model, receiver):
    assert len({request.raw for request in model.requests}) == len(model.requests) == 2 * runs
    assert len({span.span_id for span in receiver.spans}) == len(receiver.spans)
    assert Counter(span.name for span in receiver.spans) == {
        "invoke_agent served": runs,
        "chat gpt-4o": 2 * runs,
        "execute_tool search": runs,
    }
    assert receiver.total("roundtrace.runs") == runs
    assert receiver.total("gen_ai.client.inference.usage.input_tokens") == 200 * runs


def cases(kinds):
    with_grpc = [
        kind for kind in kinds if kind.endswith("gevent") or kind in ("uvicorn", "process pool")
    ]
    both = [(kind, "http") for kind in kinds] + [(kind, "grpc") for kind in with_grpc]
    return pytest.mark.parametrize(("kind", "receiver"), both, indirect=["receiver"])


@cases(SERVERS)
def test_a_rolling_deploy(kind, receiver, env, model):
    def play(request):
        if "last" in request.text:
            in_flight.set()
            terminated.wait(60)
        return two_rounds(request)

    def get(name):
        return httpx2.get(f"http://127.0.0.1:{port}/{path}{name}", timeout=60).text

    command, path, status = SERVERS[kind]
    in_flight, terminated = threading.Event(), threading.Event()
    model.plays(play)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [sys.executable, "-m", *command.format(port=port).split()]
    launch = f"import os; os.execv({sys.executable!r}, {arguments})"
    with started(launch, env) as server, ThreadPoolExecutor(RUNS) as browsers:
        eventually(lambda: accepts_connections(port))
        assert list(browsers.map(get, range(RUNS))) == ["Done."] * RUNS
        eventually(lambda: receiver.arrivals)
        last = browsers.submit(get, "last")
        assert in_flight.wait(60)
        receiver.open.set()
        server.terminate()
        time.sleep(0.5)  # so that the last run ends during the shutdown
        terminated.set()
        assert last.result() == "Done."
        assert server.wait(60) == status
        assert "escaped" not in server.stdout.read()
    check_exact(RUNS + 1, model, receiver)


@cases(WORKERS)
def test_a_worker(kind, receiver, env, model):
    model.plays(two_rounds)
    source = WORKERS[kind].format(runs=RUNS)
    source += "\nimport time; print('ready', flush=True); time.sleep(100)"
    with started(source, env) as worker:
        assert worker.stdout.readline() == "ready\n"
        receiver.open.set()
        os.killpg(worker.pid, signal.SIGTERM)  # as systemd does
        assert worker.wait(60) == KILLED
        assert worker.stdout.read() == ""  # It ends when the last child has.
    check_exact(RUNS, model, receiver)


def test_doctor_tries_every_hook_without_leaving_the_machine(receiver):
    source = """
        import sys
        def refuse(event, arguments):
            if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
                print("called out")
                raise OSError
        sys.addaudithook(refuse)
        sys.argv[1:] = ["doctor"]
        import roundtrace.__main__
    """
    report = run_program(source, env=receiver.env).stdout
    assert (report.count(": hooked"), "called out" in report) == (15, False)


def test_the_first_run_needs_no_thread_pool_where_gevent_has_broken_those(receiver):
    source = """
        from gevent import monkey; monkey.patch_all(thread=False)
        import roundtrace
        with roundtrace.run("first") as run, run.round(provider="acme"):
            pass
    """
    done = run_program(source, env=receiver.env | {"OTEL_SERVICE_NAME": "shop"})
    assert done.stderr == ""
    assert "shop" in str(receiver.trace_requests[0].resource_spans[0].resource)
