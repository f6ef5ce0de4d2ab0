"""SIGTERM loses nothing, and ends the program as it would have without us."""

import os
import shutil
import signal
import subprocess
import textwrap
import time
from pathlib import Path

import pytest
from support.receiver import started

PRELUDE = """
import os, signal, sys, threading, time, roundtrace

@roundtrace.agent
def work(then=lambda: None):
    with roundtrace.current_run().round(provider="acme") as round_:
        round_.finish(usage=roundtrace.Usage(10, 2))
    then()

def ready():
    print("ready", flush=True)

def wait():
    ready()
    time.sleep(100)
"""
KILLED = -signal.SIGTERM


def terminated(source, receiver):
    """The exit status, and what the program printed after it was ready."""
    # Nothing may leave on a timer.
    env = receiver.env | dict.fromkeys(
        ("OTEL_BSP_SCHEDULE_DELAY", "OTEL_METRIC_EXPORT_INTERVAL"), "300000"
    )
    with started(PRELUDE + textwrap.dedent(source), env) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        output = process.stdout.read()
        return process.wait(60), output


WORKERS = {
    "idle": ("work(), work(), wait()", KILLED, ""),
    "inside a run": ("work(), work(wait)", KILLED, ""),
    "runs only on a thread": (
        "threading.Thread(target=lambda: (work(), work(wait))).start(), time.sleep(100)",
        KILLED,
        "",
    ),
    "runs on a thread, and the main thread would go on": (
        """
        thread = threading.Thread(target=lambda: (work(), work()))
        thread.start(), thread.join(), ready()
        time.sleep(0.3), print("went on", flush=True), os._exit(0)
        """,
        KILLED,
        "",
    ),
    "slow in code that holds a lock, and the main thread would go on": (
        """
        import logging
        logging.getLogger("slow").addFilter(lambda _: ready() or time.sleep(0.2))
        work(), work(), logging.getLogger("slow").error("dropped")
        print("went on", flush=True), os._exit(0)
        """,
        KILLED,
        "",
    ),
    "inside our own flush, with one of its locks": (
        """
        def wait_with_the_lock(frame, event, _):
            if frame.f_code.co_name == "notify_all":
                sys.setprofile(None), ready(), time.sleep(0.2)
        work(), work(), sys.setprofile(wait_with_the_lock)
        roundtrace.flush(), time.sleep(100)
        """,
        KILLED,
        "",
    ),
    "a default timeout for sockets": (
        "import socket; socket.setdefaulttimeout(0.05); work(), work(), time.sleep(0.2), wait()",
        KILLED,
        "",
    ),
    "descriptors closed and used again": (
        """
        roundtrace.setup(), os.closerange(3, 1024)
        copies = [os.dup(1) for _ in range(10)]
        work(), work(), time.sleep(0.2), wait()
        """,
        KILLED,
        "",
    ),
    "blocked, and then a fork": (
        """
        work(), work(), signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.fork() or os._exit(0)
        assert signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM]) == {signal.SIGTERM}
        wait()
        """,
        KILLED,
        "",
    ),
    "waiting in C": (
        """
        import ctypes
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        work(), work(), libc.pthread_mutex_lock(mutex), ready()
        libc.pthread_mutex_lock(mutex)
        """,
        KILLED,
        "",
    ),
    "a handler set before": (
        """
        signal.signal(signal.SIGTERM, own := lambda *_: sys.exit(3))
        work(), work()
        assert signal.getsignal(signal.SIGTERM) is own
        wait()
        """,
        3,
        "",
    ),
    "a handler set later, if there is none": (
        """
        work(), work()
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(3)) is signal.SIG_DFL
        wait()
        """,
        3,
        "",
    ),
    "a handler that calls the earlier one": (
        """
        from signal import signal as set_handler
        def own(*arguments):
            if callable(earlier):
                return earlier(*arguments)
            set_handler(signal.SIGTERM, signal.SIG_DFL), signal.raise_signal(signal.SIGTERM)
        work(), work()
        earlier = set_handler(signal.SIGTERM, own)
        wait()
        """,
        KILLED,
        "",
    ),
    "a handler that ends by the default": (
        """
        def own(*_):
            work()
            print("cleaned up", flush=True)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)
            print("still here", flush=True)
        signal.signal(signal.SIGTERM, own)
        work(), wait()
        """,
        KILLED,
        "cleaned up\n",
    ),
    "ignored": (
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        work(), ready(), time.sleep(0.5), work()
        """,
        0,
        "",
    ),
    "collected with sigwait": (
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        work(), ready(), signal.sigwait([signal.SIGTERM]), work()
        """,
        0,
        "",
    ),
    "the application's providers": (
        """
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        work(), work(wait)
        """,
        KILLED,
        "",
    ),
    "children that are ended at once": (
        """
        work()
        for _ in range(20):
            if (child := os.fork()) == 0:
                time.sleep(30), os._exit(1)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        work(), wait()
        """,
        KILLED,
        "",
    ),
}


