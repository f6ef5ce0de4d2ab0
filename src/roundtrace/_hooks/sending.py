"""The wrappers that go around an SDK's call. A hook supplies only what is particular to it."""

from collections.abc import Callable
from typing import Any

from .._context import current_frame
from .._safety import report_fault
from .._state import RunState
from .._telemetry.prices import price_list
from .exchange import Exchange
from .patching import Method

Follow = Callable[[Exchange, Any], Any]
"""Hooks a result in place. A generator cannot be, so it returns the one to use instead."""

Call = tuple[tuple[Any, ...], dict[str, Any], Exchange | None]
"""The arguments to send. Without an exchange they are sent unrecorded."""

Intercept = Callable[[RunState, tuple[Any, ...], dict[str, Any]], Call]
"""Raises only what the caller is meant to see."""


def _followed(follow: Follow, exchange: Exchange, result: Any) -> Any:
    try:
        return follow(exchange, result) or result
    except Exception as fault:
        report_fault("watching a reply", fault)
        exchange.round.abandon()
        return result


def sending(intercept: Intercept, follow: Follow) -> Callable[[Method], Method]:
    def wrap(original: Method) -> Method:
        def send(*args: Any, **kwargs: Any) -> Any:
            frame, exchange = current_frame(), None
            if frame is not None and not frame.in_round:
                args, kwargs, exchange = intercept(frame.run.for_new_work(), args, kwargs)
            if exchange is None:
                return original(*args, **kwargs)
            try:
                with exchange.scope:
                    result = original(*args, **kwargs)
            except BaseException as error:
                exchange.fail(error)
                raise
            return _followed(follow, exchange, result)

        return send

    return wrap


def sending_async(intercept: Intercept, follow: Follow) -> Callable[[Method], Method]:
    def wrap(original: Method) -> Method:
        async def send(*args: Any, **kwargs: Any) -> Any:
            frame, exchange = current_frame(), None
            if frame is not None and not frame.in_round:
                args, kwargs, exchange = intercept(frame.run.for_new_work(), args, kwargs)
            if exchange is None:
                return await original(*args, **kwargs)
            try:
                with exchange.scope:
                    result = await original(*args, **kwargs)
            except BaseException as error:
                exchange.fail(error)
                raise
            try:
                if not (price_list.loaded or exchange.streamed):
                    await exchange.wait_for_prices()
            finally:
                result = _followed(follow, exchange, result)
            return result

        return send

    return wrap
