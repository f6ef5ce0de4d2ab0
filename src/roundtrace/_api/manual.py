"""`run.round(...)`: rounds of a provider that has no hook."""

from collections.abc import Sequence
from dataclasses import asdict
from types import TracebackType
from typing import Any, Self, get_args

from roundtrace._base.checks import require_count, require_text
from roundtrace._base.records import (
    UNKNOWN_USAGE,
    Endpoint,
    RefusalReason,
    Reply,
    Request,
    ToolCall,
    ToolResult,
    Usage,
    short,
)
from roundtrace._base.safety import contained
from roundtrace._formats.any_format import ANY_FORMAT
from roundtrace._formats.fields import view
from roundtrace._formats.parts import Result, opening
from roundtrace._loop.conversations import Placement
from roundtrace._pricing.loading import price_list
from roundtrace._runtime.context import Frame, Scope
from roundtrace._runtime.round import Round
from roundtrace._runtime.round_end import end_round
from roundtrace._runtime.round_start import open_round, steer
from roundtrace._runtime.run import RunState


def _as_messages(value: Any) -> Sequence[Any]:
    """One message or several. An iterator is left unread, as the provider still needs it."""
    if value is None:
        return ()
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _opening(output: Any) -> str:
    with contained("reading a reply"):
        for message in _as_messages(output)[:1]:
            return opening(message if isinstance(message, str) else view(message).get("content"))
    return ""


def _require_all(option: str, values: Sequence[Any], kind: type) -> None:
    if not isinstance(values, (list, tuple)) or not all(isinstance(v, kind) for v in values):
        raise ValueError(f"{option} must be a list of roundtrace.{kind.__name__}")


def manual_request(provider: str, model: str | None, messages: Any, tools: Any) -> Request:
    require_text("provider", provider)
    if model is not None:
        require_text("model", model)
    endpoint, messages = Endpoint(short(provider) or ""), _as_messages(messages)
    return Request("chat", endpoint, short(model), messages, _as_messages(tools), {}, {})


class ManualRound:
    """One call of a provider that has no hook: the context manager that `Run.round` returns.

    Make the call inside its `with` or `async with` block, and report the reply with `finish`. An
    exception in the block is recorded, and goes on to the caller.
    """

    def __init__(self, run: RunState, request: Request, results: Sequence[ToolResult]) -> None:
        _require_all("tool_results", results, ToolResult)
        self._run, self._request, self._results = run, request, results
        self._round: Round | None = None
        self._reply = Reply()

    def __enter__(self) -> Self:
        placement = Placement(ANY_FORMAT, self._request, is_manual=True)
        steer(self._run, placement, [Result(*given, raw=given.output) for given in self._results])
        self._round = open_round(self._run, placement, {})
        self._round.read = lambda: self._reply
        self._scope = Scope(Frame(self._run, in_round=True), self._round.context)
        self._scope.__enter__()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._scope.__exit__()
        self._reply.complete = self._reply.complete or error is None
        if self._round is not None:
            end_round(self._run, self._round, error)

    async def __aenter__(self) -> Self:
        await price_list.wait_off_loop()
        return self.__enter__()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)

    def finish(
        self,
        *,
        usage: Usage | None = None,
        output: Any = None,
        tool_calls: Sequence[ToolCall] = (),
        response_model: str | None = None,
        response_id: str | None = None,
        finish_reason: str | None = None,
        refusal: RefusalReason | bool = False,
        truncated: bool = False,
    ) -> None:
        """Report the reply, which ends the round. Without this call its usage is unknown.

        Args:
            usage: The tokens that the provider reported.
            output: The reply's text or messages, for capture and to see if the model declines.
            tool_calls: The calls that the model asks the client to run.
            response_model: The model that answered.
            response_id: The provider's id for the reply.
            finish_reason: The provider's own word for why the reply ended.
            refusal: True, or the reason, if the model or the provider refused.
            truncated: True if the reply was cut off at a token limit.

        Raises:
            ValueError: If an argument is invalid.
            RuntimeError: If the round's block has not been entered.
        """
        if self._round is None:
            raise RuntimeError("finish() belongs inside `with run.round(...) as round_:`")
        if not isinstance(usage, Usage | None):
            raise ValueError(f"usage must be a roundtrace.Usage; got {type(usage).__name__}")
        for name, tokens in asdict(usage or UNKNOWN_USAGE).items():
            if tokens is not None:
                require_count(name, tokens, 0)
        _require_all("tool_calls", tool_calls, ToolCall)
        for call in tool_calls:
            require_text("a tool call's name", call.name)
        if not isinstance(refusal, bool) and refusal not in get_args(RefusalReason):
            raise ValueError(f"refusal must be True, False or one of {get_args(RefusalReason)}")
        self._reply = Reply(
            complete=True,
            id=short(response_id),
            model=short(response_model),
            usage=usage or UNKNOWN_USAGE,
            finish_reasons=(reason,) if (reason := short(finish_reason)) else (),
            tool_calls=[call._replace(name=short(call.name) or "") for call in tool_calls],
            refusal=("declined" if refusal else None) if isinstance(refusal, bool) else refusal,
            truncated=truncated,
            opening=_opening(output),
            output=lambda: [
                ANY_FORMAT.message(message, "assistant") for message in _as_messages(output)
            ],
        )
        end_round(self._run, self._round)
