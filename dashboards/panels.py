"""The queries, panels and links that the dashboards are built from."""

import json
from typing import NamedTuple
from urllib.parse import quote

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog import builder, variants
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as model

PROMETHEUS = model.DataSourceRef("prometheus", "prometheus")
JAEGER = model.DataSourceRef("jaeger", "jaeger")

# Every series keeps these, so that a click on it can name its traces.
_WHO = ["service_name", "gen_ai_agent_name"]
_FILTERS = ['service_name=~"$service"', 'gen_ai_agent_name=~"$agent"']
_METRICS_BY_MODEL = (
    "roundtrace_rounds",
    "roundtrace_cost",
    "roundtrace_unknown",
    "roundtrace_declines",
    "gen_ai_client",
)


class Query(NamedTuple):
    expression: str
    labels: list[str]


def count(metric, *matchers, by=(), window="$__interval"):
    """What a counter gained in a window, exactly; `servers/rules.yaml` says why not increase()."""
    filters = [*_FILTERS, *matchers]
    if metric.startswith(_METRICS_BY_MODEL):
        filters.append('gen_ai_request_model=~"$model"')
    series = f"{metric}{{{','.join(filters)}}}"
    now, before = (
        f"last_over_time({series}[{window}])",
        f"last_over_time({series}[1d] offset {window})",
    )
    labels = [] if by is None else [*_WHO, *by]
    return Query(f"sum by ({', '.join(labels)}) (({now} - {before} >= 0) or {now})", labels)


def gauge(aggregate, metric):
    return Query(f"{aggregate} by ({', '.join(_WHO)}) ({metric}{{{','.join(_FILTERS)}}})", _WHO)


def ratio(part, whole, *, by):
    above, below = (count(*side, by=by, window="$__rate_interval") for side in (part, whole))
    # Where there is traffic but no series for the part yet, the rate is 0 rather than missing.
    return Query(
        f"({above.expression} or 0 * {below.expression}) / ({below.expression} > 0)", above.labels
    )


def link(title, url=None, *, new_tab=False):
    # With its default placement, the SDK would hide the link in a menu.
    return dashboard.DashboardLink(title).url(url).target_blank(new_tab).placement(None)


def _search_link(query, tags):
    def value(given):
        return (
            f"${{__field.labels.{given}:percentencode}}" if given in query.labels else quote(given)
        )

    tags = {"gen_ai.agent.name": "gen_ai_agent_name", **tags}
    pairs = "%2C".join(
        f"{quote(json.dumps(tag))}%3A%22{value(given)}%22" for tag, given in tags.items()
    )
    period = "lookback=custom&start=${__from}000&end=${__to}000"
    url = f"${{jaeger:raw}}/search?service={value('service_name')}&tags=%7B{pairs}%7D&{period}"
    return link("Find these traces in Jaeger", url, new_tab=True)


def _target(query, prefix="", ref_id="A"):
    shown = [
        f"applied={{{{{name}}}}}" if name.endswith("applied") else f"{{{{{name}}}}}"
        for name in query.labels
    ]
    return (
        prometheus.Dataquery()
        .expr(query.expression)
        .legend_format(prefix + " ".join(shown))
        .ref_id(ref_id)
    )


def _graph(title, query, tags, unit):
    panel = (
        timeseries.Panel().title(title).datasource(PROMETHEUS).unit(unit).min(0).span(12).height(8)
    )
    legend = common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM)
    return (
        panel.interval("30s")
        .max_data_points(120)
        .legend(legend)
        .data_links([_search_link(query, tags)])
    )


def total(title, query, unit="short"):
    panel = stat.Panel().title(title).datasource(PROMETHEUS).unit(unit).span(4).height(4)
    value = common.ReduceDataOptions().calcs(["lastNotNull"])
    return (
        panel.no_value("0")
        .color_mode(styles.BigValueColorMode.NONE)
        .reduce_options(value)
        .with_target(_target(query).instant())
    )


def bars(title, query, tags, unit="short"):
    stacked = common.StackingConfig().mode(styles.StackingMode.NORMAL)
    panel = _graph(title, query, tags, unit).draw_style(styles.GraphDrawStyle.BARS)
    return panel.stacking(stacked).fill_opacity(80).with_target(_target(query))


def lines(title, query, tags, unit="percentunit"):
    return _graph(title, query, tags, unit).with_target(_target(query))


def quantiles(title, histogram, unit, tags=None):
    by = list((tags or {}).values())
    buckets = count(f"{histogram}_bucket", by=[*by, "le"], window="$__rate_interval")
    labels = buckets.labels[:-1]
    panel = _graph(title, Query("", labels), tags or {}, unit)
    for ref_id, percent in ("A", 50), ("B", 95):
        query = Query(f"histogram_quantile({percent / 100}, {buckets.expression})", labels)
        panel.with_target(_target(query, f"p{percent} ", ref_id))
    return panel


def traces(title, query):
    return (
        dashboard.Panel()
        .type("traces")
        .title(title)
        .datasource(JAEGER)
        .with_target(query)
        .span(24)
        .height(18)
    )


def label_filter(name, label, matchers="", *, single):
    variable = (
        dashboard.QueryVariable(name)
        .label(name.title())
        .datasource(PROMETHEUS)
        .query(f"label_values(roundtrace_rounds_total{{{matchers}}}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )
    if single:  # Jaeger searches by exact values
        return variable
    everything = model.VariableOption(text="All", value="$__all")
    return variable.multi(True).include_all(True).all_value(".*").current(everything)


def choice(name, tags_by_text):
    options = [
        model.VariableOption(
            text=text, value=" ".join(f"{tag}={value}" for tag, value in tags.items())
        )
        for text, tags in tags_by_text.items()
    ]
    listed = ",".join(f"{option.text} : {option.value}" for option in options)
    return (
        dashboard.CustomVariable(name)
        .label(name.title())
        .values(listed)
        .options(options)
        .current(options[0])
    )


class JaegerQuery(variants.Dataquery, builder.Builder):
    """The SDK has no builder for Jaeger."""

    def __init__(self, **fields):
        self._fields = fields

    def build(self):
        return self

    def to_json(self):
        return {"refId": "A", "datasource": JAEGER, **self._fields}
