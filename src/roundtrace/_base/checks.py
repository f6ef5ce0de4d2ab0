"""Checks of what users pass in. Each raises a `ValueError` that names the option."""

import inspect
from collections.abc import Collection
from typing import Any


def require(valid: bool, option: str, expected: str, value: object) -> None:
    if not valid:
        raise ValueError(f"{option} must be {expected}; got {value!r}")


def require_count(option: str, value: object, least: int) -> None:
    require(type(value) is int and value >= least, option, f"a whole number from {least}", value)


def require_text(option: str, value: object) -> None:
    require(isinstance(value, str) and bool(value.strip()), option, "non-empty text", value)


def require_plain_function(option: str, value: object) -> None:
    plain = callable(value) and not inspect.iscoroutinefunction(value)
    require(plain, option, "a plain (not async) function", value)


def require_flag(option: str, value: object) -> None:
    require(isinstance(value, bool), option, "True or False", value)


def require_instance(kind: type, option: str, value: object) -> None:
    require(isinstance(value, kind), option, f"a roundtrace.{kind.__name__}(...)", value)


def tool_names(option: str, value: Any) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    all_names = isinstance(names, Collection) and all(isinstance(name, str) for name in names)
    require(all_names, option, "a collection of tool names", value)
    return tuple(names)


def require_check_or_flag(option: str, value: object) -> None:
    if not isinstance(value, bool):
        require_plain_function(option, value)


def require_content_setting(option: str, value: object) -> None:
    require(isinstance(value, bool) or value == "full", option, 'True, False or "full"', value)
