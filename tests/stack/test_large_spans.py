"""No span, however large or odd, blocks the stack or shows up in a log."""

import gzip
import json
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from stack.servers import Stack, eventually
from stack.spans import (
    BROKEN,
    SECRET,
    find,
    joined,
    pairs,
    post,
    quotes_a_span,
    request,
    span,
    stored,
    tags,
    text,
    value,
)
from support.model import QuietHandler, QuietServer
from support.receiver import Receiver, run_python

ROUND = (
    "gen_ai.input.messages",
    "gen_ai.output.messages",
    "gen_ai.system_instructions",
    "gen_ai.tool.definitions",
)
TOOL = ("gen_ai.tool.call.arguments", "gen_ai.tool.call.result")
FULL = 256 * 1024
HUGE = text(100_000)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    started = Stack(tmp_path_factory.mktemp("stack"))
    try:
        started.start("jaeger", "prometheus", "otelcol")
        yield started
    finally:
        started.close()


def assert_all_is_well(stack):
    later = span()
    post(stack, request(later))
    stored(stack, later)
    for name in "otelcol", "jaeger":
        assert not quotes_a_span(stack.log(name))
        assert "Exporting failed" not in stack.log(name)


def plain(any_value):
    kind = any_value.WhichOneof("value")
    if kind == "kvlist_value":
        return {pair.key: plain(pair.value) for pair in any_value.kvlist_value.values}
    if kind == "array_value":
        return [plain(item) for item in any_value.array_value.values]
    return getattr(any_value, kind) if kind else None


