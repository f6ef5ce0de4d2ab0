"""From the real SDK, through the shipped configuration, to each panel's query and link."""

import json
import re
import shlex
import time
from urllib.parse import parse_qsl, quote, urlsplit

import httpx2
import pytest
import yaml
from stack.servers import PROJECT, SHIPPED, eventually

BOARDS = {
    path.stem: json.loads(path.read_text())
    for path in (PROJECT / "dashboards/grafana").glob("*.json")
}
PANELS = [panel for name in ("overview", "cost", "guards") for panel in BOARDS[name]["panels"]]
EVERYTHING = {"service": ".*", "agent": ".*", "model": ".*"}
ONE_AGENT = {"service": "shop", "agent": "support", "model": "gpt-4o"}


def filled(text, variables):
    periods = {"__range": "1h", "__interval": "30s", "__rate_interval": "1m", "label": "tenant"}
    return re.sub(r"\$(\w+)", lambda match: (variables | periods)[match[1]], text)


@pytest.fixture(scope="module")
def sent(stack, send):
    over_grpc = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{stack.at['grpc']}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
    }
    first = send(stack.env, "shop", healthy=4, looping=2, refusing=1, circling=1, declining=1)
    second = send(over_grpc, "shop", endless=2, refusing=2, overloaded=2, delegating=1)
    send(stack.env, "shop", hanging=1)
    eventually(lambda: stack.value("roundtrace_runs_total") == 17 == len(stack.traces("shop")) + 1)
    return {name: first[name] + second[name] for name in first}


def test_jaeger_has_the_run_with_its_rounds_tools_and_events(stack, sent):
    trace = stack.traces("shop", {"roundtrace.tool.outcome": "refused"})[0]
    spans = sorted(trace["spans"], key=lambda span: span["startTime"])
    markers = [span for span in spans if "roundtrace.marker" in str(span["tags"])]
    assert {(span["operationName"], span["duration"]) for span in markers} == {
        ("repeat notice: fetch_order", 0),
        ("repeat escalated: fetch_order", 0),
        ("tool refused: fetch_order (repeated_failure)", 0),
        ("warning: 3 of 8 tool rounds left", 0),
    }
    spans = [span for span in spans if span not in markers]
    assert [span["operationName"] for span in spans] == [
        "invoke_agent support",
        *["chat gpt-4o", "execute_tool fetch_order"] * 5,
        "chat gpt-4o",
    ]
    assert {span["references"][0]["spanID"] for span in spans[1:]} == {spans[0]["spanID"]}
    events = [
        f["value"]
        for span in spans
        for log in span["logs"]
        for f in log["fields"]
        if f["key"] == "event"
    ]
    assert sorted(events) == [
        *["roundtrace.repeat_notice"] * 2,
        "roundtrace.round_warning",
        "roundtrace.tool_refused",
    ]


@pytest.mark.parametrize(
    ("tags", "runs"),
    [
        ({"roundtrace.round.outcome": "refusal"}, 3),
        ({"roundtrace.tool.outcome": "refused"}, 2),
        ({"roundtrace.guard.level": "notice"}, 3),
        ({"roundtrace.run.outcome": "stuck"}, 1),
        ({"event": "roundtrace.stuck"}, 1),
        ({"roundtrace.run.outcome": "round_limit"}, 2),
        ({"roundtrace.run.outcome": "budget", "tenant": "acme"}, 1),
        ({"roundtrace.guard.applied": "false"}, 0),
        ({"error": "true", "roundtrace.run.outcome": "error"}, 2),
    ],
)
def test_a_tag_search_finds_the_runs(tags, runs, stack, sent):
    assert len(stack.traces("shop", tags)) == runs


def test_the_totals_match_what_was_sent(stack, sent):
    shown = {
        panel["title"]: stack.value(filled(panel["targets"][0]["expr"], EVERYTHING))
        for panel in PANELS
        if panel["type"] == "stat"
    }
    assert shown == {
        "Runs": sent["runs"],
        "Rounds": sent["rounds"],
        "Input tokens": sent["input_tokens"],
        "Output tokens": sent["output_tokens"],
        "Cost": pytest.approx(sent["cost"]),
        "Model refusals": sent["refusals"],
    }


