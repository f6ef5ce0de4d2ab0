"""Learns which tools a framework takes its structured answer through, so the limit spares them.

Their names are the application's to choose, so no list of the usual ones would do.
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
        model = "ChatAnthropic" if "anthropic" in module.__name__ else "BaseChatOpenAI"
        replace_method(module, f"{model}.bind_tools", _langchain)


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
        # The agent asks for "any" when a tool gives its answer. That tool has no code to run.
        if kwargs.get("tool_choice") == "any" and isinstance(tools, list):
            with contained("reading a framework's tools"):
                _note(t for t in tools if not getattr(t, "func", t) and not t.coroutine)
        return original(model, tools, *args, **kwargs)

    return bind_tools
