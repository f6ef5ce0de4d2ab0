"""What a run and a tool call have in common: a scope around some code, and an end."""

from abc import ABC, abstractmethod
from typing import Any

from .context import Scope


class Activity(ABC):
    """A run or a tool call. `with activity:` goes around each step of the function."""

    scope: Scope
    follows_streams = False
    """Whether a stream or a generator that the function returns is part of the activity."""

    @abstractmethod
    def end(self, error: BaseException | None, result: Any = None) -> None:
        """It may be called again, but only the first call counts."""

    def __enter__(self) -> None:
        self.scope.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.scope.__exit__()
        if error is not None:
            self.end(error)
