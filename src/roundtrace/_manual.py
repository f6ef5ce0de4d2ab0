"""`run.round(...)`: rounds of a provider that has no hook."""

from collections.abc import Sequence
from dataclasses import asdict
from types import TracebackType
from typing import Any, Self, get_args

from ._context import Frame, Scope
from ._formats.base import short, text_part, view
from ._formats.openai_chat import ChatFormat
from ._options import require_count, require_text
from ._recorder import Round
from ._records import (
    UNKNOWN_USAGE,
    Message,
    RefusalReason,
    Reply,
    Request,
    ToolCall,
    ToolResult,
    Usage,
)
from ._safety import contained
from ._state import RunState
from ._steering import Placement
from ._telemetry.prices import price_list


class _AnyFormat(ChatFormat):
    """Reads text, messages in the Chat shape and, failing those, any data."""

    def message(self, message: Any, role: str = "user") -> Message:
        fields = view(message)
        role = short(fields.get("role")) or role
        if isinstance(message, str):
            return {"role": role, "parts": [text_part(message)]}
        if fields.get("content") or fields.get("tool_calls"):
            return super().message({**fields, "role": role})
        return {"role": role, "parts": [{"type": "roundtrace.data", "value": message}]}

    def definitions(self, tools: Sequence[Any]) -> list[Message]:
        return super().definitions([{"name": t} if isinstance(t, str) else t for t in tools])


_ANY = _AnyFormat()


def as_messages(value: Any) -> Sequence[Any]:
    """One message or several. An iterator is left unread, as the provider still needs it."""
    if value is None:
        return ()
    return list(value) if isinstance(value, (list, tuple)) else [value]


def require_all(option: str, values: Sequence[Any], kind: type) -> None:
    if not isinstance(values, (list, tuple)) or not all(isinstance(v, kind) for v in values):
        raise ValueError(f"{option} must be a list of roundtrace.{kind.__name__}")


class ManualRound:
    """The context manager that `Run.round` returns; `async with` works too."""

    def __init__(self, run: RunState, request: Request, results: Sequence[ToolResult]) -> None:
        self._run, self._request, self._results = run, request, results
        self._round: Round | None = None
        self._reply = Reply()

    def __enter__(self) -> Self:
        run, placement = self._run, Placement(_ANY)
        with run.lock:
            with contained("reading tool results"):
                run.loop.ledger.settle_rounds(run.loop.manual_rounds, self._results)
                run.loop.manual_rounds.clear()
            if not run.closed:
                run.loop.steering.apply_limit(placement)
        self._round = run.open_round(self._request, placement)
        self._round.read = lambda: self._reply
        self._scope = Scope(Frame(run, in_round=True), self._round.context)
        self._scope.__enter__()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._scope.__exit__()
        self._reply.complete = self._reply.complete or error is None
        self._end(error)

    async def __aenter__(self) -> Self:
        price_list.start_loading()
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
        """Report the reply, which ends the round. Without this call its usage is unknown."""
        if self._round is None:
            raise RuntimeError("finish() belongs inside `with run.round(...) as round_:`")
        if not isinstance(usage, Usage | None):
            raise ValueError(f"usage must be a roundtrace.Usage; got {type(usage).__name__}")
        for name, tokens in asdict(usage or UNKNOWN_USAGE).items():
            if tokens is not None:
                require_count(name, tokens, 0)
        require_all("tool_calls", tool_calls, ToolCall)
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
            output=lambda: [_ANY.message(message, "assistant") for message in as_messages(output)],
        )
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        round_, run = self._round, self._run
        if round_ is None or round_.ended:
            return
        with contained("applying the guards"), run.lock:
            # The loop may ask for the text and the limit before this round, or inside it.
            if run.loop.steering.budget and run.loop.steering.budget.forbids_tools:
                run.loop.steering.report_limit("not_asked_for")
            if self._reply.tool_calls:
                run.loop.steering.drop_text("not_asked_for")
                run.loop.manual_rounds.add(round_.index)
            round_.report(run.loop.steering.take_events())
        round_.end(error)
