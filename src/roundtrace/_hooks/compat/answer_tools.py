"""Learns which tools a framework takes its structured answer through, so the limit spares them.

A request that forces a tool call gives this away, but Claude allows no forcing while it thinks.
"""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from roundtrace._base.safety import contained
from roundtrace._hooks.patching import Method, replace_method
from roundtrace._runtime.context import current_frame


def patch(module: ModuleType) -> None:
    if module.__name__.startswith("pydantic_ai"):
        replace_method(module, "Model.prepare_request", _pydantic_ai)
    else:
        replace_method(module, "ChatAnthropic.bind_tools", _langchain)


def _note(tools: Iterable[Any]) -> None:
    frame = current_frame()
    if frame is not None:
        named = [tool.name for tool in tools if hasattr(tool, "name")]
        frame.run.ask(lambda loop, _: loop.answer_tools.update(named))


def _pydantic_ai(original: Method) -> Method:
    def prepare_request(*args: Any, **kwargs: Any) -> Any:
        prepared = original(*args, **kwargs)
        with contained("reading a framework's tools"):
            _note(prepared[1].output_tools)
        return prepared

    return prepare_request


def _langchain(original: Method) -> Method:
    def bind_tools(model: Any, tools: Any, *args: Any, **kwargs: Any) -> Any:
        # The agent asks for "any" when one of these tools gives its answer, without saying which.
        if kwargs.get("tool_choice") == "any" and isinstance(tools, list):
            with contained("reading a framework's tools"):
                _note(tools)
        return original(model, tools, *args, **kwargs)

    return bind_tools
