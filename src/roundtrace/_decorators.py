"""`@agent` and `@tool`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from ._options import Options, checked, require_plain_function, require_text
from ._run import Run
from ._tool_call import Tool
from ._wrapping import Activity, Begin, wrap

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _AgentCall(Activity):
    follows_streams = True

    def __init__(self, options: dict[str, Any]) -> None:
        self._run = Run(options)
        self.scope = self._run._start()

    def end(self, error: BaseException | None, result: Any = None) -> None:
        self._run._state.end(error)


def _decorate(make_begin: Callable[[Callable[..., Any], str], Begin], function: Any) -> Any:
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(_decorate(make_begin, function.__func__))
    if isinstance(function, type) or not callable(function):
        raise TypeError(
            f"roundtrace's decorators take a function, not {type(function).__name__}: give options "
            "by keyword (name=...), and put the decorator below a framework's own"
        )
    named = function.func if isinstance(function, partial) else function
    return wrap(function, make_begin(function, getattr(named, "__name__", type(named).__name__)))


@overload
def agent(function: _Function, /, **options: Unpack[Options]) -> _Function: ...
@overload
def agent(**options: Unpack[Options]) -> Callable[[_Function], _Function]: ...
def agent(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Trace each call of the function as a run, with a span for every round and tool call.

    With no options it only watches. `max_tool_rounds` and `repeats` turn the guards on.
    """
    given = checked(options)

    def make_begin(_: Callable[..., Any], own_name: str) -> Begin:
        named = {"name": own_name, **given}
        return lambda *_: _AgentCall(named)

    return partial(_decorate, make_begin) if function is None else _decorate(make_begin, function)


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

    def make_begin(function: Callable[..., Any], own_name: str) -> Begin:
        return Tool(function, name or own_name, failed).begin

    return partial(_decorate, make_begin) if function is None else _decorate(make_begin, function)
