"""The rules under promtool, and the compose file under `docker compose config`."""

import json
import subprocess

import pytest
import yaml
from stack.servers import BIN, PROJECT, SHIPPED

WHO = {"service_name": "shop", "gen_ai_agent_name": "support"}
ON_MODEL, ON_TOOL = {"gen_ai_request_model": "m1"}, {"gen_ai_tool_name": "fetch"}
ROUNDS, CALLS, RUNS = (f"roundtrace_{name}_total" for name in ("rounds", "tool_calls", "runs"))

# alert: the bad series, the good one, the culprit, the floor, the rate, the text at one half
ALERTS = {
    "ModelRefusalRateHigh": (
        (ROUNDS, {"roundtrace_round_outcome": "refusal"}),
        (ROUNDS, {"roundtrace_round_outcome": "answer"}),
        ON_MODEL,
        20,
        10,
        "m1 refused 50% of its rounds",
    ),
    "ProviderErrorRateHigh": (
        (ROUNDS, {"roundtrace_round_outcome": "error"}),
        (ROUNDS, {"roundtrace_round_outcome": "answer"}),
        ON_MODEL,
        20,
        10,
        "50% of its rounds on m1 failed",
    ),
    "ToolRefusalRateHigh": (
        (CALLS, {"roundtrace_tool_outcome": "refused"}),
        (CALLS, {"roundtrace_tool_outcome": "ok"}),
        ON_TOOL,
        10,
        10,
        "50% of the calls to fetch were refused",
    ),
    "RoundLimitRateHigh": (
        (RUNS, {"roundtrace_run_outcome": "round_limit"}),
        (RUNS, {"roundtrace_run_outcome": "completed"}),
        {},
        10,
        20,
        "50% of its runs reached max_tool_rounds",
    ),
    "StuckRateHigh": (
        (RUNS, {"roundtrace_run_outcome": "stuck"}),
        (RUNS, {"roundtrace_run_outcome": "completed"}),
        {},
        10,
        10,
        "50% of its runs were wrapped up as stuck",
    ),
    "RepeatRateHigh": (
        ("roundtrace_guard_events_total", {"roundtrace_guard_level": "notice"}),
        (RUNS, {}),
        {},
        10,
        20,
        "0.50 repeat notices a run",
    ),
}
RULES, QUIET_RULES = (
    g["rules"] for g in yaml.safe_load((SHIPPED / "rules.yaml").read_text())["groups"]
)


def test_every_alert_has_cases_and_a_runbook_section():
    alerts = {rule["alert"] for rule in RULES if "alert" in rule}
    assert alerts == {*ALERTS, "SpendHigh", "DeclineRateRising", "RunHanging"}
    assert all(f"\n## {alert}\n" in (PROJECT / "docs/runbook.md").read_text() for alert in alerts)


@pytest.mark.parametrize("alert", ALERTS)
def test_rule_under_promtool(alert, tmp_path):
    bad, good, culprit, floor, percent, text = ALERTS[alert]
    (rule,) = [rule for rule in RULES if rule.get("alert") == alert]

    def firing_at(rate):
        said = text.replace("50", str(rate))
        description = f"Agent support of shop: {said} in the last ten minutes."
        return [
            {
                "exp_labels": WHO | culprit | rule["labels"],
                "exp_annotations": rule["annotations"] | {"description": description},
            }
        ]

    firing, just_above = firing_at(50), firing_at(percent + 1)

    def case(name, shape, bad_count, total, expected):
        """`shape` makes a series' values, one a minute, from its count."""
        good_count = total - bad_count if bad[0] == good[0] else total
        series = [
            {
                "series": metric
                + "{"
                + ",".join(f'{k}="{v}"' for k, v in (WHO | culprit | labels).items())
                + "}",
                "values": shape(count),
            }
            for (metric, labels), count in ((bad, bad_count), (good, good_count))
        ]
        checks = [
            {"eval_time": at, "alertname": alert, "exp_alerts": alerts}
            for at, alerts in expected.items()
        ]
        return {"name": name, "interval": "1m", "input_series": series, "alert_rule_test": checks}

    half = floor // 2
    cases = [
        case(
            "one export",
            lambda n: f"_x19 {n}",
            half,
            floor,
            {"19m30s": [], "21m": firing, "30m": []},
        ),
        case(
            "a surge in an old series",
            lambda n: f"1000x19 {1000 + n}x20",
            half,
            floor,
            {"15m": [], "22m": firing, "31m": []},
        ),
        case("after a counter reset", lambda n: f"1000x19 {n}x20", half, floor, {"22m": firing}),
        case("after a pause in exports", lambda _: "1000 _x29 1000x9", half, floor, {"33m": []}),
        case("after being frozen", lambda _: "1000 _x599 1000x9", half, floor, {"603m": []}),
        case("below the traffic floor", lambda n: f"{n}x9", half - 1, floor - 1, {"5m": []}),
        case("at the threshold", lambda n: f"{n}x9", percent, 100, {"5m": []}),
        case("just above it", lambda n: f"{n}x9", percent + 1, 100, {"5m": just_above}),
    ]
    for quiet in (rule for rule in QUIET_RULES if rule.get("alert") == alert):
        description = f"Agent support of shop: {text.replace('50', '100')} in the last six hours."
        all_bad = {
            "exp_labels": WHO | culprit | bad[1] | quiet["labels"],
            "exp_annotations": quiet["annotations"] | {"description": description},
        }

        def hourly(count):
            """The count builds up over four hours, and then stays."""
            return " ".join(f"{count * hour // 4}x59" for hour in (1, 2, 3, 4, 4, 4, 4, 4, 4))

        cases += [
            case(
                "a few an hour, all bad", hourly, 8, 8, {"110m": [], "125m": [all_bad], "500m": []}
            ),
            case("one in two", hourly, 8, 16, {"200m": []}),
            case("too few to tell", hourly, 4, 4, {"200m": []}),
        ]
    check_under_promtool(cases, tmp_path)


