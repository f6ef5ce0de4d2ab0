"""`@agent` and `@tool`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack, overload

from roundtrace._base.checks import require_plain_function, require_text
from roundtrace._base.options import Options, checked
from roundtrace._runtime.activity import Activity
from roundtrace._runtime.context import defaults_here
from roundtrace._runtime.run_return import end_run

from .eager import with_eager_keywords
from .run import Run, prepare_off_loop
from .tool import Tool
from .wrapping import wrap

_MADE_UNDER = "roundtrace defaults"  # No parameter can have this name.


def _defaults_as_keywords() -> dict[str, Any]:
    return {_MADE_UNDER: defaults_here()}


class _AgentCall(Activity):
    follows_streams = True

    def __init__(self, options: Options, kwargs: dict[str, Any]) -> None:
        self._run = Run(options)
        self.scope = self._run._start(kwargs.pop(_MADE_UNDER, None))

    def end(self, error: BaseException | None, result: Any = None) -> None:
        end_run(self._run._state, error)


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
def agent[F: Callable[..., Any]](function: F, /, **options: Unpack[Options]) -> F: ...
@overload
def agent[F: Callable[..., Any]](**options: Unpack[Options]) -> Callable[[F], F]: ...
def agent(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Trace each call of the function as a run, with a span for every round and tool call.

    It takes plain and async functions, both kinds of generator, and methods. With no options it
    only watches, and the function and its requests stay as they are.

    Args:
        name: The agent's name; by default the function's. It is a metric label, so use few.
        max_tool_rounds: Warns the model as its tool rounds run out, and then has it answer.
        warn: When and how the model is warned.
        repeats: Turns on repeat notices and tool refusal, and has a stuck model answer.
        budget: The most that the run and its nested runs may use. It ends in an answer too.
        answer_tools: The tools through which the model gives its final answer. They stay available
            when other tools are forbidden. The usual frameworks' ones are known already.
        single_turn: True if the history ends with the run. On Claude models that sign their
            thinking, the guards add text only with this or with `Run.attach_notices`.
        capture_content: True records prompts, replies, arguments, results and error messages.
            "full" also repeats the whole conversation on every round. It is off by default,
            unless the standard variable turns it on.
        redact: Given each captured text, gives what to record in its place. Nested runs inherit it.
        stream_usage: A Chat Completions stream is asked for its usage, with the extra chunk
            hidden, on servers known to accept that. True asks on any server, and False on none.
        declined: Given an answer's first 300 characters, says whether the model declines. It takes
            the place of the built-in check, which False turns off.
        conversation_id: Goes on every span of the run.
        attributes: These go on every span, also in nested runs. None leaves a key out.
        labels: The same, but these go on the counters too, so give few different values.
        on_round_started: Called with a `RoundInfo` before each round.
        on_round_ended: Called with a `RoundInfo` after each round.

    Raises:
        ValueError: If an option's value is invalid. The message names the option.
        TypeError: If there is no such option, or the decorated object is not a function.
        LimitExceeded: From a provider call in the run, if the model twice refuses to answer.

    Example:
        >>> @roundtrace.agent(max_tool_rounds=10, repeats=roundtrace.RepeatGuard())
        ... def support(ticket): ...
    """
    given = checked(options)

    def wrap_named(function: Callable[..., Any], own_name: str) -> Any:
        named: Options = {"name": own_name, **given}
        wrapper = wrap(function, lambda _, kwargs: _AgentCall(named, kwargs), prepare_off_loop)
        return with_eager_keywords(wrapper, _defaults_as_keywords)

    return partial(_decorate, wrap_named) if function is None else _decorate(wrap_named, function)


@overload
def tool[F: Callable[..., Any]](
    function: F, /, *, name: str | None = None, failed: Callable[[Any], bool] | None = None
) -> F: ...
@overload
def tool[F: Callable[..., Any]](
    *, name: str | None = None, failed: Callable[[Any], bool] | None = None
) -> Callable[[F], F]: ...
def tool(
    function: Any = None, /, *, name: str | None = None, failed: Callable[[Any], bool] | None = None
) -> Any:
    """Give a tool an exact span and outcome, and let the guards refuse it.

    Outside a run the function just runs. Put this below a framework's own tool decorator.

    Args:
        name: The name that the model uses; by default the function's.
        failed: Given a result, says whether it is a failure. An exception always is one.

    Raises:
        ValueError: If an option's value is invalid.
        ToolRefused: From a call of the tool, if a guard declines to run it.

    Example:
        >>> @roundtrace.tool(failed=lambda result: "error" in result)
        ... def search(query): ...
    """
    if name is not None:
        require_text("name", name)
    if failed is not None:
        require_plain_function("failed", failed)

    def wrap_named(function: Callable[..., Any], own_name: str) -> Any:
        return wrap(function, Tool(function, name or own_name, failed).begin)

    return partial(_decorate, wrap_named) if function is None else _decorate(wrap_named, function)
