"""CrewAI has an environment of its own, as it needs an older Python."""

import crewai
import pytest
from crewai.tools import tool
from support.counted import check, search
from support.wire import Turn, calling

import roundtrace

pytestmark = pytest.mark.filterwarnings("ignore")


def test_crewai(model, captured, tmp_path, monkeypatch):
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path))
    model.plays(calling(query="a"), Turn())
    llm = crewai.LLM("openai/gpt-4o", base_url=f"{model.url}/v1", api_key="fake")
    finder = crewai.Agent(role="Finder", goal="Find", backstory="-", llm=llm, tools=[tool(search)])
    task = crewai.Task(description="Find it.", expected_output="Text", agent=finder)
    assert roundtrace.agent(crewai.Crew(agents=[finder], tasks=[task]).kickoff)().raw == "Done."
    check(model, captured, ["tool_calls", "answer"])
