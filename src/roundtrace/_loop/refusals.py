"""The form that a refusal takes. It never changes the type of what a tool returns or raises."""

from types import NoneType
from typing import Any, NamedTuple

from roundtrace._base.errors import ToolRefused, refusal_like
from roundtrace._base.recent import Recent

from .calls import Call

_FAILURES_KEPT = 16


class Refusal(NamedTuple):
    """What a decorated tool returns or raises in place of running."""

    result: Any = None
    error: BaseException | None = None
    text: str | None = None
    """Our text, if the result or the error carries it."""

    def give(self) -> Any:
        if self.error is not None:
            raise self.error.with_traceback(None)
        return self.result


class LastFailures:
    """How tools failed most recently, so that a refusal can leave in the same way."""

    def __init__(self) -> None:
        self._of_call: Recent[int | None, Refusal] = Recent(_FAILURES_KEPT)
        self._of_tool: Recent[str, BaseException] = Recent(_FAILURES_KEPT)

    def note(
        self, call: Call, result: Any, error: BaseException | None, *, refusable: bool
    ) -> None:
        if refusable:
            self._of_call.put(call.key, Refusal(result, error))
        if error is not None:
            self._of_tool.put(call.name, error)

    def like_the_last(self, call: Call, text: str) -> Refusal | None:
        """Where `text` cannot take the last failure's form, that failure is given again."""
        last = self._of_call.get(call.key)
        if last and last.error is not None and (error := refusal_like(last.error, text)):
            return Refusal(error=error, text=text)
        return Refusal(text, text=text) if last and type(last.result) is str else last

    def for_wrap_up(self, call: Call, text: str, gives: type | None) -> Refusal | None:
        """None if the tool has shown no form that can carry the text."""
        if gives is str:
            return Refusal(text, text=text)
        last = self._of_tool.get(call.name)
        error = None if last is None else refusal_like(last, text)
        return None if error is None else Refusal(error=error, text=text)

    def for_cap(self, call: Call, text: str, gives: type | None) -> Refusal:
        """A capped tool may do harm if it runs, so it is refused, if need be by raising."""
        if refusal := self.for_wrap_up(call, text, gives):
            return refusal
        if gives is dict:
            return Refusal({"error": text}, text=text)
        return Refusal(gives()) if gives and gives in (list, NoneType) else plain_refusal(text)

    def clear(self) -> None:
        self._of_call.clear()
        self._of_tool.clear()


def plain_refusal(text: str) -> Refusal:
    return Refusal(error=ToolRefused(text), text=text)
