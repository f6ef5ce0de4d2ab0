"""The wrappers that go around an SDK's call. A hook supplies only what is particular to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._context import current_frame
from .._safety import contained
from .._state import RunState
from .exchange import Exchange
from .patching import Method


class Call(NamedTuple):
    """What to send, and how to follow the reply. Without an exchange it is sent unrecorded."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    exchange: Exchange | None
    follow: Callable[[Exchange, Any], Any]
    """Hooks the result in place. A generator cannot be, so it returns the one to use instead."""


# Gives None for a call that is of no interest. Raises only what the caller is meant to see.
Intercept = Callable[[RunState, tuple[Any, ...], dict[str, Any]], Call | None]


def _intercepted(
    intercept: Intercept, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call | None:
    frame = current_frame()
    return None if frame is None or frame.in_round else intercept(frame.run, args, kwargs)


def _follow(call: Call, exchange: Exchange, result: Any) -> Any:
    with contained("watching a reply"):
        return call.follow(exchange, result) or result
    exchange.round.abandon()
    return result


def sending(intercept: Intercept) -> Callable[[Method], Method]:
    def wrap(original: Method) -> Method:
        def send(*args: Any, **kwargs: Any) -> Any:
            call = _intercepted(intercept, args, kwargs)
            if call is None:
                return original(*args, **kwargs)
            if call.exchange is None:
                return original(*call.args, **call.kwargs)
            with call.exchange:
                result = original(*call.args, **call.kwargs)
            return _follow(call, call.exchange, result)

        return send

    return wrap


def sending_async(intercept: Intercept) -> Callable[[Method], Method]:
    def wrap(original: Method) -> Method:
        async def send(*args: Any, **kwargs: Any) -> Any:
            call = _intercepted(intercept, args, kwargs)
            if call is None:
                return await original(*args, **kwargs)
            if call.exchange is None:
                return await original(*call.args, **call.kwargs)
            with call.exchange:
                result = await original(*call.args, **call.kwargs)
            try:
                if not call.exchange.streamed:
                    await call.exchange.wait_for_prices()
            finally:
                result = _follow(call, call.exchange, result)
            return result

        return send

    return wrap
