"""The round warnings, and the count towards the round limit."""

from typing import Literal

from roundtrace._base.options import RoundWarning

WarningKind = Literal["first", "final"]


class RoundBudget:
    """Counts a run's tool rounds against its limit."""

    def __init__(self, limit: int, warning: RoundWarning) -> None:
        self.limit = limit
        self.remaining = limit
        self._warning = warning
        self._first_given = False

    def spend(self) -> WarningKind | None:
        """Count one tool round, and return the warning that is now due."""
        self.remaining -= 1
        if self.remaining == 1 and self._warning.final_warning:
            return "final"
        if 1 < self.remaining <= self._warning.remaining and not self._first_given:
            self._first_given = True
            return "first"
        return None

    @property
    def forbids_tools(self) -> bool:
        return self.remaining <= 0

    def text(self, kind: WarningKind) -> str:
        template = self._warning.text if kind == "first" else self._warning.final_warning_text
        # `str.format` would fail on any other braces, which must stay as written.
        filled = template.replace("{remaining}", str(self.remaining))
        return filled.replace("{limit}", str(self.limit))