def test_spend_under_promtool(tmp_path):
    (rule,) = [rule for rule in RULES if rule.get("alert") == "SpendHigh"]
    description = "The agents of shop spent $26.00 in the last hour."
    firing = {
        "exp_labels": {"service_name": "shop"} | rule["labels"],
        "exp_annotations": rule["annotations"] | {"description": description},
    }

    def case(values, expected):
        """Two agents spend these amounts each."""
        name = 'roundtrace_cost_total{{service_name="shop",gen_ai_agent_name="{}"}}'.format
        return {
            "interval": "1m",
            "input_series": [{"series": name(agent), "values": values} for agent in "ab"],
            "alert_rule_test": [
                {"eval_time": at, "alertname": "SpendHigh", "exp_alerts": [firing] * fires}
                for at, fires in expected.items()
            ],
        }

    cases = [
        case("13", {"5m": True, "62m": False}),
        case("12.5", {"5m": False}),
        case("500x69 513x70", {"65m": False, "75m": True, "135m": False}),
    ]
    check_under_promtool(cases, tmp_path)


def check_under_promtool(cases, tmp_path):
    tests = {
        "rule_files": [str(SHIPPED / "rules.yaml")],
        "evaluation_interval": "15s",
        "group_eval_order": ["roundtrace", "roundtrace quiet agents"],
        "tests": cases,
    }
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(tests))
    done = subprocess.run(
        [BIN / "promtool", "test", "rules", tmp_path / "tests.yaml"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_compose_file():
    compose = (
        [BIN / "docker-compose"] if (BIN / "docker-compose").exists() else ["docker", "compose"]
    )
    resolved = subprocess.check_output(
        [*compose, "--profile=demo", "config", "--format=json"], cwd=PROJECT
    )
    services = json.loads(resolved)["services"]
    assert {"collector", "jaeger", "prometheus", "alertmanager", "grafana", "demo"} <= set(services)
    for name, service in services.items():
        assert name == "demo" or service["image"].count(".") >= 2, "pin a full version"
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        for mount in service.get("volumes", ()):
            assert mount["type"] == "volume" or (
                mount["read_only"] and (PROJECT / mount["source"]).exists()
            )
    collector = services["collector"]["environment"]
    receivers = yaml.safe_load((PROJECT / "collector-config.yaml").read_text())["receivers"]
    relay = receivers["otlp/relay"]["protocols"]["http"]["endpoint"].partition(":-")[2].rstrip("}")
    assert collector["TRACES_ENDPOINT"] == f"http://{relay}"
    assert collector["JAEGER_ENDPOINT"] == "http://jaeger:4318"
    assert (
        services["alertmanager"]["environment"]["ALERT_WEBHOOK_URL"]
        == (json.loads(resolved)["configs"]["webhook-url"]["content"])
    )
    grafana = services["grafana"]["environment"]
    assert grafana["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    assert grafana["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"].endswith("/overview.json")
