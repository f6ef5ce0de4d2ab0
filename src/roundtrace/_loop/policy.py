"""What the guards decide for one run: which text is due, and which calls may not run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from roundtrace._base.errors import RaisedFailure, RoundLimitExceeded, ToolRefused, refusal_like
from roundtrace._base.options import Options, RepeatGuard, RoundWarning
from roundtrace._base.records import GuardEvent, GuardEventName, ToolOutcome
from roundtrace._formats.base import GuardText, paragraphs
from roundtrace._guards import repeats, rounds

from .calls import Call
from .conversations import Placement

_WATCHING, _USUAL_WARNING = RepeatGuard(), RoundWarning()


class Notice(NamedTuple):
    """A repeat notice that waits for a request to carry it."""

    call: Call
    level: repeats.Level


class Admission(NamedTuple):
    """Whether a tool call may run."""

    call: Call
    event: GuardEvent | None = None
    """The guard's objection, which is reported even if it cannot be enforced."""
    refusal: ToolRefused | str | None = None
    """What the tool must raise or return in place of running."""


def _event(
    name: GuardEventName, details: dict[str, Any], why_not: str | None, call: Call | None = None
) -> GuardEvent:
    """`why_not` is the reason that the decision was not applied, or None if it was."""
    tool, label = (call.shown_name, call.label) if call else (None, None)
    reason = {"reason": why_not} if why_not else {}
    return GuardEvent(name, why_not is None, details | reason, tool, label)


class Policy:
    """The guards' state for one run. It decides; `Delivery` gets its text to the model."""

    def __init__(self, options: Options) -> None:
        limit, warning = options.get("max_tool_rounds"), options.get("warn") or _USUAL_WARNING
        self.budget = rounds.RoundBudget(limit, warning) if limit else None
        self.repeats = repeats.RepeatTracker(options.get("repeats") or _WATCHING)
        self._acts_on_repeats = "repeats" in options
        self.acts = self._acts_on_repeats or self.budget is not None
        """Whether any guard is on. If none is, the repeat guard still reports what it would do."""
        self.events: list[GuardEvent] = []
        """Decisions that wait for the next round's span."""
        self.notice_count = 0
        self.refusal_count = 0
        self.limit_reached = False
        self._last_raised: dict[int, RaisedFailure] = {}
        self._notices: list[Notice] = []
        self._warning: rounds.WarningKind | None = None
        self._warned_at = 0

    @property
    def at_limit(self) -> bool:
        return self.budget is not None and self.budget.forbids_tools

    def apply_limit(self, placement: Placement) -> bool:
        """Whether a request of the loop goes out at the limit. Raises if it may not go at all."""
        if self.budget is None or not self.budget.forbids_tools:
            return False
        if self.budget.exceeded:
            raise RoundLimitExceeded(
                f"the model kept asking for tools past max_tool_rounds={self.budget.limit}"
            )
        placement.defiances = self.budget.defiances
        return True

    def report_limit(self, why_not: str | None) -> None:
        if self.budget and not self.limit_reached:
            self.limit_reached = True
            self.events.append(_event("round_limit", {"limit": self.budget.limit}, why_not))

    def count_tool_round(self, placement: Placement) -> None:
        if self.budget is None:
            return
        if placement.defiances is not None:
            self.budget.defied(placement.defiances)
        due = self.budget.spend()
        if due or self.budget.forbids_tools:
            self._report_warning("superseded")
        if due:
            self._warning, self._warned_at = due, self.budget.remaining

    def count_call(self, call: Call) -> None:
        if call.name not in self.repeats.ignored:
            call.key = repeats.identity(call.name, call.arguments)
        if call.key is None:
            return
        call.repeat_count, level = self.repeats.count(call.key)
        if level is None:
            return
        self.notice_count += 1
        if self._acts_on_repeats:
            self._notices.append(Notice(call, level))
        else:
            self._report_notice(Notice(call, level), "watching")

    def admit(self, call: Call, *, can_refuse: bool) -> Admission:
        """Judge any tool call. Only a decorated tool can be refused; others have already run."""
        # If the call was let through and failed, the loop's own retry of it is let through too.
        if not call.past_limit and (call.key not in self.repeats.refusable or call.failed):
            return Admission(call)
        refused = can_refuse and (call.past_limit or self._acts_on_repeats)
        reason = "round_limit" if call.past_limit else "repeated_failure"
        event = GuardEvent("tool_refused", refused, {"reason": reason}, call.shown_name, call.label)
        return Admission(call, event, self._refusal(call) if refused else None)

    def _refusal(self, call: Call) -> ToolRefused | str:
        if call.past_limit:
            return ToolRefused(rounds.REFUSAL_TEXT)
        text, raised = repeats.refusal_text(call.name), self._last_raised.get(call.key or 0)
        return refusal_like(raised, text) if raised else text

    def count_outcome(self, call: Call, outcome: ToolOutcome, error: BaseException | None) -> None:
        """Count how any tool call ended. A refusal counts as one more failure."""
        self.refusal_count += outcome == "refused"
        if call.key is None or outcome == "unknown":
            return
        if not (outcome == "error" and call.failed):
            self.repeats.record(call.key, failed=outcome != "ok")
        if outcome == "refused":
            return
        call.failed = outcome == "error"
        if error is not None and self._acts_on_repeats and call.key in self.repeats.refusable:
            self._last_raised[call.key] = RaisedFailure(type(error), dict(vars(error)))
        else:
            self._last_raised.pop(call.key, None)

    def has_text(self, is_due: Callable[[Call], bool]) -> bool:
        return bool(self._warning) or any(is_due(notice.call) for notice in self._notices)

    def take_text(
        self, why_not: str | None = None, is_due: Callable[[Call], bool] = bool
    ) -> GuardText:
        """The warning and the notices that are due, reported as applied unless `why_not` says."""
        due = [notice for notice in self._notices if is_due(notice.call)]
        self._notices = [notice for notice in self._notices if not is_due(notice.call)]
        for notice in due:
            self._report_notice(notice, why_not)
        texts = (repeats.notice_text(n.level, n.call.name, n.call.repeat_count or 0) for n in due)
        warning = ""
        if self.budget and self._warning:
            warning, self._warned_at = self.budget.text(self._warning), self.budget.remaining
            self._report_warning(why_not)
        return GuardText(paragraphs(texts), warning)

    def _report_warning(self, why_not: str | None) -> None:
        if self.budget and self._warning:
            figures = {"remaining": self._warned_at, "limit": self.budget.limit}
            self.events.append(_event("round_warning", {"kind": self._warning, **figures}, why_not))
            self._warning = None

    def _report_notice(self, notice: Notice, why_not: str | None) -> None:
        details = {"level": notice.level, "count": notice.call.repeat_count}
        self.events.append(_event("repeat_notice", details, why_not, notice.call))
