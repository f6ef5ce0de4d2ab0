"""`Run`: what users see of a run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

from opentelemetry import context as otel

from . import _hooks
from ._context import Frame, ResumableScope, Scope, current_frame, defaults_here
from ._defaults import Defaults, applied
from ._formats.base import short
from ._guards.repeats import identity, parse_arguments
from ._manual import ManualRound, as_messages, require_all
from ._options import Options, Settings, UnnamedOptions, checked, merged, require_text
from ._records import Endpoint, Request, ToolResult, Usage
from ._safety import contained
from ._state import RunState

_Message = TypeVar("_Message")


class Run:
    """One call of an agent: a context manager, made by `run()` or by the `agent` decorator."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._started: RunState | None = None

    def _start(self, made_under: Defaults | None = None) -> Scope:
        """`made_under` is what applied where a generator or coroutine was made."""
        if self._started is not None:
            raise RuntimeError("a run can be entered once; call roundtrace.run(...) again")
        _hooks.install()
        outer = defaults_here()
        if made_under is not None and made_under is not outer:
            outer = Defaults(made_under.options, outer, ended=True)
        options = merged(outer.options, self._options) if outer else self._options
        self._started = RunState(Settings(**options), otel.get_current())
        self._started.public = self
        return ResumableScope(Frame(self._started), self._started.context, outer)

    @property
    def _state(self) -> RunState:
        if self._started is None:
            raise RuntimeError("this run has not started; use `with roundtrace.run(...) as run:`")
        return self._started

    def __enter__(self) -> Self:
        self._scope = self._start()
        self._scope.__enter__()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._scope.__exit__()
        self._state.end(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)

    @property
    def name(self) -> str:
        return self._state.name

    @property
    def usage(self) -> Usage:
        """The sum of what the provider has reported so far, open streams included."""
        with (state := self._state).lock:
            return state.totals.usage(state.open_rounds)

    @property
    def last_round_usage(self) -> Usage:
        with (state := self._state).lock:
            return state.totals.last_round_usage(state.open_rounds)

    @property
    def has_recorded_round(self) -> bool:
        return self._state.round_count > 0

    @property
    def cost(self) -> float | None:
        """US dollars, summed over the rounds that have a price; None if none has."""
        with (state := self._state).lock:
            return state.totals.cost(state.open_rounds)

    def count_of(self, tool: str, arguments: Mapping[str, Any] | str | None = None) -> int:
        """How often this run has called `tool` with these arguments, given as data or as JSON."""
        state = self._state
        with state.lock:
            state.loop.register_streamed_calls()
            key = identity(tool, parse_arguments(arguments))
            return state.loop.steering.repeats.calls.get(key, 0) if key else 0

    def attach_notices(self, messages: Iterable[_Message]) -> list[_Message]:
        """A new list with the guards' text in it, to keep as the history and to send next.

        Call it after adding the tool results. The text then lasts beyond the run.
        """
        state, history = self._state, list(messages)
        with contained("attaching notices"):
            return state.loop.attach_notices(history)
        return history

    def take_notices(self) -> str | None:
        """The guards' text that is due, for a loop on `round()` to send. Each comes once."""
        with self._state.lock:
            return self._state.loop.steering.take_text() or None

    @property
    def tools_allowed(self) -> bool:
        """False at the round limit: a loop on `round()` should now forbid tool calls."""
        steering = self._state.loop.steering
        with self._state.lock:
            if steering.budget is None or not steering.budget.forbids_tools:
                return True
            steering.report_limit(None)
            return False

    def round(
        self,
        *,
        provider: str,
        model: str | None = None,
        input: Any = None,  # noqa: A002 - a name of the contract
        tools: Sequence[Any] = (),
        tool_results: Sequence[ToolResult] = (),
    ) -> ManualRound:
        """Record one call of a provider that roundtrace does not hook.

        `tools` names the tools on offer; `tool_results` tells how the last round's calls went.
        """
        require_text("provider", provider)
        if model is not None:
            require_text("model", model)
        require_all("tool_results", tool_results, ToolResult)
        request = Request(
            "chat",
            Endpoint(short(provider) or ""),
            short(model),
            as_messages(input),
            as_messages(tools),
            body={},
            parameters={},
        )
        return ManualRound(self._state.for_new_work(), request, tool_results)


def run(name: str | None = None, **options: Unpack[UnnamedOptions]) -> Run:
    """Trace a block as one run of an agent. Takes the options of `agent`."""
    return Run(checked({"name": name, **options}))


def defaults(**options: Unpack[Options]) -> AbstractContextManager[None]:
    """Set defaults for the runs that start inside the `with` block. Blocks nest.

    A run's own value wins, field by field; of two `max_tool_rounds`, the smaller wins.
    """
    return _defaults_block(checked(options))


@contextmanager
def _defaults_block(options: dict[str, Any]) -> Iterator[None]:
    _hooks.install()  # A thread pool must carry the defaults even before the first run.
    with applied(Defaults(options, defaults_here(), ended=False)):
        yield


def current_run() -> Run | None:
    """The innermost run that the calling code belongs to."""
    frame = current_frame()
    return frame.run.public if frame else None
