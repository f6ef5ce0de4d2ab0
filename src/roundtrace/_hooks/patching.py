"""Replaces a method of an SDK, if this version has it."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from roundtrace._base.safety import warn_once

Method = Callable[..., Any]

patched: dict[str, bool] = {}
"""Each interception point that was tried, and whether it was there."""


def require_attributes(owner: object, *names: str) -> None:
    """Raises if the SDK has renamed one. Call it before the first change to an SDK's object."""
    for name in names:
        getattr(owner, name)


def is_hooked(module: str) -> bool:
    points = [found for point, found in patched.items() if point.startswith(f"{module}.")]
    return bool(points) and all(points)


def replace_method(module: ModuleType, path: str, make_wrapper: Callable[[Method], Method]) -> None:
    """`path` is `Class.method`."""
    class_name, method = path.split(".")
    owner = getattr(module, class_name, None)
    original = getattr(owner, method, None)
    point = f"{module.__name__}.{path}"
    patched[point] = original is not None
    if original is None:
        warn_once(f"roundtrace cannot trace calls through {point}: this version does not have it")
    else:
        setattr(owner, method, functools.wraps(original)(make_wrapper(original)))
