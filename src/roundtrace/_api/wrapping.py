"""Wraps any kind of function so that its whole execution is one activity."""

import functools
import inspect
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from roundtrace._base.asyncs import adopt
from roundtrace._base.safety import contained
from roundtrace._loop.refusals import Refusal
from roundtrace._runtime.activity import Activity

from .annotations import share_annotations

Begin = Callable[[tuple[Any, ...], dict[str, Any]], Activity | Refusal | None]
"""Given a call's arguments: its activity, None to call it untraced, or what to give instead."""
Prepare = Callable[[], Awaitable[None]] | None
"""Awaited before an async function begins."""


def wrap(function: Callable[..., Any], begin: Begin, prepare: Prepare = None) -> Callable[..., Any]:
    if inspect.isasyncgenfunction(function):
        wrapper = _async_generator_wrapper(function, begin, prepare)
    elif inspect.isgeneratorfunction(function):
        wrapper = _generator_wrapper(function, begin)
    elif inspect.iscoroutinefunction(function):
        wrapper = _coroutine_wrapper(function, begin, prepare)
    else:
        wrapper = _plain_wrapper(function, begin)
    functools.update_wrapper(wrapper, function)
    share_annotations(function, wrapper)
    return wrapper


def _plain_wrapper(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    is_awaited = False  # An async function under another, plain decorator shows only when called.

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_awaited
        activity = begin(args, kwargs)
        if isinstance(activity, Refusal):
            return _give_when_awaited(activity) if is_awaited else activity.give()
        with activity or _Untraced():
            result = function(*args, **kwargs)
        is_awaited = type(result) is CoroutineType
        return _conclude(activity, result) if activity else result

    return wrapper


async def _give_when_awaited(refusal: Refusal) -> Any:
    return refusal.give()


def _coroutine_wrapper(
    function: Callable[..., Awaitable[Any]], begin: Begin, prepare: Prepare = None
) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        if prepare:
            await prepare()
        activity = begin(args, kwargs)
        if not isinstance(activity, Activity):
            return activity.give() if activity else await function(*args, **kwargs)
        with activity:
            result = await function(*args, **kwargs)
        return _conclude(activity, result)

    return wrapper


def _generator_wrapper(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        activity = begin(args, kwargs) or _Untraced()
        if isinstance(activity, Refusal):
            return activity.give()
        with activity:
            generator = function(*args, **kwargs)
        resume, argument = generator.send, None
        while True:
            with activity:
                try:
                    item = resume(argument)
                except StopIteration as stop:
                    result = stop.value
                    break
            try:
                resume, argument = generator.send, (yield item)
            except GeneratorExit:
                with activity:
                    generator.close()
                    raise
            except BaseException as error:
                resume, argument = generator.throw, error
        activity.end(None, result)
        return result

    return wrapper


def _async_generator_wrapper(
    function: Callable[..., Any], begin: Begin, prepare: Prepare = None
) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        if prepare:
            await prepare()
        activity = begin(args, kwargs) or _Untraced()
        if isinstance(activity, Refusal):
            activity.give()
            return
        with activity:
            generator = function(*args, **kwargs)
        step = adopt(generator)
        while True:
            with activity:
                try:
                    item = await step
                except StopAsyncIteration:
                    break
            try:
                step = generator.asend((yield item))
            except GeneratorExit:
                with activity:
                    await generator.aclose()
                    raise
            except BaseException as error:
                step = generator.athrow(error)
        activity.end(None)

    return wrapper


class _Untraced(Activity):
    def end(self, error: BaseException | None, result: Any = None) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass


def _conclude(activity: Activity, result: Any) -> Any:
    """End the activity, unless the function only returned work that has yet to be done."""
    if type(result) is CoroutineType:  # An async function is under another, plain decorator.
        return _follower(activity, result)
    if activity.follows_streams:
        if _is_new_generator(result):
            return _follower(activity, result)
        with contained("following a returned stream"):
            if (field := _deferred_field(result)) is not None:
                setattr(result, field, _follower(activity, getattr(result, field)))
                return result
    activity.end(None, result)
    return result


def _is_new_generator(value: Any) -> bool:
    if type(value) is GeneratorType:
        return inspect.getgeneratorstate(value) == inspect.GEN_CREATED
    if type(value) is AsyncGeneratorType:
        return inspect.getasyncgenstate(value) == inspect.AGEN_CREATED
    return False


def _deferred_field(result: Any) -> str | None:
    """Where an object keeps a request that it sends later, or the body that it streams later."""
    packages = {base.__module__.partition(".")[0] for base in type(result).__mro__}
    if "starlette" in packages:
        return "body_iterator" if _is_new_generator(vars(result).get("body_iterator")) else None
    if type(result).__name__.endswith("Manager") and packages & {"openai", "anthropic"}:
        return next(
            (f for f in vars(result) if f.endswith(("_api_request", "_request_func"))), None
        )
    return None


def _follower(activity: Activity, work: Any) -> Any:
    """A coroutine, generator or function like `work`, which does it as part of the activity."""
    wrappers: dict[type, Callable[..., Any]] = {
        CoroutineType: _coroutine_wrapper,
        GeneratorType: _generator_wrapper,
        AsyncGeneratorType: _async_generator_wrapper,
    }

    def begin(*_: object) -> Activity:
        dropped.detach()
        return activity

    if type(work) in wrappers:
        follower = wrappers[type(work)](lambda: work, begin)()
        follower.__name__, follower.__qualname__ = work.__name__, work.__qualname__
    else:
        follower = _plain_wrapper(work, begin)
    # A follower that is dropped before it starts runs none of its code, so it cannot end itself.
    dropped = weakref.finalize(follower, activity.end, GeneratorExit())
    dropped.atexit = False
    return follower