@pytest.mark.parametrize("kind", WORKERS)
def test_a_plain_worker(kind, receiver):
    source, status, output = WORKERS[kind]
    receiver.delay = 0.6 * ("would go on" in kind)
    assert terminated(source, receiver) == (status, output)
    assert sorted(span.name for span in receiver.spans) == ["chat"] * 2 + ["invoke_agent work"] * 2
    assert (receiver.total("roundtrace.runs"), receiver.total("roundtrace.rounds")) == (2, 2)


@pytest.mark.parametrize("attempt", range(3))
def test_a_busy_worker_is_stopped_between_our_steps(attempt, receiver):
    source = """
        work(), ready()
        while True:
            work(), os.write(1, b".")
    """
    status, finished = terminated(source, receiver)
    names = [span.name for span in receiver.spans]
    assert status == KILLED
    assert names.count("chat") == receiver.total("roundtrace.rounds")
    assert names.count("invoke_agent work") == receiver.total("roundtrace.runs")
    assert receiver.total("roundtrace.runs") - len(finished) in (1, 2)


def test_a_hanging_endpoint_does_not_keep_the_process(receiver):
    receiver.open.clear()
    receiver.env["OTEL_EXPORTER_OTLP_TIMEOUT"] = "300"
    assert terminated("work(wait)", receiver) == (KILLED, "")
    receiver.open.set()


def test_a_pools_workers_flush_after_each_run_where_sigterm_cannot_be_caught(receiver):
    source = """
        import faulthandler, multiprocessing
        del faulthandler.register  # as on Windows
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(work, [int])
            os.kill(pool.apply(os.getpid), signal.SIGKILL)
            ready(), os._exit(0)
    """
    with started(PRELUDE + textwrap.dedent(source), receiver.env) as process:
        assert process.stdout.readline() == "ready\n"
    assert (len(receiver.spans), receiver.total("roundtrace.runs")) == (2, 1)


def test_the_watching_thread_never_takes_the_signal(receiver):
    """While that thread starts it has no Python state, and a signal that it took would be lost."""
    source = """
        from roundtrace._export import sigterm
        def watch(_):
            print(signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []), flush=True)
        sigterm._Watcher._watch = watch
        work(), input()
    """
    with started(PRELUDE + textwrap.dedent(source), receiver.env) as process:
        assert process.stdout.readline() == "True\n"


AS_FIRST_PROCESS = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]


def test_a_containers_first_process_lives_on_and_exports_each_run(receiver):
    probe = shutil.which("unshare") and subprocess.run([*AS_FIRST_PROCESS, "true"], check=False)
    if not probe or probe.returncode:
        pytest.skip("this machine has no process namespaces")
    source = PRELUDE + "work(), ready(), input(), work(), input()"
    env = receiver.env | {"OTEL_METRIC_EXPORT_INTERVAL": "300000"}
    with started(source, env, AS_FIRST_PROCESS) as process:
        assert process.stdout.readline() == "ready\n"
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        os.kill(int(children.read_text()), signal.SIGTERM)
        for runs in 1, 2:
            deadline = time.monotonic() + 30
            while receiver.total("roundtrace.runs") < runs and time.monotonic() < deadline:
                time.sleep(0.05)
            assert receiver.total("roundtrace.runs") == runs
            print(file=process.stdin, flush=True)
        assert process.wait(60) == 0
