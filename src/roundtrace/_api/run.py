"""`Run`, which is what users see of a run, and the functions that start or find one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import TracebackType
from typing import Any, Self, Unpack

from opentelemetry import trace

from roundtrace import _hooks
from roundtrace._base.background import Preparation
from roundtrace._base.options import Options, RunOptions, checked, merged
from roundtrace._base.records import ToolCost, ToolResult, Usage
from roundtrace._base.safety import contained
from roundtrace._export.router import router
from roundtrace._runtime import context, totals
from roundtrace._runtime.defaults import Defaults, applied, for_a_run, inside_a_run
from roundtrace._runtime.run import RunState
from roundtrace._runtime.run_return import end_run

from .manual import ManualRound, manual_request


def _prepare() -> None:
    _hooks.install()
    router.import_what_they_need()


_first_run = Preparation("preparing the first run", _prepare)


async def prepare_off_loop() -> None:
    """Before an async run starts, so that the imports for our providers do not stall the loop."""
    if not _first_run.is_done and router.needs_providers_of_our_own():
        await _first_run.wait_off_loop()


class Run:
    """One call of an agent, with its usage and cost so far.

    Get one from `roundtrace.run(...)`, as a context manager for `with` or `async with`, or from
    `roundtrace.current_run()`. It can be read from any thread, also after it has ended. Reading
    one that has not been entered raises `RuntimeError`, and so does entering one twice.

    Example:
        >>> with roundtrace.run("research") as run:
        ...     pass
        >>> run.usage.input_tokens, run.cost
        (None, None)
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._started: RunState | None = None

    def _start(self, made_under: Defaults | None = None) -> context.Scope:
        """`made_under` is the defaults at the place where a generator or coroutine was made."""
        if self._started is not None:
            raise RuntimeError("a run can be entered once; call roundtrace.run(...) again")
        _hooks.install()
        frame, outer = context.current_frame(), for_a_run(context.defaults_here(), made_under)
        options = merged(outer.options, self._options) if outer else self._options
        parent = frame.run if frame and frame.run.returned_at is None else None
        redact = self._redacted if "redact" in options else None
        state = self._started = RunState(options, parent, redact)
        state.public = self
        return context.ResumableScope(
            context.Frame(state), state.context, inside_a_run(options, outer)
        )

    def _redacted(self, text: str) -> str:
        state = self._state
        redact: Any = state.options["redact"]
        redacted = context.call_listener(redact, text, state, state.context)
        return str.__str__(redacted) if isinstance(redacted, str) else "[left out: redact failed]"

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
        del self._scope  # It refers to the run before, and a chain of jobs would keep them all.
        end_run(self._state, error)

    async def __aenter__(self) -> Self:
        await prepare_off_loop()
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)

    @property
    def name(self) -> str:
        """The agent's name, as it is exported."""
        return self._state.telemetry.agent

    @property
    def usage(self) -> Usage:
        """What the provider has reported for this run's own calls, open streams included."""
        return self._state.add_up(totals.usage_of, with_nested=False)

    @property
    def total_usage(self) -> Usage:
        """Like `usage`, together with all the runs that are nested in this one."""
        return self._state.add_up(totals.usage_of, with_nested=True)

    @property
    def last_round_usage(self) -> Usage:
        """What the provider has reported for the round that started last."""
        return self._state.read(totals.Totals.last_round_usage)

    @property
    def has_recorded_round(self) -> bool:
        """Whether a round has started."""
        return self._state.read(lambda own, _: own.rounds > 0)

    @property
    def cost(self) -> float | None:
        """US dollars, summed over this run's own calls that have a price; None if none has."""
        return self._state.add_up(totals.cost_so_far, with_nested=False)

    @property
    def total_cost(self) -> float | None:
        """Like `cost`, together with all the runs that are nested in this one."""
        return self._state.add_up(totals.cost_so_far, with_nested=True)

    @property
    def cost_is_complete(self) -> bool:
        """False if `total_cost` is only a lower bound, as some call has no usage or no price."""
        return self._state.add_up(totals.is_complete, with_nested=True)

    @property
    def cost_by_tool(self) -> dict[str, ToolCost]:
        """An estimate of the part of the totals that is each tool's results, the largest first."""
        return self._state.add_up(totals.cost_by_tool, with_nested=True)

    @property
    def trace_id(self) -> str | None:
        """The 32 hex digits that find the run in a viewer; None if nothing is being traced."""
        found = trace.get_current_span(self._state.context).get_span_context()
        return trace.format_trace_id(found.trace_id) if found.is_valid else None

    def count_of(self, tool: str, arguments: Mapping[str, Any] | str | None = None) -> int:
        """How often this run has called `tool` with these arguments, given as data or as JSON.

        Example:
            >>> with roundtrace.run("research") as run:
            ...     run.count_of("search", {"query": "carriers"})
            0
        """
        return self._state.ask(lambda loop, _: loop.count_of(tool, arguments))

    def attach_notices[M](self, messages: Iterable[M]) -> list[M]:
        """A new list with the guards' text in it, to keep as the history and to send next.

        Models that sign their thinking need this, as the text must then last beyond the run.
        Call it before each request, after adding the tool results.

        Args:
            messages: The conversation so far, in the provider's format. It is not changed.
        """
        state, history = self._state, list(messages)
        with contained("attaching notices"):
            return state.ask(lambda loop, now: loop.attach_notices(history, now))
        return history

    def take_notices(self) -> str | None:
        """The guards' text that is due, for a loop on `round()` to send. Each text comes once."""
        return self._state.ask(lambda loop, now: loop.manual.take_text(now)) or None

    @property
    def tools_allowed(self) -> bool:
        """False once the run is being wrapped up: a loop on `round()` must now forbid tools."""
        return self._state.ask(lambda loop, now: loop.manual.tools_allowed(now))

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

        Args:
            provider: The provider's name, which also chooses the price list.
            model: The model that is asked.
            input: The request's message or messages. They are read only if content is captured.
            tools: The tools on offer, as names or as definitions.
            tool_results: How the last round's calls of undecorated tools went.

        Raises:
            ValueError: If an argument is invalid.
            LimitExceeded: On entering the block, if the model has twice refused to answer.

        Example:
            >>> with roundtrace.run("research") as run, run.round(provider="acme") as round_:
            ...     round_.finish(usage=roundtrace.Usage(input_tokens=12, output_tokens=3))
        """
        request = manual_request(provider, model, input, tools)
        return ManualRound(self._state.for_new_work(), request, tool_results)


def run(name: str | None = None, **options: Unpack[RunOptions]) -> Run:
    """Trace a `with` or `async with` block as one run of an agent.

    Args:
        name: The agent's name. It is a metric label, so use few.
        max_tool_rounds: Warns the model as its tool rounds run out, and then has it answer.
        warn: When and how the model is warned.
        repeats: Turns on repeat notices and tool refusal, and has a stuck model answer.
        budget: The most that the run and its nested runs may use. It ends in an answer too.
        answer_tools: The tools through which the model gives its final answer.
        single_turn: True if the history ends with the run. Claude's signed thinking needs to know.
        capture_content: True records prompts, replies, arguments and results. See `agent`.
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
        TypeError: If there is no such option.

    Example:
        >>> with roundtrace.run("research", max_tool_rounds=10) as run:
        ...     pass  # The agent's loop goes here.
    """
    return Run(checked({"name": name, **options}))


def defaults(**options: Unpack[Options]) -> AbstractContextManager[None]:
    """Set defaults for the runs that start inside a `with` block. Blocks nest.

    A run's own value wins, field by field; of two limits or budgets, the smaller wins. The defaults
    also reach tasks, pool work, generators and coroutines that are made inside the block.

    Args:
        **options: Any option of `agent`.

    Raises:
        ValueError: If an option's value is invalid. The message names the option.
        TypeError: If there is no such option.

    Example:
        >>> with roundtrace.defaults(conversation_id="ticket-42", max_tool_rounds=20):
        ...     pass  # Call the agents here.
    """
    return _defaults_block(checked(options))


@contextmanager
def _defaults_block(options: Options) -> Iterator[None]:
    _hooks.install()  # A thread pool must carry the defaults even before the first run.
    with applied(Defaults(options, context.defaults_here(), ended=False)):
        yield


def current_run() -> Run | None:
    """The innermost run that the calling code belongs to, or None outside any run.

    Example:
        >>> @roundtrace.agent
        ... def research():
        ...     return roundtrace.current_run().name
        >>> research()
        'research'
    """
    frame = context.current_frame()
    return frame.run.public if frame else None