def over_time(stack, expression):
    now = int(time.time()) + 30
    found = stack.prometheus("query_range", query=expression, start=now - 900, end=now, step=30)[
        "result"
    ]
    return [series for series in found if any(float(value) > 0 for _, value in series["values"])]


def test_cost_by_label_is_the_whole_cost(stack, sent):
    (panel,) = [panel for panel in PANELS if panel["title"] == "Cost by $label"]
    found = over_time(stack, filled(panel["targets"][0]["expr"], EVERYTHING))
    assert {series["metric"]["tenant"] for series in found} == {"acme"}
    shown = sum(float(value) for series in found for _, value in series["values"])
    assert shown == pytest.approx(sent["cost"])


def test_the_bars_add_up_to_the_total(stack, sent):
    (panel,) = [panel for panel in PANELS if panel["title"] == "Runs by outcome"]
    found = over_time(stack, filled(panel["targets"][0]["expr"], EVERYTHING))
    assert sum(float(value) for series in found for _, value in series["values"]) == sent["runs"]


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: f"{panel['type']} {panel['title']}")
def test_each_panel_has_data_obeys_the_filters_and_links_to_traces(panel, stack, sent):
    for target in panel["targets"]:
        assert over_time(stack, filled(target["expr"], EVERYTHING))
        assert not over_time(stack, filled(target["expr"], ONE_AGENT | {"service": "other"}))
        assert not over_time(stack, filled(target["expr"], ONE_AGENT | {"agent": "other"}))
        found = over_time(stack, filled(target["expr"], ONE_AGENT))
        assert found
        for series in found if panel["type"] == "timeseries" else ():
            assert stack.traces(**search_behind(panel, series["metric"]))


def search_behind(panel, labels):
    """Fills in a panel's link as Grafana would, and reads it as Jaeger's UI would."""
    (link,) = panel["fieldConfig"]["defaults"]["links"]
    now = int(time.time() + 1) * 1000
    url = link["url"].replace("${__from}", str(now - 3_600_000)).replace("${__to}", str(now))
    url = re.sub(r"\$\{__field.labels.(\w+):percentencode}", lambda m: quote(labels[m[1]]), url)
    search = dict(parse_qsl(urlsplit(url).query))
    return search | {"tags": json.loads(search["tags"])}


def test_each_filter_has_values(stack, sent):
    for board in BOARDS.values():
        for variable in (v for v in board["templating"]["list"] if v["type"] == "query"):
            series, label = re.fullmatch(
                r"label_values\((.*), (\w+)\)", filled(variable["query"], ONE_AGENT)
            ).groups()
            found = stack.prometheus(f"label/{label}/values", **{"match[]": series})
            assert set(found) - {"researcher"} == {ONE_AGENT[variable["name"]]}


def test_the_runs_dashboard_finds_runs_and_opens_one(stack, sent):
    (show,) = [
        variable for variable in BOARDS["runs"]["templating"]["list"] if variable["name"] == "show"
    ]
    searches = [
        panel["targets"][0] for panel in BOARDS["runs"]["panels"] if panel["type"] == "table"
    ]
    assert len(searches) == 2
    for search in searches:
        for option in show["options"]:
            pairs = shlex.split(filled(search["tags"], ONE_AGENT | {"show": option["value"]}))
            found = stack.traces(
                filled(search["service"], ONE_AGENT), dict(pair.split("=") for pair in pairs)
            )
            assert found, option["text"]
    opened = httpx2.get(f"http://{stack.at['jaeger']}/api/traces/{found[0]['traceID']}").json()[
        "data"
    ]
    assert "chat gpt-4o" in [span["operationName"] for span in opened[0]["spans"]]


def test_each_rule_has_data(stack, sent, send):
    group, _ = yaml.safe_load((SHIPPED / "rules.yaml").read_text())["groups"]
    eventually(lambda: stack.value("roundtrace:rounds:count10m") == sent["rounds"])
    send(stack.env | {"MINUTES_AGO": "120"}, "shop", healthy=40, declining=1)
    for rule in group["rules"]:
        # With its thresholds at 0, an alert's query must find this little traffic.
        query = rule.get("record") or re.sub(r"scalar\([\w:]+\)", "0", rule["expr"])
        eventually(lambda query=query: stack.value(query) > 0)
