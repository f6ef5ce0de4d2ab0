"""Where telemetry goes, each case in a process of its own."""

import json
import textwrap

import pytest
from support.examples import provider_environment
from support.receiver import run_program, started

from roundtrace._export.destination import destination

AGENT = """
import roundtrace

@roundtrace.agent
def work(rounds=1, text="Hi"):
    for _ in range(rounds):
        with roundtrace.current_run().round(provider="acme", model="m1", input=text) as round_:
            round_.finish(usage=roundtrace.Usage(10, 2))
    return roundtrace.current_run().usage.input_tokens
"""
BOTH_PROTOCOLS = pytest.mark.parametrize("receiver", ["http", "grpc"], indirect=True)


def program(rest, **settings):
    lines = [line.removeprefix(" " * 8) for line in rest.splitlines()]
    return run_program(AGENT + "\n".join(lines), **settings)


@BOTH_PROTOCOLS
def test_the_decorator_and_one_variable_are_enough(receiver, model):
    source = """
        import roundtrace

        @roundtrace.agent
        def ask():
            import openai  # only now, after the hooks went in
            client = openai.OpenAI()
            client.chat.completions.create(model="gpt-4o", messages=[])
            return client.chat.completions.create(model="gpt-4o", messages=[], stream=True)

        left_open = ask()
    """
    done = run_program(source, env=receiver.env | provider_environment(model.url))
    assert done.stdout + done.stderr == ""
    assert sorted(span.name for span in receiver.spans) == [
        "chat gpt-4o",
        "chat gpt-4o",
        "invoke_agent ask",
    ]
    assert receiver.total("roundtrace.rounds") == 2
    assert receiver.total("gen_ai.client.inference.usage.input_tokens") == 100


def test_importing_touches_nothing():
    source = """
        import sys, threading
        import opentelemetry.trace  # Its older versions add an import finder of their own.
        from concurrent.futures import ThreadPoolExecutor
        submit, finders = ThreadPoolExecutor.submit, list(sys.meta_path)
        import roundtrace
        roundtrace.agent(print)
        heavy = ("openai", "anthropic", "google.genai", "botocore")
        heavy += ("genai_prices", "rich", "grpc", "opentelemetry.sdk")
        print([name for name in heavy if name in sys.modules], threading.active_count())
        print(ThreadPoolExecutor.submit is submit, sys.meta_path == finders)
    """
    assert run_program(source).stdout == "[] 1\nTrue True\n"


def test_with_nowhere_to_send_there_is_one_hint_and_usage_still_works():
    done = program("print(work(), work(2))")
    assert done.stdout == "10 20\n"
    (line,) = done.stderr.splitlines()
    assert "OTEL_EXPORTER_OTLP_ENDPOINT" in line


def test_the_applications_providers_win_even_if_set_later(receiver):
    rest = """
        from opentelemetry import metrics, trace
        from roundtrace.testing import ALWAYS_ON, Captured
        work()
        own = Captured(ALWAYS_ON)
        trace.set_tracer_provider(own.tracer_provider)
        metrics.set_meter_provider(own.meter_provider)
        work(3)
        print(len(own.rounds), own.total("roundtrace.rounds"))
    """
    done = program(rest, env=receiver.env)
    assert (done.stdout, done.stderr) == ("3 3\n", "")
    assert (len(receiver.spans), receiver.total("roundtrace.rounds")) == (2, 1)


def test_an_application_with_only_a_tracer_provider_still_gets_metrics(receiver):
    rest = """
        from opentelemetry import trace
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        shop = Resource.create({"service.name": "shop"})
        trace.set_tracer_provider(TracerProvider(resource=shop))
        work()
    """
    program(rest, env=receiver.env)
    assert (receiver.spans, receiver.total("roundtrace.rounds")) == ([], 1)
    assert "shop" in str(receiver.metric_requests[0].resource_metrics[0].resource)


@pytest.mark.parametrize("detectors", ["", "process"])
def test_our_resource_has_what_the_sdk_would_give_it(detectors, receiver):
    source = """
        import json, roundtrace
        from opentelemetry.sdk.resources import Resource
        roundtrace.agent(lambda: 1)()
        print(json.dumps(dict(Resource.create().attributes)))
    """
    env = {
        "OTEL_RESOURCE_ATTRIBUTES": "team=a%20b",
        "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": detectors,
    }
    done = run_program(source, env=receiver.env | {k: v for k, v in env.items() if v})
    sent = receiver.trace_requests[0].resource_spans[0].resource.attributes
    ours, expected = {each.key: each.value.string_value for each in sent}, json.loads(done.stdout)
    assert {*expected, "service.instance.id"} == set(ours)
    assert ("process.pid" in ours, ours["team"]) == (bool(detectors), "a b")
    for name in "telemetry.sdk.version", "telemetry.sdk.name", "telemetry.sdk.language":
        assert ours[name] == expected[name]
    assert ours["service.name"].startswith("unknown_service")


