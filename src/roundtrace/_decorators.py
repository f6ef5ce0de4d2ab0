"""`@agent` and `@tool`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from ._context import defaults_here
from ._eager import with_eager_keywords
from ._options import Options, checked, require_plain_function, require_text
from ._run import Run
from ._tool_call import Tool
from ._wrapping import Activity, wrap

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MADE_UNDER = "roundtrace defaults"  # No parameter can have this name.


def _defaults_as_keywords() -> dict[str, Any]:
    return {_MADE_UNDER: defaults_here()}


class _AgentCall(Activity):
    follows_streams = True

    def __init__(self, options: dict[str, Any], kwargs: dict[str, Any]) -> None:
        self._run = Run(options)
        self.scope = self._run._start(kwargs.pop(_MADE_UNDER, None))

    def end(self, error: BaseException | None, result: Any = None) -> None:
        self._run._state.end(error)


def _decorate(wrap_named: Callable[[Callable[..., Any], str], Any], function: Any) -> Any:
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(_decorate(wrap_named, function.__func__))
    if isinstance(function, type) or not callable(function):
        raise TypeError(
            f"roundtrace's decorators take a function, not {type(function).__name__}: give options "
            "by keyword (name=...), and put the decorator below a framework's own"
        )
    named = function.func if isinstance(function, partial) else function
    return wrap_named(function, getattr(named, "__name__", type(named).__name__))


@overload
def agent(function: _Function, /, **options: Unpack[Options]) -> _Function: ...
@overload
def agent(**options: Unpack[Options]) -> Callable[[_Function], _Function]: ...
def agent(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Trace each call of the function as a run, with a span for every round and tool call.

    With no options it only watches. `max_tool_rounds` and `repeats` turn the guards on.
    """
    given = checked(options)

    def wrap_named(function: Callable[..., Any], own_name: str) -> Any:
        named = {"name": own_name, **given}
        wrapper = wrap(function, lambda _, kwargs: _AgentCall(named, kwargs))
        return with_eager_keywords(wrapper, _defaults_as_keywords)

    return partial(_decorate, wrap_named) if function is None else _decorate(wrap_named, function)


@overload
def tool(
    function: _Function, /, *, name: str | None = None, failed: Callable[[Any], bool] | None = None
) -> _Function: ...
@overload
def tool(
    *, name: str | None = None, failed: Callable[[Any], bool] | None = None
) -> Callable[[_Function], _Function]: ...
def tool(
    function: Any = None, /, *, name: str | None = None, failed: Callable[[Any], bool] | None = None
) -> Any:
    """Give a tool an exact span and outcome, and let the guards refuse it.

    `name` is the name that the model uses. `failed(result)` marks a result as a failure.
    Outside a run the function just runs.
    """
    if name is not None:
        require_text("name", name)
    if failed is not None:
        require_plain_function("failed", failed)

    def wrap_named(function: Callable[..., Any], own_name: str) -> Any:
        return wrap(function, Tool(function, name or own_name, failed).begin)

    return partial(_decorate, wrap_named) if function is None else _decorate(wrap_named, function)
