"""Stuck runs that were only watched, or that ignored the wrap-up, on the real servers."""

from stack.servers import eventually
from stack.test_dashboards import ONE_AGENT, PANELS, filled, over_time, search_behind


def series_of(stack, title, service):
    (panel,) = [panel for panel in PANELS if panel["title"] == title]
    query = filled(panel["targets"][0]["expr"], ONE_AGENT | {"service": service})
    return panel, [series["metric"] for series in over_time(stack, query)]


def runs(stack, service, outcome):
    labels = f'service_name="{service}",roundtrace_run_outcome="{outcome}"'
    return stack.value(f"roundtrace_runs_total{{{labels}}}")


def test_a_watched_run_is_shown_but_not_in_the_stuck_rate(stack, send):
    send(stack.env, "watching", watched=1)
    eventually(lambda: runs(stack, "watching", "completed") == 1 == len(stack.traces("watching")))
    panel, (labels,) = series_of(stack, "Stuck runs", "watching")
    assert labels["roundtrace_guard_applied"] == "false"
    assert len(stack.traces(**search_behind(panel, labels))) == 1
    assert series_of(stack, "Stuck run rate", "watching")[1] == []


def test_a_call_after_the_wrap_up_is_shown_as_refused(stack, send):
    send(stack.env, "unruly", stubborn=1)
    eventually(lambda: runs(stack, "unruly", "stuck") == 1 == len(stack.traces("unruly")))
    panel, (labels,) = series_of(stack, "Tool refusals by tool", "unruly")
    assert labels["roundtrace_guard_reason"] == "stuck"
    assert labels["roundtrace_guard_applied"] == "true"
    assert len(stack.traces(**search_behind(panel, labels))) == 1