def test_six_runs_with_the_largest_content_and_then_a_small_one(stack, send):
    program, witness = Path(__file__).with_name("send_largest.py"), Receiver()
    try:
        for env in witness.env, stack.env:
            run_python(program, 6, env=env | {"OTEL_SERVICE_NAME": "large"})
    finally:
        witness.stop()
    send(stack.env, "small", healthy=1)

    def spans_of_all_runs():
        spans = [found for trace in stack.traces("large") for found in trace["spans"]]
        return len(spans) == len(witness.spans) and spans

    eventually(lambda: stack.traces("small"), 30)
    spans = eventually(spans_of_all_runs, 30)
    for name in ROUND + TOOL:
        sent = [pair.value for s in witness.spans for pair in s.attributes if pair.key == name]
        copies = 2 if name.endswith(".messages") else 1  # A run has its question and its answer.
        assert len(sent) == 6 * copies
        assert all(content.ByteSize() > 0.95 * FULL for content in sent)
        expected = [json.loads(c.string_value) if c.string_value else plain(c) for c in sent]
        kept = [json.loads(joined(found, name)) for found in spans if f"{name}.0" in tags(found)]
        assert [content in kept for content in expected] == [True] * len(sent)
    assert [tags(found).get("gen_ai.usage.input_tokens") for found in spans].count(1) >= 6
    assert_all_is_well(stack)


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("letters", ["a", "é日🙂", '"\\<', "\x01"])
def test_full_content_is_whole_as_a_structure_and_as_json(stack, letters, as_json):
    contents = {name: [{name: letters * (FULL // len(letters.encode()))}] for name in ROUND}
    attributes = {name: json.dumps(c) if as_json else c for name, c in contents.items()}
    sent = span(attributes | {"count": 1})
    post(stack, request(sent))
    found = stored(stack, sent)
    assert [json.loads(joined(found, name)) == contents[name] for name in ROUND] == [True] * 4
    assert [key for key in tags(found) if not key.startswith(ROUND)] == ["count"]
    assert tags(found)["count"] == 1


def test_a_span_with_all_six_content_attributes(stack):
    sent = span({name: name + HUGE for name in ROUND + TOOL})
    post(stack, request(sent))
    found = stored(stack, sent)
    assert [joined(found, name) == name + HUGE for name in ROUND + TOOL] == [True] * 6


def test_what_fits_is_not_changed(stack):
    attributes = {ROUND[0]: text(60_000), "query": text(60_000), "count": 1, "share": 0.5}
    sent = span(attributes, events=[{"name": "retry", "attributes": pairs({"count": 2})}])
    post(stack, request(sent, resource={"process.pid": 3}))
    found = stored(stack, sent)
    assert tags(found) == attributes
    assert tags(found["logs"][0], "fields") == {"event": "retry", "count": 2}
    assert tags(found["process"]) == {"process.pid": 3}


def many(count, content=1):
    return {f"key{i}": content for i in range(count)}


def event(attributes=None, name="event"):
    return {"name": name, "attributes": pairs(attributes or {})}


CUT, DROPPED, EMPTIED = "[cut]", "roundtrace.dropped_attributes", "roundtrace.emptied_events"
# Each case has the sign that Jaeger must show of a loss, or None if some places lose nothing.
ATTRIBUTES = {
    "text": (lambda: {"a": HUGE}, CUT),
    "text of wide characters": (lambda: {"a": f"{SECRET} " + "日🙂" * 20_000}, CUT),
    "broken text": (lambda: {"a": text(40_000) + BROKEN * 8}, None),
    "bytes": (lambda: {"a": text(50_000).encode()}, CUT),
    "a list": (lambda: {"a": [SECRET] * 20_000}, CUT),
    "a list that grows as JSON": (lambda: {"a": [SECRET, "<" * 12_000]}, None),
    "a map": (lambda: {"a": {"b": HUGE}}, CUT),
    "a key": (lambda: {HUGE: 1}, DROPPED),
    "a broken key": (lambda: {BROKEN * 8: text(40_000)}, None),
    "many small": (lambda: many(120_000), DROPPED),
    "many large": (lambda: many(200, text(59_000)), None),
}
PLACES = {
    "span": lambda attributes: request(span(attributes)),
    "event": lambda attributes: request(span(events=[event(attributes)])),
    "resource": lambda attributes: request(span(), resource=attributes),
}
ODD = {
    f"{kind} in a {place}": (lambda make=make, put=put: put(make()), sign)
    for kind, (make, sign) in ATTRIBUTES.items()
    for place, put in PLACES.items()
} | {
    "span name": (lambda: request(span(name=HUGE)), CUT),
    "broken span name": (lambda: request(span(name=BROKEN * 8 + HUGE)), None),
    "event name": (lambda: request(span(events=[event(name=HUGE)])), CUT),
    "status": (lambda: request(span(status={"code": 2, "message": HUGE})), CUT),
    "trace state": (lambda: request(span(trace_state=HUGE)), CUT),
    "service name": (lambda: request(span(), resource={"service.name": HUGE}), CUT),
    "scope": (lambda: request(span(), scope={"name": HUGE, "version": HUGE}), CUT),
    "scope attribute": (lambda: request(span(), scope={"attributes": pairs({"a": HUGE})}), None),
    "link": (
        lambda: request(span(links=[{"trace_state": HUGE, "attributes": pairs({"a": HUGE})}])),
        None,
    ),
    "many events": (lambda: request(span(events=[event()] * 120_000)), EMPTIED),
    "many large events": (lambda: request(span(events=[event({"a": HUGE})] * 190)), EMPTIED),
    "content beyond our limit": (lambda: request(span({ROUND[0]: text(2_000_000)})), CUT),
    "everything at once": (
        lambda: request(
            span(
                many(1880, "") | {f"{i} {'🙂' * 250}": HUGE for i in range(113)},
                name=HUGE,
                trace_state=HUGE,
                status={"code": 2, "message": HUGE},
                events=[event({"a": ["<" * 9000]})] * 200,
            ),
            resource={f"{i} {'🙂' * 250}": text(3000) for i in range(200)} | {"service.name": HUGE},
            scope={"name": HUGE, "version": HUGE},
        ),
        EMPTIED,
    ),
}


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_span_is_stored_with_its_neighbours(stack, kind):
    make, sign = ODD[kind]
    message, neighbour = make(), span()
    message.MergeFrom(request(neighbour))
    post(stack, message)
    found = stored(stack, message.resource_spans[0].scope_spans[0].spans[0])
    assert sign is None or sign in json.dumps(found)
    stored(stack, neighbour)
    assert_all_is_well(stack)


def test_each_span_has_its_own_room_for_events(stack):
    crowded, quiet = span(events=[event({"a": HUGE})] * 30), span(events=[event({"a": 1})])
    post(stack, request(crowded, quiet))
    found = stored(stack, crowded)
    kept = [log for log in found["logs"] if log["fields"]]
    assert 20 <= len(kept) == 30 - tags(found)[EMPTIED]
    found = stored(stack, quiet)
    assert (tags(found), tags(found["logs"][0], "fields")) == ({}, {"event": "event", "a": 1})


def test_a_request_at_the_limit_that_grows_sixfold(stack):
    content = ["\x01" * FULL]
    spans = [span(dict.fromkeys(ROUND, content)) for _ in range(19)]
    spans.append(span({"padding": ""}))
    limit = 20 * 1024 * 1024
    room = limit - request(*spans).ByteSize() - 32
    spans[-1].attributes[0].value.CopyFrom(value(text(room)))
    assert limit - 32 <= request(*spans).ByteSize() <= limit
    post(stack, request(*spans))
    assert tags(stored(stack, spans[-1], 60))["padding"].endswith(CUT)
    assert json.loads(joined(stored(stack, spans[0]), ROUND[3])) == content
    assert_all_is_well(stack)


def test_volumes_of_the_first_release_open_and_a_jammed_queue_drains(tmp_path):
    """`first_release` holds the two files exactly as they were shipped."""
    stack, earlier = Stack(tmp_path), Path(__file__).with_name("first_release")
    todays = stack.collector_config, stack.jaeger_config
    stack.collector_config = earlier / "collector-config.yaml"
    stack.jaeger_config = earlier / "jaeger.yaml"
    stack.variables = {"TRACES_ENDPOINT": f"http://{stack.at['jaeger_otlp']}"}
    content = [{"content": text(75_000)}]
    old, behind = span({"count": 1}), span()
    large = [span({ROUND[0]: content}) for _ in range(6)]
    try:
        stack.start("jaeger", "otelcol")
        post(stack, request(old))
        before = stored(stack, old)
        for sent in *large, behind:
            post(stack, request(sent))
        eventually(lambda: stack.log("otelcol").count("exceeded 65000 limit") >= 8)
        assert not find(stack, behind)
        assert quotes_a_span(stack.log("otelcol"))
        stack.stop("otelcol", "jaeger")

        for name in "otelcol", "jaeger":
            (tmp_path / f"{name}.log").unlink()
        stack.collector_config, stack.jaeger_config = todays
        stack.variables = {}
        stack.start("jaeger", "otelcol")
        assert stored(stack, old) == before
        stored(stack, behind)
        assert all(json.loads(joined(stored(stack, sent), ROUND[0])) == content for sent in large)
        assert not any(quotes_a_span(stack.log(name)) for name in ("otelcol", "jaeger"))
    finally:
        stack.close()


@pytest.mark.parametrize("kill", [False, True])
def test_a_request_that_is_sent_in_pieces_survives_an_outage(tmp_path, kill):
    stack, spans = Stack(tmp_path), [span() for _ in range(6000)]
    try:
        stack.start("otelcol")
        post(stack, request(*spans))
        eventually(lambda: stack.log("otelcol").count("Will retry") >= 4)
        stack.stop("otelcol", kill=kill)
        stack.start("jaeger", "otelcol")
        eventually(lambda: len(stack.traces("other", limit=7000)) == len(spans))
    finally:
        stack.close()


class _Fussy(QuietHandler):
    """Refuses any request that holds the secret, and quotes it."""

    def do_POST(self):  # noqa: N802
        body = gzip.decompress(self.read_body())
        if SECRET.encode() in body:
            self.server.refusals += 1
            status = b"\x12" + bytes([len(SECRET)]) + SECRET.encode()  # a google.rpc.Status
            return self.send_whole(self.server.status, "application/x-protobuf", status)
        self.server.taken.append(ExportTraceServiceRequest.FromString(body))
        return self.send_whole(200, "application/x-protobuf", b"")


@pytest.fixture
def elsewhere(tmp_path):
    """A stack whose traces go to a back end other than Jaeger."""
    stack, back_end = Stack(tmp_path), QuietServer(_Fussy)
    back_end.taken, back_end.refusals = [], 0
    stack.variables = {"TRACES_ENDPOINT": back_end.url}
    yield stack, back_end
    stack.close()
    back_end.stop()


def test_another_back_end_gets_spans_unchanged_and_a_thousand_at_a_time(elsewhere):
    stack, back_end = elsewhere
    stack.start("otelcol")
    spans = [span({ROUND[0]: ["a" * FULL], "b" * 300: "c" * FULL}), *(span() for _ in range(1000))]
    post(stack, request(*spans))
    eventually(lambda: len(back_end.taken) == 2, 10)
    pieces = [taken.resource_spans[0].scope_spans[0].spans for taken in back_end.taken]
    first, second = sorted(pieces, key=len, reverse=True)
    assert (len(first), len(second)) == (1000, 1)
    assert first[0].attributes == spans[0].attributes


@pytest.mark.parametrize(
    ("status", "variables"), [(400, {}), (500, {}), (503, {"COLLECTOR_GIVE_UP_AFTER": "10s"})]
)
def test_batches_that_another_back_end_refuses(elsewhere, status, variables):
    stack, back_end = elsewhere
    back_end.status = status
    stack.variables |= variables | {"COLLECTOR_LOG_LEVEL": "fatal"}
    stack.start("otelcol")
    for _ in range(4):
        post(stack, request(span({"a": SECRET})))
    post(stack, request(span()))
    eventually(lambda: back_end.taken and back_end.refusals >= 4, 30)
    stack.stop("otelcol")
    assert not quotes_a_span(stack.log("otelcol"))
