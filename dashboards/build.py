"""Generates the Grafana dashboards: `make dashboards`."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, table
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from panels import (
    JAEGER,
    JaegerQuery,
    bars,
    choice,
    count,
    gauge,
    label_filter,
    lines,
    link,
    quantiles,
    ratio,
    total,
    traces,
)

ROUNDS, RUNS = "roundtrace_rounds_total", "roundtrace_runs_total"
TOOL_CALLS, EVENTS = "roundtrace_tool_calls_total", "roundtrace_guard_events_total"
COST = "roundtrace_cost_total"
TOOL_ESTIMATE = "roundtrace_tool_estimated_{}_total".format
TOKENS = "gen_ai_client_inference_usage_{}_tokens_total".format
MODEL, TOOL = "gen_ai_request_model", "gen_ai_tool_name"
RUN_OUTCOME, ROUND_OUTCOME = "roundtrace_run_outcome", "roundtrace_round_outcome"
APPLIED = "roundtrace_guard_applied"
REFUSED_ROUND, REFUSED_CALL = f'{ROUND_OUTCOME}="refusal"', 'roundtrace_tool_outcome="refused"'
ANSWER = f'{ROUND_OUTCOME}="answer"'

# Jaeger tags that find the traces behind a series; a label's name stands for its value.
ON_MODEL = {"gen_ai.request.model": MODEL}
MODEL_REFUSALS = {"roundtrace.round.outcome": "refusal"}
DECLINES = {"roundtrace.round.declined_in_text": "true"}
TOOL_REFUSALS = {"roundtrace.tool.outcome": "refused"}
REPEATS = {"roundtrace.guard.level": "notice"}
ROUND_LIMITS = {"roundtrace.run.outcome": "round_limit"}
OVER_BUDGET = {"roundtrace.run.outcome": "budget"}
STUCK_RUNS = {"roundtrace.run.outcome": "stuck"}

OTHER_DASHBOARDS = (
    link("roundtrace").type(model.DashboardLinkType.DASHBOARDS).tags(["roundtrace"]).keep_time(True)
)


def board(title, *, one_agent=False):
    filters = [
        label_filter("service", "service_name", single=one_agent),
        label_filter("agent", "gen_ai_agent_name", 'service_name=~"$service"', single=one_agent),
        label_filter(
            "model", MODEL, 'service_name=~"$service",gen_ai_agent_name=~"$agent"', single=one_agent
        ),
    ]
    jaeger_url = (
        dashboard.TextBoxVariable("jaeger")
        .label("Jaeger UI")
        .default_value("http://localhost:16686")
    )
    return (
        dashboard.Dashboard(title)
        .uid(f"roundtrace-{title.split()[0].lower()}")
        .tags(["roundtrace"])
        .time("now-1h", "now")
        .refresh("30s")
        .link(OTHER_DASHBOARDS)
        .variables([*filters, jaeger_url])
    )


def with_panels(made, *panels):
    for number, panel in enumerate(panels, 1):
        made.with_panel(panel.id(number))
    return made


def overview():
    whole = {"by": None, "window": "$__range"}
    return with_panels(
        board("Overview"),
        total("Runs", count(RUNS, **whole)),
        total("Rounds", count(ROUNDS, **whole)),
        total("Input tokens", count(TOKENS("input"), **whole)),
        total("Output tokens", count(TOKENS("output"), **whole)),
        total("Cost", count(COST, **whole), "currencyUSD"),
        total("Model refusals", count(ROUNDS, REFUSED_ROUND, **whole)),
        bars(
            "Runs by outcome",
            count(RUNS, by=[RUN_OUTCOME]),
            {"roundtrace.run.outcome": RUN_OUTCOME},
        ),
        quantiles("Rounds per run", "gen_ai_invoke_agent_inference_calls", "short"),
        lines("Runs in progress", gauge("sum", "roundtrace_open_runs"), {}, "short"),
        lines(
            "Age of the oldest run in progress",
            gauge("max", "roundtrace_oldest_run_age_seconds"),
            {},
            "s",
        ).description("A line that only rises is a run that hangs."),
        quantiles("Run latency", "gen_ai_invoke_agent_duration_seconds", "s"),
        quantiles("Round latency", "gen_ai_client_inference_duration_seconds", "s", ON_MODEL),
        quantiles(
            "Time to first chunk",
            "gen_ai_client_inference_time_to_first_chunk_seconds",
            "s",
            ON_MODEL,
        ),
        bars("Cost", count(COST, by=[MODEL]), ON_MODEL, "currencyUSD").description(
            "From list prices. Rounds with unknown usage or an unknown model are not in it."
        ),
        bars("Input tokens", count(TOKENS("input"), by=[MODEL]), ON_MODEL),
        bars("Output tokens", count(TOKENS("output"), by=[MODEL]), ON_MODEL),
        lines(
            "Share of input read from a cache",
            ratio((TOKENS("cache_read_input"),), (TOKENS("input"),), by=[MODEL]),
            ON_MODEL,
        ),
        bars(
            "Rounds with unknown usage",
            count("roundtrace_unknown_usage_rounds_total", by=[MODEL, ROUND_OUTCOME]),
            ON_MODEL | {"roundtrace.round.outcome": ROUND_OUTCOME},
        ).description("A server that we do not know is not asked for it: set stream_usage=True."),
    )


def events(name, *by):
    return count(EVENTS, f'roundtrace_guard_event="{name}"', by=[*by, APPLIED])


def cost():
    label = dashboard.TextBoxVariable("label").label("Label").default_value("tenant")
    on_tool, kind = {"gen_ai.tool.name": TOOL}, "roundtrace_guard_kind"
    estimate = "An estimate of the part of the input that is each tool's results, in all rounds."
    return with_panels(
        board("Cost and budgets").with_variable(label),
        bars("Cost by $label", count(COST, by=["$label"]), {}, "currencyUSD").description(
            "Set Label to a key of your runs' labels, with underscores in place of dots."
        ),
        bars("Cost by agent", count(COST), {}, "currencyUSD"),
        bars(
            "Cost by tool", count(TOOL_ESTIMATE("cost"), by=[TOOL]), on_tool, "currencyUSD"
        ).description(estimate),
        bars(
            "Input tokens by tool", count(TOOL_ESTIMATE("input_tokens"), by=[TOOL]), on_tool
        ).description(estimate),
        bars("Budget hits", events("budget_limit", kind), {"event": "roundtrace.budget_limit"}),
        lines(
            "Share of runs that ran out of budget",
            ratio((RUNS, f'{RUN_OUTCOME}="budget"'), (RUNS,), by=[]),
            OVER_BUDGET,
        ),
    )


def guards():
    reason = "roundtrace_round_refusal_reason"
    on_tool = {"gen_ai.tool.name": TOOL}
    return with_panels(
        board("Guards and refusals"),
        lines(
            "Model refusal rate",
            ratio((ROUNDS, REFUSED_ROUND), (ROUNDS,), by=[MODEL]),
            ON_MODEL | MODEL_REFUSALS,
        ).description("Rounds that the provider declined or blocked, over all rounds."),
        lines(
            "Tool refusal rate",
            ratio((TOOL_CALLS, REFUSED_CALL), (TOOL_CALLS,), by=[TOOL]),
            on_tool | TOOL_REFUSALS,
        ).description("Calls that a guard declined to run, over all calls."),
        lines(
            "Answers that decline in text",
            ratio(("roundtrace_declines_in_text_total",), (ROUNDS, ANSWER), by=[MODEL]),
            ON_MODEL | DECLINES,
        ).description("Answers whose first words seem to decline, over all answers. A heuristic."),
        bars(
            "Model refusals by reason",
            count(ROUNDS, REFUSED_ROUND, by=[reason]),
            {"roundtrace.round.refusal_reason": reason},
        ),
        lines(
            "Provider error rate",
            ratio((ROUNDS, f'{ROUND_OUTCOME}="error"'), (ROUNDS,), by=[MODEL]),
            ON_MODEL | {"roundtrace.round.outcome": "error"},
        ),
        bars(
            "Round warnings",
            events("round_warning", "roundtrace_guard_kind"),
            {"roundtrace.guard.kind": "roundtrace_guard_kind"},
        ),
        bars("Round limit hits", events("round_limit"), ROUND_LIMITS),
        bars(
            "Repeat notices by tool", events("repeat_notice", TOOL), on_tool | REPEATS
        ).description("applied=false: the guard only watched, or could not send its text."),
        bars(
            "Tool refusals by tool",
            events("tool_refused", TOOL, "roundtrace_guard_reason"),
            on_tool | {"roundtrace.guard.reason": "roundtrace_guard_reason"},
        ).description("applied=false: the call would have been refused, but ran."),
        lines(
            "Stuck run rate",
            ratio((RUNS, f'{RUN_OUTCOME}="stuck"'), (RUNS,), by=[]),
            STUCK_RUNS,
        ).description("Runs that the repeat guard wrapped up, over all runs."),
        # The link searches for the event, because a run that was only watched has another outcome.
        bars("Stuck runs", events("stuck"), {"event": "roundtrace.stuck"}).description(
            "applied=false: the run would have been wrapped up, but went on."
        ),
    )


def runs():
    shown = {
        "all runs": {"gen_ai.operation.name": "invoke_agent"},
        "model refusals": MODEL_REFUSALS,
        "declines in text": DECLINES,
        "tool refusals": TOOL_REFUSALS,
        "repeats": REPEATS,
        "stuck": STUCK_RUNS,
        "round limit": ROUND_LIMITS,
        "budget": OVER_BUDGET,
        "errors": {"roundtrace.run.outcome": "error"},
    }
    opening = link(
        "Show its rounds",
        "/d/roundtrace-trace?var-trace=${__data.fields.traceID}",
    )
    in_jaeger = link("Open in Jaeger", "${jaeger:raw}/trace/${__data.fields.traceID}", new_tab=True)

    def found(title, tags):
        search = JaegerQuery(
            queryType="search",
            service="$service",
            tags=f'gen_ai.agent.name="$agent" {tags}',
            limit=50,
        )
        panel = table.Panel().title(title).datasource(JAEGER).with_target(search)
        return panel.data_links([opening, in_jaeger]).span(12).height(18)

    return with_panels(
        board("Runs", one_agent=True).with_variable(choice("show", shown)),
        found("Recent runs", "$show"),
        found("Recent runs on $model", 'gen_ai.request.model="$model"'),
    )


def trace():
    """Jaeger's data source fails without an id, so only a link with one leads here."""
    return with_panels(
        dashboard.Dashboard("One run")
        .uid("roundtrace-trace")
        .description("Open this from Runs, or paste a trace id.")
        .link(OTHER_DASHBOARDS)
        .with_variable(dashboard.TextBoxVariable("trace").label("Trace id")),
        traces("Rounds", JaegerQuery(query="$trace")),
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "grafana"
    for make in overview, cost, guards, runs, trace:
        text = json.dumps(make().build(), cls=JSONEncoder, indent=1, sort_keys=True)
        (folder / f"{make.__name__}.json").write_text(text + "\n")
