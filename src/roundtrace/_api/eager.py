"""Lets a generator or coroutine function note something at the moment that it is called."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_OWN_ATTRIBUTES = frozenset({"_function", "_keywords", "__call__", "__get__", "__reduce_ex__"})


class _EagerFunction:
    """A proxy that `inspect`, and so every framework, takes for the function itself.

    The function runs none of its code when it is called, and a plain function in front of it would
    no longer count as a generator or coroutine function.
    """

    __slots__ = ("__weakref__", "_function", "_keywords")

    def __init__(self, function: Callable[..., Any], keywords: Callable[[], Any]) -> None:
        object.__setattr__(self, "_function", function)
        object.__setattr__(self, "_keywords", keywords)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs, **self._keywords())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce_ex__(self, protocol: object) -> Any:
        # `pickle` takes a function by its name. Others, such as dill, take a local one by value.
        by_value = _EagerFunction, (self._function, self._keywords)
        return by_value if "<locals>" in self.__qualname__ else self.__qualname__

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN_ATTRIBUTES:
            return object.__getattribute__(self, name)
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._function, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._function, name)

    def __repr__(self) -> str:
        return repr(self._function)


def with_eager_keywords(
    function: Callable[..., Any], keywords: Callable[[], dict[str, Any]]
) -> Callable[..., Any]:
    """`function`, which is also given `keywords()` if its code runs later than its call."""
    runs_later = function.__code__.co_flags & _RUNS_LATER
    return _EagerFunction(function, keywords) if runs_later else function