def test_setup_twice_with_an_endpoint_and_the_console(receiver):
    setup = f"roundtrace.setup(endpoint={receiver.url!r}, service_name='shop', console=True)\n"
    done = program(f"{setup}work()\n{setup}work()")
    assert (done.stdout, done.stderr.count("work  1 round")) == ("", 2)
    assert (len(receiver.spans), receiver.total("roundtrace.runs")) == (4, 2)
    assert "shop" in str(receiver.trace_requests[0].resource_spans[0].resource)


def test_a_bad_variable_is_logged_by_a_run_and_raised_by_setup():
    done = program(
        "print(work(), flush=True)\nroundtrace.setup()",
        env={"OTEL_EXPORTER_OTLP_ENDPOINT": "ftp://x"},
        check=False,
    )
    assert done.stdout == "10\n"
    assert "roundtrace exports no traces: the OTLP endpoint must start with http" in done.stderr
    assert "ValueError: the OTLP endpoint must start with http" in done.stderr


def test_an_sdk_without_the_interception_point_is_logged_once_and_left_alone():
    rest = """
        import sys, types
        sys.modules["anthropic._base_client"] = module = types.ModuleType("anthropic._base_client")
        module.BaseClient = module.SyncAPIClient = type("Client", (), {})
        print(work(), work())
    """
    done = program(rest)
    assert done.stdout == "10 10\n"
    assert done.stderr.count("anthropic._base_client.SyncAPIClient.request") == 1


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            {"ENDPOINT": "http://localhost:4318"},
            ("http/protobuf", "http://localhost:4318/v1/traces"),
        ),
        (
            {"ENDPOINT": ' "http://localhost:4318/" '},
            ("http/protobuf", "http://localhost:4318/v1/traces"),
        ),
        ({"ENDPOINT": "localhost:4318"}, ("http/protobuf", "http://localhost:4318/v1/traces")),
        (
            {"ENDPOINT": "https://host/otlp/v1/traces"},
            ("http/protobuf", "https://host/otlp/v1/traces"),
        ),
        ({"ENDPOINT": "http://host:4317"}, ("grpc", "http://host:4317")),
        ({"ENDPOINT": "localhost:4317"}, ("grpc", "http://localhost:4317")),
        ({"ENDPOINT": "host:4317"}, ("grpc", "host:4317")),
        ({"ENDPOINT": "https://host", "PROTOCOL": "GRPC"}, ("grpc", "https://host")),
        (
            {"ENDPOINT": "http://a:4317", "TRACES_ENDPOINT": "http://b/in"},
            ("http/protobuf", "http://b/in"),
        ),
        ({"ENDPOINT": ""}, None),
        ({"METRICS_ENDPOINT": "http://b/in"}, None),
    ],
)
def test_the_spellings_of_an_endpoint(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    assert destination("traces") == (expected and (*expected, None))


@BOTH_PROTOCOLS
def test_no_batch_is_rejected_for_its_size(receiver):
    rest = """
        with roundtrace.defaults(capture_content=True):
            with roundtrace.run("huge"):
                roundtrace.tool(lambda: "x " * 5_000_000)()
            work(1, "x " * 5_000_000)
            for _ in range(100):
                work(1, ["é " * 9_000] * 20)
    """
    program(rest, env=receiver.env)
    assert len(receiver.spans) == 204
    assert sum(request.ByteSize() for request in receiver.trace_requests) > 16 * 1024 * 1024


def test_a_burst_loses_no_span(receiver):
    done = program("for _ in range(500): work(20)", env=receiver.env)
    assert (len(receiver.spans), receiver.total("roundtrace.rounds"), done.stderr) == (
        10_500,
        10_000,
        "",
    )


def test_flush_for_a_process_that_is_frozen_or_killed(receiver):
    done = program(
        "import os\nwork()\nprint(roundtrace.flush(), flush=True)\nos._exit(0)", env=receiver.env
    )
    assert (done.stdout, len(receiver.spans), receiver.total("roundtrace.runs")) == ("True\n", 2, 1)


@pytest.mark.parametrize("trouble", ["down", "hanging", 429, 500])
def test_a_troubled_collector_changes_no_result_and_the_loss_is_logged(trouble, receiver):
    receiver.status = trouble if isinstance(trouble, int) else 200
    receiver.delay = 600 if trouble == "hanging" else 0
    if trouble == "down":
        receiver.stop()
    # The exporter would wait 300 s by itself, far beyond the limit on this process.
    env = receiver.env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "300"}
    done = program("print(work(3), roundtrace.flush(0.5))", env=env, timeout=60)
    assert done.stdout == "30 False\n"
    assert "roundtrace lost telemetry" in done.stderr or "roundtrace is losing spans" in done.stderr


