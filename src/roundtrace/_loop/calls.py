"""A tool call, from the model's asking for it to its result."""

from dataclasses import dataclass
from typing import Any

from roundtrace._base.records import LimitReason

from .conversations import Conversation

FORGOTTEN = "[left out: too large]"
"""Takes the place of arguments that the run no longer keeps."""


@dataclass(slots=True, eq=False)
class Call:
    """One tool call. The model asked for it, unless its `round_index` is -1."""

    name: str
    shown_name: str
    """The name for spans, which is `_OTHER` if the real one might hold content."""
    label: str
    """The name for metric labels, which is `_OTHER` unless the application declared the tool."""
    arguments: Any
    asked_at: int
    id: str | None = None
    namespace: str = ""
    round_index: int = -1
    conversation: Conversation | None = None
    forbidden_by: LimitReason | None = None
    """Set if the model asked for it although it had been told to answer."""
    is_over_cap: bool = False
    """Its tool had no calls left in a budget."""
    was_withdrawn: bool = False
    """The request had already left that tool out, or said that it had no calls left."""
    results_only: bool = False
    """The provider would reject text beside its result."""
    fills_schema: bool = False
    """A side call forced it in order to get structured output. It counts for no guard."""
    key: int | None = None
    """The digest of its name and arguments; None if it does not count for the repeat guard."""
    repeat_count: int | None = None
    """Which identical call of the run it is; None if it does not count, or its tool is ignored."""
    is_decorated: bool = False
    """A decorated tool has run it, and reports it."""
    is_a_guess: bool = False
    """The tool that ran may have been given another call's arguments."""
    failed: bool = False
    """Its failure has been counted, so the loop's own retries of it add no more."""
    refused: bool = False
    judged: bool = False
    """The repeat guard has taken in its result."""
    returned: int | None = None
    """The digest of what its decorated tool gave, where no request will show us the result."""

    @property
    def counts_failures(self) -> bool:
        """No refusal may rest on a guess."""
        return self.repeat_count is not None and not self.is_a_guess
