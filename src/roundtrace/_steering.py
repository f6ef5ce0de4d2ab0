"""Applies the guards' verdicts: what text is due, whether it can go out, and what is reported."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._conversations import Conversation
from ._edits import Anchor, Edit, anchor_at, apply, locate
from ._errors import RaisedFailure, RoundLimitExceeded
from ._formats.base import Format, GuardText, paragraphs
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


class _Notice(NamedTuple):
    call: Call
    level: repeats.Level


class Batch(NamedTuple):
    """A conversation's latest results, on which text can ride."""

    anchor: Anchor
    round_index: int
    results_only: bool


@dataclass(slots=True)
class Placement:
    """Where a request stands in its run."""

    format: Format
    conversation: Conversation | None = None
    is_side_call: bool = False
    defiances: int | None = None
    """Set if it was sent at the round limit: how often the model had ignored that by then."""
    calls_registered: int = 0


class Steering:
    """Used under the run's lock."""

    def __init__(self, settings: Settings) -> None:
        limit = settings.max_tool_rounds
        self.budget = rounds.RoundBudget(limit, settings.warn) if limit else None
        self.repeats = repeats.RepeatTracker(settings.repeats or _WATCHING)
        self.acts_on_repeats = settings.repeats is not None
        self.acts = self.acts_on_repeats or self.budget is not None
        self.raised: dict[int, RaisedFailure] = {}
        """How each identity last failed, if that was by an exception."""
        self.events: list[GuardEvent] = []
        """Decisions that wait for the next round's span."""
        self.notice_count = 0
        self.limit_reached = False
        self.limit_exceeded = False
        self.answer_tools: set[str] = set()
        """Tools through which a framework takes its structured answer."""
        self._single_turn = settings.single_turn
        self._notices: list[_Notice] = []
        self._warning: rounds.WarningKind | None = None
        self._warned_at = 0
        self._edits: list[Edit] = []
        self._response_model: str | None = None
        self._saw_thinking = False

    def saw_tool_round(self, reply: Reply, placement: Placement) -> None:
        self._response_model = reply.model
        self._saw_thinking |= reply.has_thinking
        if self.budget is None:
            return
        if placement.defiances is not None:
            self.budget.defied(placement.defiances)
        due = self.budget.spend()
        if self._warning and (due or self.budget.forbids_tools):
            self._report_warning("superseded")
        if due:
            self._warning, self._warned_at = due, self.budget.remaining

    def count(self, call: Call) -> None:
        if call.name in self.repeats.ignored:
            return
        key = call.key = repeats.identity(call.name, call.arguments)
        if key is None:
            return
        call.repeat_count, level = self.repeats.count(key)
        if level is None:
            return
        self.notice_count += 1
        if self.acts_on_repeats:
            self._notices.append(_Notice(call, level))
        else:
            self._report_notice(_Notice(call, level), "watching")

    def saw_answers(self, answers: Answers, messages: Sequence[Any]) -> None:
        if answers.conversation and answers.calls:
            answers.conversation.batch = Batch(
                anchor_at(answers.conversation, messages, answers.last_index),
                max(call.round_index for call in answers.calls),
                any(call.results_only for call in answers.calls),
            )

    def prepare(self, request: Request, placement: Placement) -> dict[str, Any]:
        """Decides on new text, and gives the other changes to the body. Raises past the limit."""
        changes: dict[str, Any] = {}
        format_, conversation = placement.format, placement.conversation
        batch = self._batch_in(conversation, request)
        # A thread's later requests list no tools, and the loop may be sending this one again.
        held_results = request.server_held and any(map(format_.results, request.messages))
        continues = batch or request.tools or held_results
        if continues and not placement.is_side_call and self.apply_limit(placement):
            changes, reason = self._forbidding(format_, request)
            self.report_limit(reason)
        if conversation and batch:
            self._deliver(conversation, batch, request, into_history=False)
            conversation.batch = None
        return changes

    def apply_limit(self, placement: Placement) -> bool:
        """Whether a request of the loop goes out at the limit. Raises if it may not go at all."""
        if self.budget is None or not self.budget.forbids_tools:
            return False
        if self.budget.exceeded:
            self.limit_exceeded = True
            raise RoundLimitExceeded(
                f"the model kept asking for tools past max_tool_rounds={self.budget.limit}"
            )
        placement.defiances = self.budget.defiances
        return True

    def _batch_in(self, conversation: Conversation | None, request: Request) -> Batch | None:
        batch, messages = conversation and conversation.batch, request.messages
        if not (conversation and batch and locate(conversation.format, batch.anchor, messages)):
            return None
        # A summary may quote the results too, but it offers no tools and ends in its own question.
        is_loops = request.tools or request.server_held or batch.anchor.index == len(messages) - 1
        return batch if is_loops else None

    def _forbidding(self, format_: Format, request: Request) -> tuple[dict[str, Any], str | None]:
        """The changes that forbid tool calls, or the reason why there are none."""
        if not request.editable:
            return {}, "signed_request"
        if any(tool["name"] in self.answer_tools for tool in format_.definitions(request.tools)):
            return {}, "answer_tool"
        if format_.forces_tools(request.body):
            return {}, "forced_tool_choice"
        changes = format_.forbid_tools(request.body, request)
        return ({}, "cannot_forbid") if changes is None else (changes, None)

    def _deliver(
        self, conversation: Conversation, batch: Batch, request: Request, *, into_history: bool
    ) -> None:
        format_ = conversation.format
        if batch.results_only or not format_.takes_text_now(request.messages):
            return  # it waits for the next batch
        due = [
            notice
            for notice in self._notices
            if notice.call.conversation is conversation
            and notice.call.round_index <= batch.round_index
        ]
        at_limit = self.budget is not None and self.budget.forbids_tools
        must_tell = (
            at_limit and not conversation.knows_limit and self._forbidding(format_, request)[1]
        )
        if not (due or self._warning or must_tell):
            return
        if not into_history and not request.editable:
            self._settle(due, "signed_request")
        elif not into_history and self._would_break_next_turn(request):
            warn_once(_HELD_BACK)
            self._settle(due, "signed_thinking")
        else:
            text = self._settle(due, None)
            if must_tell:
                conversation.knows_limit, text = True, text._replace(warning=rounds.LIMIT_TEXT)
            self._edits.append(Edit(batch.anchor, text, format_.takes_text_after_results(request)))

    def _would_break_next_turn(self, request: Request) -> bool:
        if self._single_turn or request.server_held:
            return False
        thinking = True if self._saw_thinking else request.thinking
        return signs_history(request.model, self._response_model, thinking=thinking)

    def with_sent_text(
        self, format_: Format, request: Request, conversation: Conversation | None, *, by_id: bool
    ) -> list[Any] | None:
        """A copy of the request's messages with our text in place; None if they have none of it.

        `by_id` says that call ids can find the text in any conversation, not only in its own.
        """
        if not self._edits or not request.editable:
            return None
        # The run has moved to a model that would sign text which the next turn lacks.
        stored = not (self._single_turn or request.server_held)
        if stored and signs_history(request.model, None, thinking=request.thinking):
            return None
        own = [
            edit
            for edit in self._edits
            if edit.anchor.conversation is conversation
            or (by_id and edit.anchor.conversation.format is format_)
        ]
        messages, applied = apply(format_, own, request.messages)
        for edit in applied:
            edit.absences = edit.own_absences = 0
        if len(applied) < len(self._edits):
            found = set(applied)
            self._edits = [
                edit
                for edit in self._edits
                if edit in found
                or edit.was_absent(from_its_conversation=edit.anchor.conversation is conversation)
            ]
        return messages if applied else None

    def attach_to_history(self, conversation: Conversation, request: Request) -> list[Any]:
        """`request.messages` with all our text, which from now on is the caller's to resend."""
        format_, batch = conversation.format, conversation.batch
        if batch and locate(format_, batch.anchor, request.messages):
            self._deliver(conversation, batch, request, into_history=True)
        own = [edit for edit in self._edits if edit.anchor.conversation is conversation]
        messages, applied = apply(format_, own, request.messages)
        self._edits = [edit for edit in self._edits if edit not in applied]
        return messages

    def close(self) -> None:
        self.drop_text("run_ended")
        self._edits.clear()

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
        tool, label = (call.shown_name, call.label) if call else (None, None)
        self.events.append(GuardEvent(name, reason is None, details, tool, label))

    def take_events(self) -> list[GuardEvent]:
        events, self.events = self.events, []
        return events
