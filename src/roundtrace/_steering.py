"""Applies the guards' verdicts: what text is due, whether it can go out, and what is reported."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ._edits import Anchor, Edit, Edits
from ._errors import RaisedFailure, RoundLimitExceeded
from ._formats.base import CannotForbid, Fields, Format, GuardText, paragraphs
from ._guards import repeats, rounds
from ._guards.signing import signs_history
from ._ledger import Answers, Call
from ._options import RepeatGuard, Settings
from ._records import GuardEvent, Reply, Request
from ._safety import warn_once

_WATCHING = RepeatGuard()
_HELD_BACK = (
    "roundtrace held back a guard's text: this model signs its thinking against earlier text, so "
    "text added to a copy of the request would break the conversation's next turn. Call "
    "`messages = run.attach_notices(messages)` before each request, or pass `single_turn=True` "
    "if the history ends with the run."
)
# Pydantic AI takes its structured answer through tools with this prefix.
_ANSWER_TOOL = "final_result"


class _Notice(NamedTuple):
    call: Call
    level: repeats.Level


class _Batch(NamedTuple):
    """The latest results, on which text can ride."""

    anchor: Anchor
    rounds: set[int]
    results_only: bool


class Steering:
    """Used under the run's lock."""

    def __init__(self, settings: Settings) -> None:
        limit = settings.max_tool_rounds
        self.budget = rounds.RoundBudget(limit, settings.warn) if limit else None
        self.repeats = repeats.RepeatTracker(settings.repeats or _WATCHING)
        self.acts_on_repeats = settings.repeats is not None
        self.acts = self.acts_on_repeats or self.budget is not None
        self.raised: dict[bytes, RaisedFailure] = {}
        """How each identity last failed, if that was by an exception."""
        self.events: list[GuardEvent] = []
        """Decisions that wait for the next round's span."""
        self.notice_count = 0
        self.limit_reached = False
        self.limit_exceeded = False
        self._single_turn = settings.single_turn
        self._notices: list[_Notice] = []
        self._warning: rounds.WarningKind | None = None
        self._warned_at = 0
        self._postponed_rounds: set[int] = set()
        self._batch: _Batch | None = None
        self._edits = Edits()
        self._response_model: str | None = None
        self._saw_thinking = False

    def saw_tool_round(self, reply: Reply) -> None:
        self._response_model = reply.model
        self._saw_thinking |= reply.has_thinking
        if self.budget is None:
            return
        due = self.budget.spend()
        if self._warning and (due or self.budget.forbids_tools):
            self._report_warning("superseded")
        if due:
            self._warning, self._warned_at = due, self.budget.remaining

    def count(self, call: Call) -> None:
        if call.key is None:
            return
        call.repeat_count, level = self.repeats.count(call.key)
        if level is None:
            return
        self.notice_count += 1
        if self.acts_on_repeats:
            self._notices.append(_Notice(call, level))
        else:
            self._report_notice(_Notice(call, level), "watching")

    def saw_answers(self, format_: Format, messages: Sequence[Any], answers: Answers) -> None:
        self._batch = _Batch(
            self._edits.anchor(format_, messages, answers.last_index),
            {call.round_index for call in answers.calls},
            any(call.results_only for call in answers.calls),
        )

    def prepare(self, format_: Format, body: Fields, request: Request) -> dict[str, Any]:
        """The changes to make to a copy of a request's body. Raises past the round limit."""
        changes: dict[str, Any] = {}
        batch = self._batch_answered_by(format_, request) if request.is_round else None
        limit_text = ""
        if (
            self.budget
            and self.budget.forbids_tools
            and request.is_round
            and (batch or request.tools)
        ):
            self.check_limit()
            try:
                changes = self._forbid_tools(format_, body, request)
                self.report_limit(None)
            except CannotForbid as verdict:
                limit_text = "" if self.limit_reached else rounds.LIMIT_TEXT
                self.report_limit(str(verdict))
        if batch:
            self._deliver(batch, request, limit_text, into_history=False)
        if self._edits.sent:
            messages, applied = self._edits.apply(format_, request.messages)
            if applied:
                changes[format_.messages_key] = messages
        return changes

    def _batch_answered_by(self, format_: Format, request: Request) -> _Batch | None:
        batch, messages = self._batch, request.messages
        if batch is None or batch.anchor.format is not format_:
            return None
        if not self._edits.locate(batch.anchor, messages):
            return None
        # A summary may quote the results too, but it offers no tools and ends in its own question.
        if not (request.tools or request.server_held or batch.anchor.index == len(messages) - 1):
            return None
        self._batch = None
        return batch

    def _forbid_tools(self, format_: Format, body: Fields, request: Request) -> dict[str, Any]:
        if not request.editable:
            raise CannotForbid("signed_request")
        if any(
            tool["name"].startswith(_ANSWER_TOOL) for tool in format_.definitions(request.tools)
        ):
            raise CannotForbid("answer_tool")
        return format_.forbid_tools(body, request)

    def _deliver(
        self, batch: _Batch, request: Request, limit_text: str, *, into_history: bool
    ) -> None:
        carriers = batch.rounds | self._postponed_rounds | {-1}
        due = [notice for notice in self._notices if notice.call.round_index in carriers]
        if not (due or self._warning or limit_text):
            return
        format_ = batch.anchor.format
        if batch.results_only or not format_.takes_text_now(request.messages):
            self._postponed_rounds |= batch.rounds
        elif not into_history and not request.editable:
            self._settle(due, "signed_request")
        elif not into_history and self._would_break_next_turn(request):
            warn_once(_HELD_BACK)
            self._settle(due, "signed_thinking")
        else:
            text = self._settle(due, None)
            text = text._replace(warning=text.warning or limit_text)
            self._edits.sent.append(
                Edit(batch.anchor, text, format_.takes_text_after_results(request))
            )

    def _would_break_next_turn(self, request: Request) -> bool:
        if self._single_turn or request.server_held:
            return False
        thinking = True if self._saw_thinking else request.thinking
        return signs_history(request.model, self._response_model, thinking=thinking)

    def attach_to_history(self, format_: Format, request: Request) -> list[Any]:
        """`request.messages` with all our text, which from now on is the caller's to resend."""
        batch = self._batch
        if (
            batch
            and batch.anchor.format is format_
            and self._edits.locate(batch.anchor, request.messages)
        ):
            self._deliver(batch, request, "", into_history=True)
        messages, applied = self._edits.apply(format_, request.messages)
        self._edits.sent = [edit for edit in self._edits.sent if edit not in applied]
        return messages

    def take_text(self) -> str:
        """All the text that is due, for a loop that delivers it by itself."""
        return self._settle(self._notices, None).joined()

    def drop_text(self, reason: str) -> None:
        self._settle(self._notices, reason)

    def _settle(self, notices: list[_Notice], reason: str | None) -> GuardText:
        """Report these notices and the warning, as applied unless there is a `reason`."""
        texts = []
        for notice in notices:
            self._report_notice(notice, reason)
            count = notice.call.repeat_count or 0
            texts.append(repeats.notice_text(notice.level, notice.call.name, count))
        self._notices = [notice for notice in self._notices if notice not in notices]
        warning = ""
        if self.budget and self._warning:
            warning = self.budget.text(self._warning)
            self._warned_at = self.budget.remaining
            self._report_warning(reason)
        return GuardText(paragraphs(texts), warning)

    def check_limit(self) -> None:
        if self.budget and self.budget.exceeded:
            self.report_limit("exceeded")
            self.limit_exceeded = True
            raise RoundLimitExceeded(
                f"the model kept asking for tools past max_tool_rounds={self.budget.limit}"
            )

    def report_limit(self, reason: str | None) -> None:
        if self.budget and not self.limit_reached:
            self.limit_reached = True
            self._report("round_limit", {"limit": self.budget.limit}, reason)

    def _report_warning(self, reason: str | None) -> None:
        if self.budget and self._warning:
            details = {
                "kind": self._warning,
                "remaining": self._warned_at,
                "limit": self.budget.limit,
            }
            self._report("round_warning", details, reason)
            self._warning = None

    def _report_notice(self, notice: _Notice, reason: str | None) -> None:
        details = {"level": notice.level, "count": notice.call.repeat_count}
        self._report("repeat_notice", details, reason, notice.call)

    def _report(
        self, name: Any, details: dict[str, Any], reason: str | None, call: Call | None = None
    ) -> None:
        if reason:
            details["reason"] = reason
        tool, label = (call.name, call.label) if call else (None, None)
        self.events.append(GuardEvent(name, reason is None, details, tool, label))

    def take_events(self) -> list[GuardEvent]:
        events, self.events = self.events, []
        return events
