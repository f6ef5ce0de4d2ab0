"""What a reply's finish reasons, or a provider's error, mean. The words are in `_base/vendors`."""

from collections.abc import Iterable
from typing import Any

from roundtrace._base.records import RefusalReason, Reply
from roundtrace._base.vendors import ENDINGS, POLICY_ERRORS, POLICY_MESSAGES

from .fields import code, text, view


def read_endings(reply: Reply, reasons: Iterable[str], *, has_output: bool) -> None:
    """A reason that we do not know, with no output, is no answer."""
    for reason in reasons:
        # Gemini's compatible endpoint adds the cause, as in "content_filter: RECITATION".
        word = reason.partition(":")[0]
        ending = ENDINGS.get(word.lower(), "done" if has_output else "error")
        if ending == "truncated":
            reply.truncated = True
        elif ending == "error":
            reply.error_code = reply.error_code or code(word)
        elif ending != "done":
            reply.refusal = ending


def refusal_in(body: Any) -> RefusalReason | None:
    """The refusal in an error, given bare or under `error`."""
    error = view(view(body).get("error")) or view(body)
    inner = view(error.get("innererror") or error.get("inner_error"))
    codes = error.get("code"), error.get("type"), inner.get("code")
    message = text(error.get("message")) or ""
    if not POLICY_ERRORS.isdisjoint(map(code, codes)) or any(m in message for m in POLICY_MESSAGES):
        return "content_filter"
    # `invalid_prompt` also covers malformed requests; only the message tells them apart.
    if error.get("code") == "invalid_prompt" and ("policy" in message or "safety" in message):
        return "prompt_blocked"
    return None
