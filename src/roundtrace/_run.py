"""`Run`: what users see of a run."""

from collections.abc import Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

from opentelemetry import context as otel

from . import _hooks
from ._context import Frame, ResumableScope, Scope, current_frame
from ._formats.base import short
from ._guards.repeats import identity, parse_arguments
from ._manual import ManualRound, as_messages, require_all
from ._options import UnnamedOptions, checked, require_text, settings_for
from ._records import Endpoint, Request, ToolResult, Usage
from ._safety import contained
from ._state import RunState

_Message = TypeVar("_Message")


class Run:
    """One call of an agent: a context manager, made by `run()` or by the `agent` decorator."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._started: RunState | None = None

    def _start(self) -> Scope:
        if self._started is not None:
            raise RuntimeError("a run can be entered once; call roundtrace.run(...) again")
        _hooks.install()
        self._started = RunState(settings_for(self._options), otel.get_current())
        self._started.public = self
        return ResumableScope(Frame(self._started), self._started.context)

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
        return ManualRound(self._state, request, tool_results)


def run(name: str | None = None, **options: Unpack[UnnamedOptions]) -> Run:
    """Trace a block as one run of an agent. Takes the options of `agent`."""
    return Run(checked({"name": name, **options}))


def current_run() -> Run | None:
    """The innermost run that the calling code belongs to."""
    frame = current_frame()
    return frame.run.public if frame else None