FORKS = {
    "fork": """
        import os, sys
        for _ in range(2):
            if (child := os.fork()) == 0:
                work(2), work(2)
                sys.exit()
            os.waitpid(child, 0)
    """,
    "process": """
        import multiprocessing
        for _ in range(4):
            child = multiprocessing.get_context("fork").Process(target=work, args=(2,))
            child.start()
            child.join()
    """,
    "pool": """
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, [2] * 4)
    """,
    "pool inside a run": """
        import multiprocessing
        with roundtrace.run("batch"), multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, [2] * 4)
    """,
    "executor": """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
            list(pool.map(work, [2] * 4))
    """,
}


@BOTH_PROTOCOLS
@pytest.mark.parametrize("kind", FORKS)
def test_forked_workers_count_once_and_flush(kind, receiver):
    program("work(5)\nroundtrace.flush()\nwork(1)" + FORKS[kind], env=receiver.env)
    assert receiver.total("roundtrace.rounds") == 14
    assert (
        len({span.span_id for span in receiver.spans})
        == len(receiver.spans)
        == 20 + ("run" in kind)
    )


def test_an_endpoint_that_is_set_after_the_first_run(receiver):
    program(f"import os\nwork()\nos.environ.update({receiver.env})\nwork()")
    assert len(receiver.spans) == 2


def test_flush_owns_up_to_an_earlier_loss(receiver):
    receiver.status = 400
    env = receiver.env | {"OTEL_BSP_SCHEDULE_DELAY": "10", "OTEL_METRICS_EXPORTER": "none"}
    done = program(
        "import time\nwork()\ntime.sleep(1)\nprint(roundtrace.flush(), roundtrace.flush())", env=env
    )
    assert done.stdout == "False True\n"


def test_no_sdk_finds_httpx2_half_imported_by_our_thread():
    source = """
        import sys, threading
        def note(event, arguments):
            if event == "import" and arguments[0] == "httpx2._api":
                print(threading.current_thread().name)
        sys.addaudithook(note)
        work()
    """
    assert program(source).stdout == "MainThread\n"


@BOTH_PROTOCOLS
def test_the_first_async_run_imports_its_exporters_off_the_event_loop(receiver):
    source = """
        import asyncio, sys, threading
        def note(event, arguments):
            if event == "import" and arguments[0] == "opentelemetry.sdk.metrics._internal":
                print(threading.current_thread().name)
        sys.addaudithook(note)
        asyncio.run(roundtrace.agent(asyncio.sleep)(0))
    """
    assert program(source, env=receiver.env).stdout == "roundtrace-loading\n"
    assert [span.name for span in receiver.spans] == ["invoke_agent sleep"]


def test_prices_load_without_the_applications_executor():
    source = """
        import asyncio, roundtrace

        async def main():
            await asyncio.get_running_loop().shutdown_default_executor()
            async with roundtrace.run("first") as run:
                async with run.round(provider="openai", model="gpt-4o") as round_:
                    round_.finish(usage=roundtrace.Usage(1_000_000, 0))
            print(run.cost)

        asyncio.run(main())
    """
    assert run_program(source).stdout == "2.5\n"


@BOTH_PROTOCOLS
def test_an_endpoint_for_traces_only_is_told_once_and_is_no_loss(receiver):
    receiver.unknown_signals = ["metrics"]
    done = program("for _ in range(3): print(work(), roundtrace.flush())", env=receiver.env)
    assert done.stdout == "10 True\n" * 3
    (line,) = done.stderr.splitlines()
    assert "takes no metrics" in line
    assert [signal for signal, _ in receiver.arrivals].count("metrics") == 1
    assert len(receiver.spans) == 6


def test_an_endpoint_that_knew_neither_signal_at_first_gets_both_later(receiver):
    receiver.unknown_signals = ["traces", "metrics"]
    rest = """
        print(work(), roundtrace.flush(), flush=True)
        input()
        print(work(), roundtrace.flush())
    """
    with started(AGENT + textwrap.dedent(rest), receiver.env) as process:
        assert process.stdout.readline() == "10 False\n"
        receiver.unknown_signals = []
        assert process.communicate("\n", 60)[0] == "10 True\n"
    assert receiver.total("roundtrace.runs") == 2


@pytest.mark.parametrize(
    ("receiver", "trouble", "cause"),
    [
        ("http", {"rejected_spans": 1}, "(1 so far): the endpoint rejected"),
        ("grpc", {"rejected_spans": 1}, "(1 so far): the endpoint rejected"),
        ("http", {"status": 302}, "HTTP 302"),
        ("http", {"page": b"<!doctype html>"}, "a web page"),
    ],
    indirect=["receiver"],
)
def test_what_the_exporters_call_success_can_be_a_loss(receiver, trouble, cause):
    vars(receiver).update(trouble)
    done = program("print(work(), roundtrace.flush())", env=receiver.env)
    assert done.stdout == "10 False\n"
    assert cause in done.stderr


