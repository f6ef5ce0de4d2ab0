"""Wraps any kind of function so that its whole execution is one activity."""

import functools
import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from ._context import Scope, adopt


class Activity(ABC):
    """A run or a tool call. `with activity:` goes around each step of the function."""

    scope: Scope
    follows_generators = False
    """Whether a generator that a plain function returns is part of the activity."""

    @abstractmethod
    def end(self, error: BaseException | None, result: Any = None) -> None:
        """May be called again; only the first call counts."""

    def __enter__(self) -> None:
        self.scope.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.scope.__exit__()
        if error is not None:
            self.end(error)


# Gives an activity, or None to just call the function, or a text to return in its place.
Begin = Callable[[tuple[Any, ...], dict[str, Any]], Activity | str | None]


def wrap(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    if inspect.isasyncgenfunction(function):
        wrapper = _async_generator_wrapper(function, begin)
    elif inspect.isgeneratorfunction(function):
        wrapper = _generator_wrapper(function, begin)
    elif inspect.iscoroutinefunction(function):
        wrapper = _coroutine_wrapper(function, begin)
    else:
        wrapper = _plain_wrapper(function, begin)
    return functools.wraps(function)(wrapper)


def _plain_wrapper(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        activity = begin(args, kwargs)
        if not isinstance(activity, Activity):
            return activity or function(*args, **kwargs)
        with activity:
            result = function(*args, **kwargs)
        return _conclude(activity, result)

    return wrapper


def _coroutine_wrapper(function: Callable[..., Awaitable[Any]], begin: Begin) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        activity = begin(args, kwargs)
        if not isinstance(activity, Activity):
            return activity or await function(*args, **kwargs)
        with activity:
            result = await function(*args, **kwargs)
        return _conclude(activity, result)

    return wrapper


def _generator_wrapper(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        activity = begin(args, kwargs) or _Untraced()
        if isinstance(activity, str):
            yield activity
            return None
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


def _async_generator_wrapper(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        activity = begin(args, kwargs) or _Untraced()
        if isinstance(activity, str):
            yield activity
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
    kind = type(result)
    if kind is CoroutineType:  # an async function under another, plain decorator
        make_wrapper = _coroutine_wrapper
    elif activity.follows_generators and kind is AsyncGeneratorType:
        make_wrapper = _async_generator_wrapper
    elif activity.follows_generators and kind is GeneratorType and not result.gi_suspended:
        make_wrapper = _generator_wrapper
    else:
        activity.end(None, result)
        return result
    follower = make_wrapper(lambda: result, lambda *_: activity)()
    follower.__name__, follower.__qualname__ = result.__name__, result.__qualname__
    # One that is dropped before it starts runs none of its code.
    weakref.finalize(follower, activity.end, GeneratorExit()).atexit = False
    return follower
