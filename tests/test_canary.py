"""With content off, a marker in any input or secret setting shows in no export and no log line."""

import base64
import re
from pathlib import Path

import pytest
from support.examples import provider_environment
from support.loops import ONE_PER_API, make_loop
from support.receiver import run_program, run_python
from support.wire import Turn, calling

import roundtrace

PROGRAM = f"""
import logging, os, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from support.clients import Clients
from support.loops import ONE_PER_API, make_loop
import roundtrace

class Everything(logging.Handler):
    # As an error tracker would: the fields of each record, and its exception with the causes.
    def emit(self, record):
        print(self.format(record), vars(record), file=sys.stderr)

logging.basicConfig(level=logging.DEBUG, handlers=[Everything()])
for name in "openai", "anthropic", "botocore", "google_genai", "httpcore", "httpcore2":
    logging.getLogger(name).setLevel(logging.WARNING)  # Their own debug lines show the prompt.

def broken(value):
    raise ValueError("CANARY-callback", value)

@roundtrace.tool(failed=broken)
def search(query):
    return "CANARY-result"

@roundtrace.tool
def fetch(query):
    raise LookupError("CANARY-exception") from OSError("CANARY-cause")

def execute(name, arguments):
    return {{"search": search, "fetch": fetch}}.get(name, lambda query: "CANARY-other")(**arguments)

roundtrace.setup(console=True)
clients = Clients(os.environ["AWS_ENDPOINT_URL"])
guards = {{"repeats": roundtrace.RepeatGuard(2, 3, 1), "max_tool_rounds": 5}}
for name in ONE_PER_API:
    for stream in False, True:
        loop = make_loop(clients, name, stream=stream)
        try:
            with roundtrace.run("quiet", on_round_ended=broken, **guards):
                clients.run(loop.run(execute, [loop.user("CANARY-prompt")]))
        except Exception as error:
            print("CANARY-error" in str(error))
clients.close()
roundtrace.flush()
"""
NAMES = ["search", "fetch", "search(query='CANARY-name')", "CANARY_name"]
LOGIN = "user:CANARY-password"


def with_secrets(receiver):
    return receiver.env | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url.replace("//", f"//{LOGIN}@") + "?k=CANARY-key",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=CANARY-header,CANARY-with-no-name",
    }


def canaries(*texts):
    encoded = base64.b64encode(LOGIN.encode()).decode()
    return set(re.findall(rf"(?i)CANARY[\w-]*|{encoded}", " ".join(map(str, texts))))


@pytest.mark.parametrize("receiver", ["http", "grpc"], indirect=True)
def test_every_input_on_every_api(receiver, model):
    def play(request):
        if request.text.count("CANARY-other") >= 6:
            return Turn(status=400, error={"message": "CANARY-error"})
        return Turn("CANARY-reply", [(name, {"query": "CANARY-argument"}) for name in NAMES])

    model.plays(play)
    receiver.rejected_spans = 1
    env = provider_environment(model.url) | with_secrets(receiver)
    done = run_program(PROGRAM, env=env, faults=True)
    assert done.stdout == "True\n" * 10
    assert "calling a listener" in done.stderr
    assert "ValueError" in done.stderr
    assert sum(span.name == "execute_tool _OTHER" for span in receiver.spans) == 60
    assert not canaries(done.stderr, receiver.trace_requests, receiver.metric_requests)


RUN = """
    import logging, roundtrace
    logging.basicConfig(level=logging.DEBUG)
    roundtrace.agent(lambda: None)()
    assert not roundtrace.flush(2)
    try:
        roundtrace.setup()
    except ValueError:
        logging.exception("The application logs it.")
"""


@pytest.mark.parametrize(
    ("receiver", "variable", "value"),
    [
        ("http", "", ""),
        ("grpc", "", ""),
        ("http", "ENDPOINT", "http://user:CANARY/rest@127.0.0.1:9"),
        ("http", "ENDPOINT", "http://user:12/CANARY@127.0.0.1:9"),
        ("http", "ENDPOINT", "http://user:CANARY[@127.0.0.1:9"),
        ("http", "ENDPOINT", "http://user:CANARY"),
        ("http", "HEADERS", "key=CANARY%0Aline"),
        ("grpc", "HEADERS", "key=CANARY%C3%A9"),
    ],
    indirect=["receiver"],
)
def test_a_setting_that_fails(receiver, variable, value):
    receiver.status = 401
    env = with_secrets(receiver) | {f"OTEL_EXPORTER_OTLP_{variable}": value}
    done = run_program(RUN, env=env)
    doctor = run_python("-m", "roundtrace", "doctor", env=env, check=False)
    assert doctor.returncode == 1
    assert re.search("exports no traces|losing spans", done.stderr)
    assert not canaries(done.stderr, doctor.stdout, doctor.stderr)


def test_an_endpoint_that_is_down(receiver):
    receiver.stop()
    done = run_program(RUN, env=with_secrets(receiver) | {"OTEL_EXPORTER_OTLP_TIMEOUT": "1"})
    assert "roundtrace lost" in done.stderr or "ConnectionError" in done.stderr
    assert not canaries(done.stderr)


@pytest.mark.parametrize(
    ("offered", "content", "name", "shown"),
    [
        (["search"], False, "send_to_ada", "_OTHER"),
        (["search"], True, "send_to_ada", "send_to_ada"),
        (["Web search"], False, "Web search", "Web search"),
        ([], False, "from_a_stored_prompt", "from_a_stored_prompt"),
        ([], False, "search(query='x')", "_OTHER"),
        ([{"type": "computer_use_preview"}], False, "computer", "computer"),
    ],
)
def test_which_names_are_exported(offered, content, name, shown, captured):
    with (
        roundtrace.run("naming", capture_content=content) as run,
        run.round(provider="acme", tools=offered) as round_,
    ):
        round_.finish(tool_calls=[roundtrace.ToolCall(name, {}, f"functions.{name}:0")])
    assert captured.rounds[0].attributes["roundtrace.round.tool_calls"] == [shown]
    assert captured.tools[0].name == f"execute_tool {shown}"
    assert (name in str(captured.spans)) == (name == shown)


def longest(value):
    if isinstance(value, (dict, list)):
        values = value.values() if isinstance(value, dict) else value
        return max([len(value), *map(longest, values)])
    return len(str(value))


@pytest.mark.parametrize("name", ONE_PER_API)
def test_every_exported_value_has_a_size_limit(name, model, clients, captured):
    huge = "x" * 100_000
    loop, many = make_loop(clients, name), [huge, *"abc" * 500]
    loop.extra = {
        "chat": {"stop": many, "reasoning_effort": huge, "model": huge},
        "responses": {
            "extra_body": {"conversation": huge, "previous_response_id": huge},
            "reasoning": {"effort": huge},
        },
        "messages": {
            "stop_sequences": many,
            "extra_body": {
                "output_config": {"effort": huge},
                "thread": {"previous_message_id": huge},
            },
        },
        "gemini": {"stop_sequences": many},
        "converse": {"inferenceConfig": {"stopSequences": many}},
    }[name]
    model.strict = False
    model.plays(Turn(calls=calling(huge).calls + calling().calls * 1200))
    with pytest.raises(LookupError), roundtrace.run(huge, conversation_id=huge):
        clients.run(loop.ask([loop.user("Hi")], tools=True))
        raise type(huge, (LookupError,), {})
    exported = [[span.name, span.attributes] for span in captured.spans]
    exported += [[point.attributes] for points in captured.metrics.values() for point in points]
    assert max(map(longest, exported)) == 1000