def test_an_endpoint_given_for_metrics_must_take_them(receiver):
    receiver.unknown_signals = ["metrics"]
    env = receiver.env | {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{receiver.url}/v1/metrics"}
    assert program("print(work(), roundtrace.flush())", env=env).stdout == "10 False\n"


@pytest.mark.parametrize(
    ("variable", "value", "lost"),
    [
        ("OTEL_METRIC_EXPORT_INTERVAL", "-5", "metrics"),
        ("OTEL_METRICS_EXEMPLAR_FILTER", "sometimes", "metrics"),
        ("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", "pigeon", "metrics"),
        ("OTEL_EXPORTER_OTLP_METRICS_HEADERS", "key=a%0Ab", "metrics"),
        ("OTEL_BSP_SCHEDULE_DELAY", "-5", "traces"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "ftp://x", "traces"),
    ],
)
def test_a_bad_variable_costs_only_its_own_signal(variable, value, lost, receiver):
    done = program("print(work(), roundtrace.flush())", env=receiver.env | {variable: value})
    assert done.stdout == "10 False\n"
    assert f"roundtrace exports no {lost}: " in done.stderr
    assert {signal for signal, _ in receiver.arrivals} == {"traces", "metrics"} - {lost}


def test_a_variable_that_stops_the_sdks_import_is_named(receiver):
    env = receiver.env | {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many"}
    done = program("print(work(), roundtrace.flush())", env=env, faults=True)
    assert done.stdout == "10 False\n"
    alone = run_program("import opentelemetry.sdk.trace", env=env, check=False)
    assert f"exports nothing: {alone.stderr.rpartition('ValueError: ')[2]}" in done.stderr


@pytest.mark.parametrize(
    ("variable", "value", "sent"),
    [
        ("OTEL_TRACES_EXPORTER", "console", {"metrics"}),
        ("OTEL_METRICS_EXPORTER", "prometheus", {"traces"}),
        ("OTEL_TRACES_EXPORTER", "console, OTLP", {"traces", "metrics"}),
    ],
)
def test_otlp_is_sent_only_if_it_is_among_the_exporters(variable, value, sent, receiver):
    done = program("work(), work()", env=receiver.env | {variable: value})
    assert {signal for signal, _ in receiver.arrivals} == sent
    assert len(done.stderr.splitlines()) == 1


@BOTH_PROTOCOLS
@pytest.mark.parametrize(
    ("headers", "login", "expected"),
    [
        ("Authorization=Bearer%20k", "", "Bearer k"),
        ('"Authorization=Bearer k"', "", "Bearer k"),
        ("", "user:a%2Fb@", "Basic dXNlcjphL2I="),
    ],
)
def test_the_spellings_of_a_credential(headers, login, expected, receiver):
    env = receiver.env | {
        "OTEL_EXPORTER_OTLP_HEADERS": headers,
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url.replace("//", f"//{login}"),
    }
    assert program("work()", env=env).stderr == ""
    assert [headers["authorization"] for _, headers in receiver.arrivals] == [expected] * 2


@BOTH_PROTOCOLS
def test_a_batch_that_is_too_large_for_this_endpoint_goes_in_halves(receiver):
    receiver.limit = 20_000
    done = program("print(work(200), roundtrace.flush(60))", env=receiver.env)
    assert (done.stdout, len(receiver.spans)) == ("2000 True\n", 201)


def test_many_series_go_in_several_requests(receiver):
    rest = """
        with roundtrace.run("many") as run:
            for serial in range(1500):
                with run.round(provider="acme", model=f"m{serial}") as round_:
                    round_.finish(usage=roundtrace.Usage(1, 1))
        print(roundtrace.flush(60))
    """
    receiver.limit = 1024 * 1024
    assert program(rest, env=receiver.env).stdout == "True\n"
    assert receiver.total("roundtrace.rounds") == 1500


def test_flush_keeps_its_timeout_with_the_applications_providers():
    rest = """
        import threading
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        provider = TracerProvider(shutdown_on_exit=False)
        provider.force_flush = lambda timeout: threading.Event().wait()
        trace.set_tracer_provider(provider)
        print(work(), roundtrace.flush(0.1))
    """
    assert program(rest, timeout=60).stdout == "10 False\n"


def test_a_first_run_after_the_main_thread_has_finished(receiver):
    rest = """
        import threading
        threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
    """
    program(rest, env=receiver.env | {"OTEL_SERVICE_NAME": "shop"})
    assert (len(receiver.spans), receiver.total("roundtrace.runs")) == (2, 1)
    assert "shop" in str(receiver.trace_requests[0].resource_spans[0].resource)
