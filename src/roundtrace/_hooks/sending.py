"""The wrappers that go around an SDK's call. A hook supplies only what is particular to it."""

from collections.abc import Callable
from typing import Any

from roundtrace._base.safety import report_fault
from roundtrace._pricing.loading import price_list
from roundtrace._runtime.context import current_frame
from roundtrace._runtime.run import RunState

from .exchange import Exchange
from .patching import Method

Follow = Callable[[Exchange, Any], Any]
"""Hooks the SDK's result in place. A generator cannot be hooked, so its stand-in is returned."""

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Outgoing = tuple[tuple[Any, ...], dict[str, Any], Exchange | None]
"""The arguments to send. Without an exchange they are sent unrecorded."""

Intercept = Callable[[RunState, tuple[Any, ...], dict[str, Any]], Outgoing]
"""Reads a call's arguments and begins its exchange. It raises only what the caller must see."""


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> Any:
    return kwargs[name] if name in kwargs else args[index]


def with_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str, value: Any
) -> Arguments:
    if name in kwargs:
        return args, {**kwargs, name: value}
    return (*args[:index], value, *args[index + 1 :]), kwargs


def _followed(follow: Follow, exchange: Exchange, result: Any) -> Any:
    try:
        return follow(exchange, result) or result
    except Exception as fault:
        report_fault("watching a reply", fault)
        exchange.abandon()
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
                await price_list.wait_off_loop()
                args, kwargs, exchange = intercept(frame.run.for_new_work(), args, kwargs)
            if exchange is None:
                return await original(*args, **kwargs)
            try:
                with exchange.scope:
                    result = await original(*args, **kwargs)
            except BaseException as error:
                exchange.fail(error)
                raise
            return _followed(follow, exchange, result)

        return send

    return wrap
