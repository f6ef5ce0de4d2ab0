"""Runs a file of `examples/` as a user would, with its provider pointed at the scripted model."""

from .receiver import run_python
from .wire import Turn, calling


def provider_environment(url):
    return {
        "OPENAI_API_KEY": "fake",
        "OPENAI_BASE_URL": f"{url}/v1",
        "ANTHROPIC_API_KEY": "fake",
        "ANTHROPIC_BASE_URL": url,
        "GEMINI_API_KEY": "fake",
        "GOOGLE_GEMINI_BASE_URL": url,
        "AWS_ACCESS_KEY_ID": "fake",
        "AWS_SECRET_ACCESS_KEY": "fake",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": url,
        "COLUMNS": "200",
    }


def check_example(path, model):
    model.plays(calling("weather", city="Lisbon"), Turn("No umbrella."))
    done = run_python(path, env=provider_environment(model.url))
    assert done.stdout == "No umbrella.\n"
    assert "Sunny in Lisbon." in model.requests[1].text
    assert "forecast  2 rounds" in done.stderr
    assert "200 in, 40 out  $" in done.stderr
    assert done.stderr.count("tool weather") == 1
