"""What the guards decide for one run: which text is due, and which calls may not run."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from roundtrace._base.budget import BudgetKind
from roundtrace._base.options import Options, RepeatGuard, RoundWarning
from roundtrace._base.recent import Recent
from roundtrace._base.records import GuardEvent, GuardEventName, LimitReason, ToolOutcome
from roundtrace._formats.base import GuardText, paragraphs
from roundtrace._guards import allowance, repeats, rounds, wrap_up
from roundtrace._guards.wrap_up import WrapUp

from .calls import Call
from .conversations import Conversation, Placement
from .refusals import LastFailures, Refusal, plain_refusal

_WATCHING, _USUAL_WARNING = RepeatGuard(), RoundWarning()
_NOTICES_KEPT = 1024


class Notice(NamedTuple):
    """Text about one call, which waits for a request to carry it."""

    call: Call
    text: str
    finding: repeats.Finding | None = None
    """None if the text is about a refusal, which has its own event."""


class Admission(NamedTuple):
    """Whether a tool call may run."""

    call: Call
    event: GuardEvent | None = None
    """The guard's objection, which is reported even if it cannot be enforced."""
    refusal: Refusal | None = None


class Policy:
    """The guards' state for one run. It decides; `Delivery` gets its text to the model."""

    def __init__(self, options: Options, *, has_budget: bool = False) -> None:
        limit, warning = options.get("max_tool_rounds"), options.get("warn") or _USUAL_WARNING
        self.tool_rounds = rounds.RoundBudget(limit, warning) if limit else None
        self._guard = options.get("repeats") or _WATCHING
        self._acts_on_repeats = "repeats" in options
        self.acts = self._acts_on_repeats or self.tool_rounds is not None or has_budget
        """Whether any guard is on. If none is, the repeat guard still reports what it would do."""
        self.events: list[GuardEvent] = []
        """Decisions that wait for the next round's span."""
        self.call_counts: Recent[int, int] = Recent()
        self.notice_count = 0
        self.refusal_count = 0
        self.wrapped_up_for: LimitReason | None = None
        self._limit: WrapUp | None = None
        self._failures = repeats.Failures(self._guard.refuse_failed_after)
        self._last_failures = LastFailures()
        self._unanswered: Recent[int, int] = Recent()
        self._notices: list[Notice] = []
        self._warning: rounds.WarningKind | None = None
        self._warned_at = 0
        self._low_budget: BudgetKind | None = None
        self._was_warned_of_budget = False

    def wrap_up_of(self, conversation: Conversation | None) -> WrapUp | None:
        """The round limit ends all of a run's loops. Being stuck ends only that conversation."""
        if self._limit or conversation is None:
            return self._limit
        return conversation.stuck or (conversation.line.wrap_up if conversation.line else None)

    def apply_wrap_up(self, placement: Placement) -> WrapUp | None:
        """The wrap-up that a request of the loop is part of. Raises if it may not go out at all."""
        ending = None if placement.is_side_call else self.wrap_up_of(placement.conversation)
        if ending := ending or (placement.ticket.line.wrap_up if placement.ticket else None):
            ending.check()
            placement.wrap_up, placement.defiances = ending, ending.defiances
        return ending

    def report_wrap_up(self, ending: WrapUp, why_not: str | None) -> None:
        if not ending.reported:
            ending.reported, self.wrapped_up_for = True, self.wrapped_up_for or ending.reason
            self._report_low_budget("superseded")
            self.report(ending.event, ending.details, why_not)

    def warn_of_budget(self, kind: BudgetKind) -> None:
        if not self._was_warned_of_budget:
            self._low_budget, self._was_warned_of_budget = kind, True

    def count_tool_round(self, placement: Placement, *, only_answers: bool) -> None:
        if placement.wrap_up:
            placement.wrap_up.defied(placement.defiances, only_answered=only_answers)
        if self.tool_rounds is None:
            return
        due = self.tool_rounds.spend()
        if due or self.tool_rounds.forbids_tools:
            self._report_warning("superseded")
        if due:
            self._warning, self._warned_at = due, self.tool_rounds.remaining
        if self.tool_rounds.forbids_tools:
            self._limit = self._limit or WrapUp("round_limit", self.tool_rounds.limit)

    def count_call(self, call: Call) -> None:
        name = f"{call.namespace}.{call.name}" if call.namespace else call.name
        call.key = repeats.identity(name, call.arguments)
        if call.key is not None and call.name not in self._guard.ignore:
            call.repeat_count = self.call_counts.get(call.key, 0) + 1
            self.call_counts.put(call.key, call.repeat_count)
            if self._acts_on_repeats:
                self._count_unanswered(call.key)

    def _count_unanswered(self, key: int) -> None:
        """A loop that never sends a result back cannot be judged, but must not go unnoticed."""
        self._unanswered.put(key, times := self._unanswered.get(key, 0) + 1)
        if times == self._guard.stop_after:
            self.report("stuck", {"count": times}, "no_results")

    def admit(self, call: Call, *, can_refuse: bool, gives: type | None = None) -> Admission:
        """Judge any tool call. Only a decorated tool can be refused; others have already run."""
        refusal = None
        if reason := "budget" if call.is_over_cap else call.forbidden_by:
            text = wrap_up.REFUSALS[reason]
            if call.is_over_cap and not call.forbidden_by:
                text = allowance.cap_refusal(call.name)
            if call.is_over_cap and can_refuse:
                refusal = self._last_failures.for_cap(call, text, gives)
            elif can_refuse:
                refusal = self._last_failures.for_wrap_up(call, text, gives)
                if refusal is None and gives is None and reason != "stuck":
                    refusal = plain_refusal(text)  # The tool has shown no type to keep to.
        # If the call was let through and failed, the loop's own retry of it is let through too.
        elif call.counts_failures and not call.failed and self._failures.keeps_failing(call.key):
            text = repeats.refusal_text(call.name)
            if can_refuse and self._acts_on_repeats:
                refusal = self._last_failures.like_the_last(call, text)
        else:
            return Admission(call)
        if call.was_withdrawn and not refusal and call.conversation and call.conversation.line:
            # Nothing else can keep this model from the tool.
            call.conversation.line.run_out_of("tool_calls")
        if refusal and refusal.text is None:
            self.add_notice(Notice(call, f"{repeats.NOT_FROM_THE_USER} {text}"))
        details = {"reason": reason or "repeated_failure"}
        event = GuardEvent("tool_refused", bool(refusal), details, call.shown_name, call.label)
        return Admission(call, event, refusal)

    def count_outcome(
        self, call: Call, outcome: ToolOutcome, result: Any, error: BaseException | None
    ) -> None:
        """Count how any tool call ended. A refusal counts as one more failure."""
        self.refusal_count += outcome == "refused"
        call.refused = outcome == "refused"
        if outcome == "ok" and call.repeat_count == 1:
            self._failures.forget()  # The next call of this very round may now succeed.
        if call.key and call.counts_failures and outcome != "unknown":
            if not (outcome == "error" and call.failed):
                self._failures.record(call.key, failed=outcome != "ok")
            call.failed = outcome == "error"
        if outcome == "error" and call.is_decorated and self.acts:
            refusable = self._acts_on_repeats and self._failures.keeps_failing(call.key)
            self._last_failures.note(call, result, error, refusable=refusable)

    def judge(self, conversation: Conversation, brought: Mapping[Call, repeats.Brought]) -> None:
        """Take in what one round's calls brought."""
        calls, results = list(brought), list(brought.values())
        conversation.progress = conversation.progress or repeats.Progress(self._guard)
        news, findings = conversation.progress.judge(results)
        for call, result, is_new in zip(calls, results, news, strict=True):
            call.judged = True
            self._unanswered.pop(result.key, None)
            if is_new and result.failed:
                self._failures.had_news(result.key)
            elif is_new:
                self._failures.forget()
        for finding in findings:
            call = calls[finding.position]
            if finding.step != "stop":
                self.notice_count += 1
                self.add_notice(Notice(call, repeats.notice_text(finding, call.name), finding))
            elif self._acts_on_repeats:
                conversation.stuck = conversation.stuck or WrapUp("stuck", finding.times)
            elif finding.times == self._guard.stop_after:
                self.report("stuck", {"count": finding.times}, "watching")

    def add_notice(self, notice: Notice) -> None:
        if notice.finding and not self._acts_on_repeats:
            self._report_notice(notice, "watching")
            return
        self._notices.append(notice)
        if len(self._notices) > _NOTICES_KEPT:
            self._report_notice(self._notices.pop(0), "superseded")

    def has_text(self, is_due: Callable[[Call], bool]) -> bool:
        has_warning = bool(self._warning or self._low_budget)
        return has_warning or any(is_due(notice.call) for notice in self._notices)

    def take_text(
        self, why_not: str | None = None, is_due: Callable[[Call], bool] = bool
    ) -> GuardText:
        """The warning and the notices that are due, reported as applied unless `why_not` says."""
        due = [notice for notice in self._notices if is_due(notice.call)]
        self._notices = [notice for notice in self._notices if not is_due(notice.call)]
        for notice in due:
            self._report_notice(notice, why_not)
        warning = ""
        if self.tool_rounds and self._warning:
            warning, self._warned_at = (
                self.tool_rounds.text(self._warning),
                self.tool_rounds.remaining,
            )
            self._report_warning(why_not)
        if self._low_budget:
            warning = paragraphs((warning, allowance.WARNING))
            self._report_low_budget(why_not)
        return GuardText(paragraphs(notice.text for notice in due), warning)

    def close(self) -> None:
        self.take_text("run_ended")
        self._last_failures.clear()

    def _report_warning(self, why_not: str | None) -> None:
        if self.tool_rounds and self._warning:
            figures = {"remaining": self._warned_at, "limit": self.tool_rounds.limit}
            self.report("round_warning", {"kind": self._warning, **figures}, why_not)
            self._warning = None

    def _report_low_budget(self, why_not: str | None) -> None:
        if self._low_budget:
            self.report("budget_warning", {"kind": self._low_budget}, why_not)
            self._low_budget = None

    def _report_notice(self, notice: Notice, why_not: str | None) -> None:
        if finding := notice.finding:
            kind = {"kind": "rounds"} if finding.kind == "rounds" else {}
            details = {"level": finding.step, "count": finding.times, **kind}
            self.report("repeat_notice", details, why_not, notice.call)

    def report(
        self,
        name: GuardEventName,
        details: dict[str, Any],
        why_not: str | None,
        call: Call | None = None,
    ) -> None:
        """`why_not` is the reason that the decision was not applied, or None if it was."""
        tool, label = (call.shown_name, call.label) if call else (None, None)
        reason = {"reason": why_not} if why_not else {}
        self.events.append(GuardEvent(name, why_not is None, details | reason, tool, label))
