"""Gets the guards' decisions to the model: adds their text to a request, and forbids tools."""

from collections.abc import Sequence
from typing import Any

from roundtrace._base.records import Reply, Request
from roundtrace._base.safety import warn_once
from roundtrace._formats.base import Format
from roundtrace._guards.rounds import LIMIT_TEXT
from roundtrace._guards.signing import signs_history

from .calls import Call
from .conversations import Batch, Conversation, Placement
from .edits import Edit, anchor_at, apply, locate
from .ledger import Answers
from .policy import Policy

_HELD_BACK = (
    "roundtrace held back a guard's text: this model signs its thinking against earlier text, so "
    "text added to a copy of the request would break the conversation's next turn. Call "
    "`messages = run.attach_notices(messages)` before each request, or pass `single_turn=True` "
    "if the history ends with the run."
)


class Delivery:
    """Knows when a request can carry text, and keeps the text that has been sent."""

    def __init__(self, policy: Policy, *, single_turn: bool) -> None:
        self.answer_tools: set[str] = set()
        """The tools through which a framework takes its structured answer."""
        self._policy = policy
        self._single_turn = single_turn
        self._edits: list[Edit] = []
        self._response_model: str | None = None
        self._saw_thinking = False

    def saw_reply(self, reply: Reply) -> None:
        self._response_model = reply.model
        self._saw_thinking |= reply.has_thinking

    def saw_answers(self, answers: Answers, messages: Sequence[Any]) -> None:
        if answers.conversation and answers.closed:
            answers.conversation.batch = Batch(
                anchor_at(answers.conversation, messages, answers.last_index),
                max(closed.call.round_index for closed in answers.closed),
                any(closed.call.results_only for closed in answers.closed),
            )

    def prepare(self, placement: Placement) -> dict[str, Any]:
        """Take on the text that is due, and give the other changes to the request's body.

        Raises `RoundLimitExceeded` if the request may not be sent.
        """
        changes: dict[str, Any] = {}
        format_, request, conversation = placement.format, placement.request, placement.conversation
        batch = self._batch_in(conversation, request)
        # Where the server holds the history, later requests list no tools, and may be retries.
        held_results = request.server_held and any(map(format_.results, request.messages))
        continues = batch or request.tools or held_results
        if continues and not placement.is_side_call and self._policy.apply_limit(placement):
            changes, why_not = self._forbidding(format_, request)
            self._policy.report_limit(why_not)
        if conversation and batch:
            self._add_text(conversation, batch, request, into_history=False)
            conversation.batch = None
        return changes

    def _batch_in(self, conversation: Conversation | None, request: Request) -> Batch | None:
        """The conversation's latest results, if this is the request that answers with them."""
        batch, messages = conversation and conversation.batch, request.messages
        if not (conversation and batch and locate(conversation.format, batch.anchor, messages)):
            return None
        # A summary may quote the results too, but it offers no tools and ends in its own question.
        is_last = batch.anchor.index == len(messages) - 1
        return batch if request.tools or request.server_held or is_last else None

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

    def _add_text(
        self, conversation: Conversation, batch: Batch, request: Request, *, into_history: bool
    ) -> None:
        def is_due(call: Call) -> bool:
            return call.conversation is conversation and call.round_index <= batch.round_index

        format_, policy = conversation.format, self._policy
        if batch.results_only or not format_.takes_text_now(request.messages):
            return  # The text waits for the next batch.
        untold = policy.at_limit and not conversation.knows_limit
        must_tell = untold and self._forbidding(format_, request)[1]
        if not (must_tell or policy.has_text(is_due)):
            return
        if not into_history and not request.editable:
            policy.take_text("signed_request", is_due)
        elif not into_history and self._would_break_next_turn(request):
            warn_once(_HELD_BACK)
            policy.take_text("signed_thinking", is_due)
        else:
            text = policy.take_text(None, is_due)
            if must_tell:
                conversation.knows_limit, text = True, text._replace(warning=LIMIT_TEXT)
            self._edits.append(Edit(batch.anchor, text, format_.takes_text_after_results(request)))

    def _would_break_next_turn(self, request: Request) -> bool:
        if self._single_turn or request.server_held:
            return False
        thinking = True if self._saw_thinking else request.thinking
        return signs_history(request.model, self._response_model, thinking=thinking)

    def with_sent_text(
        self, placement: Placement, messages: Sequence[Any], *, by_id: bool
    ) -> list[Any] | None:
        """A copy of `messages` with our text in its places; None if they have none of those.

        `by_id` says that call ids are unique, so that text can be placed in any conversation.
        """
        format_, request, conversation = placement.format, placement.request, placement.conversation
        if not self._edits or not request.editable:
            return None
        # The run has moved to a model that would sign text which the next turn lacks.
        stored = not (self._single_turn or request.server_held)
        if stored and signs_history(request.model, None, thinking=request.thinking):
            return None
        candidates = [
            edit
            for edit in self._edits
            if edit.anchor.conversation is conversation
            or (by_id and edit.anchor.conversation.format is format_)
        ]
        edited, applied = apply(format_, candidates, messages)
        if len(applied) < len(self._edits):
            found = set(applied)
            self._edits = [e for e in self._edits if e in found or e.may_return(conversation)]
        return edited if applied else None

    def attach_to_history(self, conversation: Conversation, request: Request) -> list[Any]:
        """`request.messages` with all our text, which from now on is the caller's to resend."""
        format_, batch = conversation.format, conversation.batch
        if batch and locate(format_, batch.anchor, request.messages):
            self._add_text(conversation, batch, request, into_history=True)
        own = [edit for edit in self._edits if edit.anchor.conversation is conversation]
        messages, applied = apply(format_, own, request.messages)
        self._edits = [edit for edit in self._edits if edit not in applied]
        return messages

    def close(self) -> None:
        self._edits.clear()
