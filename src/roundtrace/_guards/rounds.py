"""The round warnings and the round limit."""

from typing import Literal

from roundtrace._base.options import RoundWarning

WarningKind = Literal["first", "final"]

LIMIT_TEXT = "[Runtime notice] You have no tool rounds left. Give your final answer now."
REFUSAL_TEXT = "Not run: this task has used all of its tool rounds. Answer with what you have."


class RoundBudget:
    """Counts a run's tool rounds against its limit."""

    def __init__(self, limit: int, warning: RoundWarning) -> None:
        self.limit = limit
        self.remaining = limit
        self.defiances = 0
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

    def defied(self, defiances_when_sent: int) -> None:
        """A request at the limit got tool calls. Requests in flight together count as one."""
        self.defiances = max(self.defiances, defiances_when_sent + 1)

    @property
    def exceeded(self) -> bool:
        """The model asked again after being shown the refusals, so no more requests go out."""
        return self.defiances > 1

    def text(self, kind: WarningKind) -> str:
        template = self._warning.text if kind == "first" else self._warning.final_warning_text
        # `str.format` would fail on any other braces, which must stay as written.
        filled = template.replace("{remaining}", str(self.remaining))
        return filled.replace("{limit}", str(self.limit))
