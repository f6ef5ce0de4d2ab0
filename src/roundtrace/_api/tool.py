"""What `@tool` knows of its function: its arguments' names, and the kind of result it gives."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import NoneType
from typing import Any

from roundtrace._base.records import short
from roundtrace._loop.loop import ToolUse
from roundtrace._loop.refusals import Refusal
from roundtrace._runtime.activity import Activity
from roundtrace._runtime.execution import Failed, begin_tool

from .annotations import signature_of

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_PLAIN_TYPES: dict[str, type] = {"str": str, "dict": dict, "list": list, "None": NoneType}


def _plain_type(annotation: Any) -> type:
    """The annotation may be a type or its text."""
    name = getattr(annotation, "__name__", None) or str(annotation)
    return _PLAIN_TYPES.get("" if "|" in name else name.partition("[")[0], object)


class Tool:
    """A function that `@tool` has decorated."""

    def __init__(self, function: Callable[..., Any], name: str, failed: Failed | None) -> None:
        self._name = short(name) or "tool"
        self._failed = failed
        self._positional: list[str] = []
        self._declares_text = False
        self._gives: type | None = None
        with suppress(ValueError):  # Some built-ins have no signature.
            signature = signature_of(function)
            parameters = signature.parameters.values()
            self._positional = [p.name for p in parameters if p.kind in _POSITIONAL]
            if signature.return_annotation is not signature.empty:
                self._gives = _plain_type(signature.return_annotation)
                self._declares_text = self._gives is str

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Activity | Refusal | None:
        use = ToolUse(self._name, self._named(args, kwargs), gives=self._gives)
        return begin_tool(use, self._read_result)

    def _read_result(self, result: Any) -> bool:
        self._gives = str if self._declares_text else type(result)
        return bool(self._failed and self._failed(result))

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._positional, args, strict=False))
        if self._positional and self._positional[0] in ("self", "cls"):
            named.pop(self._positional[0], None)
        if len(args) > len(self._positional):
            named["*args"] = args[len(self._positional) :]
        return named | kwargs
