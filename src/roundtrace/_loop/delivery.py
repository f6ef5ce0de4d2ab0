"""Gets the guards' decisions to the model: adds their text to a request, and forbids tools."""

from collections.abc import Sequence
from typing import Any

from roundtrace._base.options import Options
from roundtrace._base.records import Reply, Request
from roundtrace._base.safety import warn_once
from roundtrace._formats.base import ANY_TOOL, GuardText
from roundtrace._guards.signing import signs_history
from roundtrace._guards.wrap_up import TEXTS, USUAL_ANSWER_TOOLS, WrapUp

from .calls import Call
from .conversations import Batch, Conversation, Placement
from .edits import Edit, Settled, anchor_at, apply, locate
from .ledger import Answers
from .plain_form import plain_form
from .policy import Policy

_HELD_BACK = (
    "roundtrace held back a guard's text: this model signs its thinking against earlier text, so "
    "text added to a copy of the request would break the conversation's next turn. Call "
    "`messages = run.attach_notices(messages)` before each request, or pass `single_turn=True` "
    "if the history ends with the run."
)


class Delivery:
    """Knows when a request can carry text, and keeps the text that has been sent."""

    def __init__(self, policy: Policy, options: Options) -> None:
        self.answer_tools = {*USUAL_ANSWER_TOOLS, *(options.get("answer_tools") or ())}
        """The tools through which a framework takes its structured answer."""
        self._policy = policy
        self._single_turn = options.get("single_turn")
        self._edits: list[Edit] = []
        """Those that are not settled."""
        self._settled = Settled()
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

        Raises `LimitExceeded` if the request may not be sent.
        """
        changes: dict[str, Any] = {}
        format_, request, conversation = placement.format, placement.request, placement.conversation
        batch = self._batch_in(conversation, request)
        # Where the server holds the history, later requests list no tools, and may be retries.
        held_results = request.server_held and any(map(format_.results, request.messages))
        continues = (batch or request.tools or held_results) and not placement.is_side_call
        if placement.withdrawn_tools:
            changes = self._withdraw_tools(placement)
        is_in_prose = placement.may_loop and not (continues or request.tools)
        ending = self._policy.apply_wrap_up(placement) if continues or placement.may_loop else None
        if is_in_prose:
            self._speak_in_prose(placement, ending)
            return {}
        if ending:
            changes, why_not = self._forbid_tools(placement)
            self._policy.report_wrap_up(ending, why_not)
        if conversation and batch:
            to_tell = None if placement.is_plain else ending
            self._add_text(conversation, batch, request, to_tell, into_history=False)
            conversation.batch = None
        # A request that brings no results, such as a new question, has no anchor for the text.
        is_untold = not batch and not (conversation and conversation.told_of is ending)
        if ending and (placement.is_plain or (is_untold and self._can_end_in_text(placement))):
            placement.closing_text = TEXTS[ending.reason]
        return changes

    def _speak_in_prose(self, placement: Placement, ending: WrapUp | None) -> None:
        """A loop that calls its tools in prose can only be told, at the end of its request."""
        can_speak = self._can_end_in_text(placement)
        if ending:
            self._policy.report_wrap_up(ending, None if can_speak else "no_tool_calls")
        if can_speak:
            due = TEXTS[ending.reason] if ending else self._policy.take_text().warning
            placement.closing_text = due

    def _withdraw_tools(self, placement: Placement) -> dict[str, Any]:
        """The changes that leave out the tools with no calls left, where that is safe."""
        format_, request = placement.format, placement.request
        offered = format_.definitions(request.tools)
        kept = {tool["name"] for tool in offered}.difference(placement.withdrawn_tools)
        if offered and not kept and placement.ticket:
            placement.ticket.line.run_out_of("tool_calls")
        is_safe = (
            request.editable
            and not self._signs(request)
            and format_.forced_tool(request.body) in (None, ANY_TOOL)
            and all(tool["type"] in ("function", "custom") for tool in offered)
        )
        return format_.offer_only(request, kept) if is_safe and 0 < len(kept) < len(offered) else {}

    def _can_end_in_text(self, placement: Placement) -> bool:
        format_, request = placement.format, placement.request
        if not (request.editable and request.messages) or self._would_break_next_turn(request):
            return False
        last = request.messages[-1]
        return not format_.results(last) and format_.message(last)["role"] == "user"

    def _batch_in(self, conversation: Conversation | None, request: Request) -> Batch | None:
        """The conversation's latest results, if this is the request that answers with them."""
        batch, messages = conversation and conversation.batch, request.messages
        if not (conversation and batch and locate(conversation.format, batch.anchor, messages)):
            return None
        # A summary may quote the results too, but it offers no tools and ends in its own question.
        is_last = batch.anchor.index == len(messages) - 1
        return batch if request.tools or request.server_held or is_last else None

    def _forbid_tools(self, placement: Placement) -> tuple[dict[str, Any], str | None]:
        """The changes that forbid tool calls on this server, or the reason why there are none."""
        format_, request = placement.format, placement.request
        if not request.editable:
            return {}, "signed_request"
        offered = {tool["name"] for tool in format_.definitions(request.tools)}
        answer_tools, forced = offered & self.answer_tools, format_.forced_tool(request.body)
        if forced and (not answer_tools or forced not in (ANY_TOOL, *answer_tools)):
            return {}, "forced_tool_choice"
        is_trusted = format_.honours_tool_choice(request) and not placement.defiances
        # The plain form cannot reach a server's own history, and would break a stored signature.
        can_rewrite = not (request.server_held or self._would_break_next_turn(request))
        # A signature covers the tool list too. The plain form sends no signatures.
        must_rewrite = not is_trusted or (answer_tools and self._signs(request))
        placement.is_plain = can_rewrite and bool(must_rewrite)
        if placement.is_plain or (answer_tools and not self._signs(request)):
            # Tools that the request does not list are in a cache, which we cannot change.
            is_cached = not (request.tools or format_.honours_tool_choice(request))
            return format_.offer_only(request, answer_tools), "cached_tools" if is_cached else None
        return ({}, "answer_tool") if answer_tools else (format_.forbid_tools(request), None)

    def _add_text(
        self,
        conversation: Conversation,
        batch: Batch,
        request: Request,
        ending: WrapUp | None,
        *,
        into_history: bool,
    ) -> None:
        def is_due(call: Call) -> bool:
            return call.conversation is conversation and call.round_index <= batch.round_index

        format_, policy = conversation.format, self._policy
        if batch.results_only or not format_.takes_text_now(request.messages):
            return  # The text waits for the next batch.
        ending = None if conversation.told_of is ending else ending
        if not (ending or policy.has_text(is_due)):
            return
        if not into_history and not request.editable:
            policy.take_text("signed_request", is_due)
        elif not into_history and self._would_break_next_turn(request):
            warn_once(_HELD_BACK)
            policy.take_text("signed_thinking", is_due)
        else:
            text = policy.take_text(None, is_due)
            if ending:
                conversation.told_of, text = ending, text._replace(warning=TEXTS[ending.reason])
            if format_.distrusts_text_in_results(request):
                text = GuardText("", text.joined())
            self._edits.append(Edit(batch.anchor, text, format_.takes_text_after_results(request)))

    def _would_break_next_turn(self, request: Request) -> bool:
        return not (self._single_turn or request.server_held) and self._signs(request)

    def _signs(self, request: Request) -> bool:
        thinking = True if self._saw_thinking else request.thinking
        return signs_history(request.model, self._response_model, thinking=thinking)

    def with_sent_text(
        self, placement: Placement, messages: Sequence[Any], *, by_id: bool
    ) -> list[Any] | None:
        """A copy of `messages` with our text in its places; None if they have none of those.

        `by_id` says that call ids are unique, so that text can be placed in any conversation.
        """
        format_, request, conversation = placement.format, placement.request, placement.conversation
        if not (self._edits or self._settled.edits) or not request.editable:
            return None
        # The run has moved to a model that would sign text which the next turn lacks.
        stored = not (self._single_turn or request.server_held)
        if stored and signs_history(request.model, None, thinking=request.thinking):
            return None
        # With ids that repeat, an old anchor moves whenever its id comes again.
        if not (by_id and self._settled.still_fits(messages)):
            self._unsettle()
        candidates = [
            edit
            for edit in self._edits
            if edit.anchor.conversation is conversation
            or (by_id and edit.anchor.conversation.format is format_)
        ]
        edited, applied = apply(format_, candidates, messages)
        settled, found = self._settled, set(applied)
        if any(edit.anchor.index < len(settled.given) for edit in applied):
            self._unsettle()
            return self.with_sent_text(placement, messages, by_id=by_id)
        self._edits = [e for e in self._edits if e not in found and e.may_return(conversation)]
        edited[: len(settled.given)] = settled.edited
        if applied:
            settled.extend(messages, edited, applied)
        return edited if settled.edits else None

    def _unsettle(self) -> None:
        if self._settled.edits:
            self._edits[:0], self._settled = self._settled.edits, Settled()

    def with_closing_text(self, placement: Placement, messages: Sequence[Any]) -> list[Any]:
        format_, text = placement.format, placement.closing_text or ""
        if placement.is_plain:
            return plain_form(format_, messages, text)
        return [*messages[:-1], *format_.with_user_text(messages[-1:], text)]

    def attach_to_history(self, conversation: Conversation, request: Request) -> list[Any]:
        """`request.messages` with all our text, which from now on is the caller's to resend."""
        format_, batch = conversation.format, conversation.batch
        if batch and locate(format_, batch.anchor, request.messages):
            ending = self._policy.wrap_up_of(conversation)
            self._add_text(conversation, batch, request, ending, into_history=True)
        self._unsettle()
        own = [edit for edit in self._edits if edit.anchor.conversation is conversation]
        messages, applied = apply(format_, own, request.messages)
        self._edits = [edit for edit in self._edits if edit not in applied]
        return messages

    def close(self) -> None:
        self._edits, self._settled = [], Settled()
