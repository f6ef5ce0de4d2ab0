"""A tool for clients' agents, and the check that a run has what the scripted model reported."""


def search(query: str) -> str:
    """Looks things up."""
    return "Nothing."


def check(model, captured, outcomes):
    assert [span.attributes["roundtrace.round.outcome"] for span in captured.rounds] == outcomes
    assert len(model.requests) == len(outcomes)
    run = captured.runs[0].attributes
    assert (run["roundtrace.run.input_tokens"], run["roundtrace.run.output_tokens"]) == (
        100 * len(outcomes),
        20 * len(outcomes),
    )
    assert len(captured.tools) == outcomes.count("tool_calls")
