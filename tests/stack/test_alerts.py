"""The shipped rules, at their shipped timings, from the SDK to a webhook."""

from concurrent.futures import ThreadPoolExecutor

from stack.servers import eventually

MODEL, TOOL, REPEATS = "ModelRefusalRateHigh", "ToolRefusalRateHigh", "RepeatRateHigh"
STUCK = "StuckRateHigh"


def test_alerts_fire_for_the_right_traffic_and_resolve(stack, send):
    send(stack.env, "healthy", healthy=40, refusing=1, looping=1, endless=1, overloaded=1)
    send(stack.env, "healthy", circling=1)
    send(stack.env, "quiet", refusing=1, overloaded=1, circling=1)
    send(stack.env, "circles", healthy=10, circling=2)
    earlier = stack.env | {"MINUTES_AGO": "120"}
    for service, declining in ("soured", 1), ("strict", 10):
        send(earlier, service, healthy=20 - declining, declining=declining)
        send(stack.env, service, healthy=10, declining=10)
    send(stack.env, "hung", hanging=1)
    send(stack.env, "unlucky", refusing=1, healthy=1)
    for minutes in "150", "90", "30":
        send(stack.env | {"MINUTES_AGO": minutes}, "rarely-used", refusing=2)
    send(stack.env, "healthy", dear=2)
    send(stack.env, "spender", dear=3)
    send(stack.env, "surge", refusing=15, looping=4)  # a new process's first and only burst
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: send(stack.env, "short-lived", refusing=1), range(30)))

    expected = {(MODEL, "surge"), (TOOL, "surge"), (REPEATS, "surge"), (MODEL, "short-lived")}
    expected |= {(STUCK, "circles"), ("SpendHigh", "spender"), ("DeclineRateRising", "soured")}
    expected |= {("RunHanging", "hung"), (MODEL, "rarely-used")}
    eventually(lambda: expected <= set(stack.notified("firing")), 240)
    # Every other service's traffic is older than these, so it has had its chance to fire.
    active = {
        (a["labels"]["alertname"], a["labels"]["service_name"])
        for a in stack.prometheus("alerts")["alerts"]
    }
    assert active == set(stack.notified("firing")) == expected
    assert stack.notified("firing")[TOOL, "surge"]["annotations"]["description"] == (
        "Agent support of surge: 20% of the calls to fetch_order were refused "
        "in the last ten minutes."
    )
    assert stack.value('roundtrace:rounds:count10m{service_name="short-lived"}') == 30
    refusals = 'roundtrace_rounds_total{roundtrace_round_outcome="refusal"}'
    assert stack.value(f"rate({refusals}[10m])") == 0  # what a naive rule would have seen

    send(stack.env, "surge", healthy=100)
    send(stack.env, "circles", healthy=20)
    recovered = {key for key in expected if key[1] in ("surge", "circles")}
    eventually(lambda: recovered == set(stack.notified("resolved")), 180)
